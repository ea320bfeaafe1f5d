"""Choosing, adding and shaping knobs, through a real Trainer."""

import lightning as L
import pytest
import small
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_hypertune import Augment, Knob, ScheduleReplay, STNCallback
from lightning_hypertune.knobs.augment import AUGMENTATIONS

LSTM_KNOBS = [
    "variational_dropout",
    "embedding_dropout",
    "weight_dropout",
    "activation_penalty",
    "temporal_penalty",
]


def deep():
    return small.Net(nn.Sequential(nn.Dropout(0.1), nn.Linear(8, 16), nn.Dropout(0.3), nn.Linear(16, 3)))


def moves(tuner, name):
    return len(set(tuner.schedule.columns[name])) > 1


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(10, 8), nn.Linear(8, 3)
        self.first, self.second = nn.LSTM(8, 8, batch_first=True), nn.GRU(8, 8, batch_first=True)

    def forward(self, tokens):
        return self.out(self.second(self.first(self.embed(tokens))[0])[0][:, -1])


def token_loaders():
    tokens = torch.randint(10, (2, 64, 5), generator=torch.Generator().manual_seed(0))
    return [DataLoader(TensorDataset(part, part[:, -2] % 3), 16) for part in tokens]


def images(*front):
    return small.Net(nn.Sequential(*front, nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)))


SET_UPS = {
    "lstm": ({"add": LSTM_KNOBS}, lambda: small.Net(Recurrent()), token_loaders, 7),
    "penalties": ({"add": ["dropout", "l1", "jacobian"]}, small.Net, small.loaders, 3),
    "augmentations": (
        {"augment": list(AUGMENTATIONS)},
        images,
        lambda: small.loaders((3, 8, 8)),
        len(AUGMENTATIONS),
    ),
}


@pytest.mark.parametrize("name", SET_UPS)
def test_added_knobs_leave_the_run_intact_until_they_move(name):
    options, model, data, _ = SET_UPS[name]
    tuned = small.fit(STNCallback(lr=0.0, **options), model=model, data=data())
    assert small.same_weights(tuned, small.fit(model=model, data=data()))


@pytest.mark.parametrize("name", SET_UPS)
def test_added_knobs_move_and_replay_to_the_same_weights(name, tmp_path):
    options, model, data, count = SET_UPS[name]
    tuner = STNCallback([], **options)
    tuned = small.fit(tuner, model=model, data=data(), max_epochs=20)
    assert len(tuner.values) == count, tuner.skipped
    assert sum(moves(tuner, knob) for knob in tuner.values) > count / 2

    tuner.schedule.save(tmp_path / "schedule.csv")
    replayed = small.fit(ScheduleReplay(tmp_path / "schedule.csv"), model=model, data=data(), max_epochs=20)
    assert small.same_weights(tuned, replayed)


@pytest.mark.parametrize(
    "options", [{"method": "centered"}, {"method": "stn", "paper": True}, {"paper": True}]
)
@pytest.mark.parametrize("name", SET_UPS)
def test_the_published_methods_tune_every_kind_of_knob(name, options):
    added, model, data, _ = SET_UPS[name]
    tuner = STNCallback(**added, **options)
    small.fit(tuner, model=model, data=data(), max_epochs=6)
    assert tuner.rounds > 2 and not tuner.skipped_rounds and any(moves(tuner, knob) for knob in tuner.values)
    scale = tuner.state_dict()["loop"]["estimator"]["scale"]
    assert bool(scale.ne(0.12).all()) == ("paper" in options)


def test_an_augment_layer_in_the_model_is_tuned():
    augment, tuner = Augment(rotation=10.0, noise=0.3), STNCallback("augment/*")
    small.fit(tuner, model=lambda: images(augment), data=small.loaders((3, 8, 8)))
    assert {f"augment/{name}": value for name, value in augment.strengths.items()} == tuner.values
    assert moves(tuner, "augment/rotation") and moves(tuner, "augment/noise")


