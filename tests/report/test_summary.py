"""The warnings that close a tuning run."""

from types import SimpleNamespace

import pytest
import small
from torch.utils.data import DataLoader

from lightning_hypertune import Knob, Schedule, STNCallback
from lightning_hypertune.report.advice import on_bounds


@pytest.fixture
def warned(capsys):
    def fit(tuner, validation=64, batch=16, **options):
        data = DataLoader(small.dataset(0), batch), DataLoader(small.dataset(1, validation), batch)
        small.fit(tuner, data=data, **options)
        return "\n".join(line for line in capsys.readouterr().out.splitlines() if "Warning:" in line)

    return fit


def test_a_knob_that_presses_on_its_bound_is_named_with_a_wider_range(warned):
    class Shrinking(small.Net):
        """The larger the penalty, the better the validation loss."""

        penalty = 0.5

        def training_step(self, batch, batch_idx):
            output = self.net(batch[0])
            return (output - 1).square().mean() + self.penalty * output.square().mean()

        def validation_step(self, batch, batch_idx):
            return self.net(batch[0]).square().mean()

    class Mine(STNCallback):
        pass

    model = Shrinking()
    text = warned(
        Mine(Knob(model, "penalty", range=(0, 1)), every=1), 400, model=lambda: model, max_epochs=20
    )
    assert "penalty stayed at the upper bound" in text and "Mine(bounds={'penalty': (0, 2)})" in text


@pytest.mark.parametrize(
    ("name", "high", "shares", "expected"),
    [
        ("dropout/a", 0.9, [0, 0, 0, 1, 0.96], "(0, 0.95)"),
        ("augment/hue", 0.5, [0, 0, 0, 1, 1], "cannot be raised"),
        ("dropout/a", 0.9, [1, 1, 1, 0.5, 1], None),
    ],
)
def test_only_a_knob_held_late_counts_and_its_remedy_is_possible(name, high, shares, expected):
    schedule = Schedule()
    for step, share in enumerate(shares):
        schedule.append(step, {name: share * high})
    advice = on_bounds("STNCallback", [Knob(SimpleNamespace(p=0), "p", range=(0, high), name=name)], schedule)
    assert [expected in text for text in advice] == ([True] if expected else [])


def test_a_small_validation_set_is_called_optimistic(warned):
    text = warned(STNCallback())
    assert (
        "only 64 examples for 3 tuned knobs, so its score is likely optimistic" in text and "holdout=" in text
    )


def test_so_is_a_reused_one(warned):
    tuner = STNCallback(every=1)
    text = warned(tuner, validation=256, batch=256, max_epochs=30)
    assert f"The validation set was read {tuner.rounds} times" in text


@pytest.mark.parametrize(
    ("options", "validation"),
    [
        ({}, 400),
        ({"holdout": 0.25}, 64),
        ({"val_loader": small.loaders()[1]}, 64),
        ({"lr": 0.0}, 64),
        ({"freeze": "dropout/*", "bounds": {"dropout/*": (0, 0.2)}}, 400),
    ],
)
def test_a_sound_run_gets_no_such_warning(warned, options, validation):
    text = warned(STNCallback(**options), validation)
    assert "optimistic" not in text and "dropout/" not in text
