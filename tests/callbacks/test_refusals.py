"""What cannot work is an error before the first step, which names the cause and the remedy."""

import pytest
import small
import torch
from torch import nn

from lightning_hypertune import Knob, SetupError, STNCallback


def refusal(tuner, model=small.Net, **options):
    made = model()
    before = [parameter.clone() for parameter in made.parameters()]
    with pytest.raises(SetupError) as caught:
        small.fit(tuner, model=lambda: made, **options)
    assert all(map(torch.equal, before, made.parameters(), strict=True))
    return str(caught.value)


def test_all_bad_arguments_are_listed_together():
    bad = {
        "method": "newton",
        "augment": "video",
        "add": "l3",
        "every": 0,
        "lr": -1,
        "holdout": 2,
        "start": 0.5,
    }
    with pytest.raises(SetupError) as caught:
        STNCallback([3], **bad)
    assert all(f"{name}=" in str(caught.value) for name in ["knobs", *bad])


def test_all_problems_of_a_run_are_listed_together():
    message = refusal(STNCallback(["dropuot/*"], augment="image"), data=small.loaders()[:1])
    for expected in ("no validation data", "holdout=0.1", "'dropuot/*'", "dropout/net.2", "found no images"):
        assert expected in message


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"exclude": "*"}, "nothing to tune"),
        ({"freeze": "*"}, "nothing to tune"),
        ({"exclude": "drop"}, "exclude='drop' matches no"),
        ({"tie": ["x*"]}, "tie='x*' matches no"),
        ({"start": {"dropout/*": 0.95}}, "outside its range"),
        ({"bounds": {"dropout/*": (0.5, 0.1)}}, "the lower one first"),
        ({"bounds": {"dropout/*": (0, 1)}}, "below 1"),
        ({"add": "weight_dropout"}, "no layer that it applies to"),
        ({"monitor": "val_acc"}, "choose from ['val_loss']"),
        ({"val_loader": 1}, "out of range"),
        ({"val_loader": iter([])}, "is an iterator"),
        ({"val_loader": []}, "is empty"),
        ({"holdout": 0.001}, "one side empty"),
    ],
)
def test_a_request_that_cannot_be_met(options, expected):
    assert expected in refusal(STNCallback(**options))


def test_validation_that_is_turned_off():
    assert "limit_val_batches=0" in refusal(STNCallback(), limit_val_batches=0)


def test_a_model_with_nothing_to_tune():
    class Bare(small.Net):
        def loss(self, batch):
            return self.net(batch[0]).square().mean()

    message = refusal(STNCallback(), lambda: Bare(nn.Linear(8, 1), torch.optim.Rprop))
    assert (
        "nothing to tune" in message and "add='dropout'" in message and "Rprop has no weight_decay" in message
    )


def test_dropout_left_in_eval_mode_is_reported_with_the_remedy(capsys):
    assert ".train()" in refusal(STNCallback("dropout/*"), lambda: small.Net().eval())
    small.fit(STNCallback(), model=lambda: small.Net().eval())
    assert "Skipped dropout/net.2: its layer is in eval mode" in capsys.readouterr().out


def test_a_knob_of_the_user_that_does_nothing():
    assert "'unused' is idle" in refusal(STNCallback(["auto", Knob({"unused": 0.5}, "unused", range=(0, 1))]))


def test_two_optimizers():
    class Adversarial(small.Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self):
            return [torch.optim.SGD(self.net[index].parameters(), 0.1) for index in (0, 3)]

    assert "2 optimizers" in refusal(STNCallback(), Adversarial)


def test_a_step_that_reads_the_loader_itself():
    class Reader(small.Net):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    assert "dataloader_iter" in refusal(STNCallback(), Reader)


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        (({"a": 1.0}, "b"), {}, "no number called 'b'"),
        (({"a": 5.0}, "a"), {}, "outside its range"),
        ((print,), {}, "start="),
        (({"a": 1.0}, "a"), {"scale": "logit"}, "'linear' or 'log'"),
        (({"a": 1.0}, "a"), {"name": "=SUM(A1)"}, "starts with a letter"),
    ],
)
def test_a_bad_knob(arguments, options, expected):
    with pytest.raises(SetupError, match=expected):
        Knob(*arguments, range=(0, 2), **options)