def test_images_with_a_mask_are_not_moved():
    data = DataLoader(TensorDataset(torch.randn(32, 3, 8, 8), torch.randint(3, (32, 8, 8))), 8)
    tuner = STNCallback([], augment="image")
    small.fit(tuner, model=lambda: small.Net(nn.Conv2d(3, 3, 1)), data=(data, data))
    assert set(tuner.values) == {"augment/cutout", "augment/noise"}
    assert "masks" in tuner.skipped["augment/rotation"]


def test_knobs_are_excluded_frozen_and_bounded():
    options = {"exclude": "label*", "freeze": "dropout/net.0", "bounds": {"dropout/net.2": (0.35, 0.4)}}
    tuner = STNCallback(start={"dropout/net.0": 0.25}, **options)
    small.fit(tuner, model=deep)
    columns = tuner.schedule.columns
    assert set(columns) == {"dropout/net.0", "dropout/net.2", "weight_decay"}
    assert set(columns["dropout/net.0"]) == {0.25}
    assert moves(tuner, "dropout/net.2") and all(0.35 <= rate <= 0.4 for rate in columns["dropout/net.2"])


def test_tied_knobs_move_as_one():
    tuner = STNCallback(tie="dropout/*")
    small.fit(tuner, model=deep)
    assert moves(tuner, "dropout/net.0")
    assert tuner.schedule.columns["dropout/net.0"] == tuner.schedule.columns["dropout/net.2"]


def test_the_users_own_attribute_integer_and_setter():
    class Own(small.Net):
        noise, blanked, shrink = 0.3, 2, 0.01

        def loss(self, batch):
            inputs = batch[0] + self.noise * torch.randn_like(batch[0]) * self.training
            logits = self.net(inputs * (torch.arange(8) >= self.blanked))
            return F.cross_entropy(logits, batch[1]) + self.shrink * logits.square().mean() * self.training

    model = Own()
    tuner = STNCallback(
        [
            Knob(model, "noise", range=(0, 1)),
            Knob(model, "blanked", range=(0, 6), integer=True),
            Knob(
                lambda value: setattr(model, "shrink", value),
                name="shrink",
                range=(1e-4, 1),
                scale="log",
                start=0.1,
            ),
        ]
    )
    small.fit(tuner, model=lambda: model)
    assert tuner.values == {"noise": model.noise, "blanked": model.blanked, "shrink": model.shrink}
    assert type(model.blanked) is int and all(moves(tuner, name) for name in tuner.values)


def test_a_knob_that_other_code_schedules_is_left_to_it():
    class Curriculum(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.net[2].p = 0.01 * trainer.current_epoch + 0.1

    with pytest.warns(UserWarning, match="Other code changed dropout/net.2"):
        trainer = small.fit(STNCallback(), Curriculum())
    assert trainer.lightning_module.net[2].p == 0.01 * 9 + 0.1


def test_moving_knobs_do_not_recompile():
    graphs = []

    def model():
        net = deep()
        net.net.compile(backend=lambda graph, inputs: graphs.append(graph) or graph.forward)
        return net

    torch.compiler.reset()
    tuner = STNCallback(every=2)
    small.fit(tuner, model=model)
    assert len(set(tuner.schedule.columns["dropout/net.2"])) > 10
    # Training and validation, before and after the layers' classes are swapped.
    assert len(graphs) <= 4


class States(nn.LSTM):
    def forward(self, sequence):
        return super().forward(sequence)[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpus(1))])
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.TransformerEncoderLayer(8, 1, 8, 0.0, batch_first=True),
        lambda: States(8, 8, batch_first=True),
    ],
    ids=["attention", "lstm"],
)
def test_the_jacobian_penalty_passes_through_layers_with_fused_kernels(layer, device):
    def model():
        ends = nn.Linear(8, 16), nn.Linear(16, 3)
        return small.Net(nn.Sequential(ends[0], nn.Unflatten(1, (2, 8)), layer(), nn.Flatten(), ends[1]))

    tuner = STNCallback("jacobian", add="jacobian", start={"jacobian": 0.1})
    small.fit(tuner, model=model, accelerator=device, devices=1)
    assert tuner.rounds > 5 and not tuner.skipped_rounds and tuner.values["jacobian"] != 0.1
