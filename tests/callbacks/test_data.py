"""Where the tuner's data comes from, and knobs that live in a dataset."""

from contextlib import nullcontext
from functools import partial

import pytest
import small
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from lightning_hypertune import Knob, SetupError, STNCallback
from lightning_hypertune.callbacks.workers import WorkerLink

# Not on the module, where side passes would roll it back.
TUNED = set()


def numbered(start, size=64):
    return TensorDataset(*small.dataset(start, size).tensors, torch.arange(start, start + size))


class Witness(small.Net):
    """Notes which examples reach real training steps, and which reach the tuner's validation passes."""

    def __init__(self):
        super().__init__()
        self.trained = set()

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trained.update(batch[2].tolist())

    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self.trainer.validating and torch.is_grad_enabled():
            TUNED.update(batch[2].tolist())
        return batch


def seen(tuner, *data, **options):
    TUNED.clear()
    return small.fit(tuner, model=Witness, data=data, **options).lightning_module.trained, set(TUNED)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 8},
        {"batch_size": 8, "shuffle": True},
        {"batch_size": 8, "sampler": SubsetRandomSampler(range(64))},
        {"batch_size": 8, "sampler": WeightedRandomSampler([1.0] * 64, 256)},
        {"batch_sampler": torch.arange(64).view(8, 8).tolist()},
    ],
    ids=["in order", "shuffled", "subset", "weighted", "batch sampler"],
)
def test_held_out_examples_never_reach_training(options):
    loader = DataLoader(numbered(0), **options)
    trained, tuned = seen(STNCallback(holdout=0.25), loader, reload_dataloaders_every_n_epochs=1)
    assert len(tuned) == 16 and trained == set(range(64)) - tuned
    assert len(loader.dataset) == 64


def test_holdout_refuses_a_batch_sampler_that_shuffles():
    class Buckets:
        def __iter__(self):
            return iter(torch.randperm(64).view(8, 8).tolist())

    with pytest.raises(SetupError, match="val_loader="):
        seen(STNCallback(holdout=0.25), DataLoader(numbered(0), batch_sampler=Buckets()))


def test_the_tuner_keeps_to_the_validation_loaders_sampler():
    train, val = (
        DataLoader(numbered(0), 8, sampler=SubsetRandomSampler(part)) for part in (range(48), range(48, 64))
    )
    assert seen(STNCallback(), train, val) == (set(range(48)), set(range(48, 64)))


@pytest.mark.parametrize(("choice", "first"), [(None, 100), (1, 200), (DataLoader(numbered(300), 16), 300)])
def test_the_tuner_uses_one_loader_only(choice, first):
    train, *val = (DataLoader(numbered(start), 16) for start in (0, 100, 200))
    assert seen(STNCallback(val_loader=choice), train, val)[1] == set(range(first, first + 64))


class Noisy(Dataset):
    def __init__(self):
        self.examples, self.strength = small.dataset(0), 0.0

    def __len__(self):
        return len(self.examples)

    def __getitem__(self, index):
        inputs, label = self.examples[index]
        return inputs + self.strength * torch.randn(8), label, self.strength


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_a_dataset_knob_reaches_persistent_workers(context):
    data, real, side = Noisy(), [], []

    class Reporter(small.Net):
        def training_step(self, batch, batch_idx):
            if isinstance(self.net[0].weight, torch.nn.Parameter):
                real.extend(set(batch[2].tolist()))
            elif tuner.schedule:
                side.append(set(batch[2].tolist()) == {data.strength})
            return self.loss(batch)

    tuner = STNCallback(Knob(data, "strength", range=(0, 2), in_dataset=True))
    train = DataLoader(data, 16, num_workers=2, persistent_workers=True, multiprocessing_context=context)
    small.fit(tuner, model=Reporter, data=(train, small.loaders()[1]), max_epochs=20)

    assert real[0] == 0 and max(real) > 0.1
    assert set(real) <= set(tuner.schedule.columns["strength"])
    assert side and all(side)


SETTINGS = {"strength": 0.0}


def set_strength(value):
    SETTINGS["strength"] = value


@pytest.mark.parametrize(
    ("target", "travels"),
    [
        (lambda data: (data, "strength"), True),
        (lambda data: (data.settings, "strength"), True),
        (lambda data: (partial(setattr, data, "strength"),), True),
        (lambda data: (set_strength,), True),
        (lambda data: (SETTINGS, "strength"), False),
        (lambda data: (Noisy(), "strength"), False),
        (lambda data: (partial(setattr, Noisy(), "strength"),), False),
        (lambda data: (lambda value: setattr(data, "strength", value),), False),
    ],
)
def test_a_knob_that_would_not_reach_pickled_workers_is_refused(target, travels):
    data = Noisy()
    data.settings = {"strength": 0.0}
    link = WorkerLink([Knob(*target(data), name="noise", start=0.0, range=(0, 2), in_dataset=True)])
    held = Subset(data, range(8))
    assert link.connect(DataLoader(held, num_workers=1, multiprocessing_context="fork")).dataset is held
    with nullcontext() if travels else pytest.raises(SetupError, match="noise is set through a global"):
        link.connect(DataLoader(held, num_workers=1, multiprocessing_context="forkserver"))


def test_a_dataset_knob_that_is_not_marked_so_is_refused():
    data = Noisy()
    with pytest.raises(SetupError, match="in_dataset=True"):
        small.fit(
            STNCallback(Knob(data, "strength", range=(0, 2))), data=(DataLoader(data, 16), small.loaders()[1])
        )
