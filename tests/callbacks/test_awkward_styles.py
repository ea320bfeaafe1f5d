"""Code that reaches beyond its module, or that was written for `no_grad`, still trains as it would alone."""

import copy
import itertools
import os
import pickle
import weakref
from dataclasses import dataclass

import lightning as L
import numpy as np
import pytest
import pytorch_lightning
import small
import torch
import torch.nn.functional as F
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate, random_split

from lightning_hypertune import Knob, SetupError, STNCallback


class SwapsInAverages(small.Net):
    def on_fit_start(self):
        self.references = [weakref.ref(weight) for weight in self.parameters()]

    def rescale(self, factor):
        for reference in self.references:
            reference().data.mul_(factor)

    def on_validation_epoch_start(self):
        self.outputs = []
        self.rescale(0.5)

    def validation_step(self, batch, batch_idx):
        self.outputs.append(self.loss(batch))
        return self.outputs[-1]

    def on_validation_epoch_end(self):
        del self.outputs
        self.rescale(2.0)


class StepsItsScheduler(small.Net):
    def configure_optimizers(self):
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(super().configure_optimizers(), 40)
        return self.scheduler.optimizer

    def training_step(self, batch, batch_idx):
        self.scheduler.step()
        return self.loss(batch)


class PenalisesThroughItsOptimizer(small.Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(
            self.loss(batch) + sum(p.square().sum() for p in optimizer.param_groups[0]["params"])
        )
        optimizer.step()
        optimizer.zero_grad()


class KeepsLargeState(small.Net):
    def __init__(self):
        super().__init__(nn.Sequential(nn.Linear(8, 600), nn.Linear(600, 600), nn.Linear(600, 3)))
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)
        self.register_buffer("bank", torch.zeros(2**19))
        self.counts = np.zeros(2**19)

    def training_step(self, batch, batch_idx):
        self.teacher[1].weight.data.lerp_(self.net[1].weight.data, 0.1)
        self.counts[0] += 1
        self.bank[0] += self.current_epoch * self.counts[0]
        return self.loss(batch)


class UsesNumpy(small.Net):
    def validation_step(self, batch, batch_idx, stage="val"):
        scores = self.net(batch[0]).softmax(1)
        self.seen = scores.cpu().numpy(), os.path.join(self.logger.log_dir, self.logger.name)
        self.log(stage + "_loss", F.nll_loss(scores.log(), batch[1]))
        scores[scores > 0.5] = 1


class SkipsItsFirstBatch(small.Net):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) if batch_idx else None


class KnowsItsValidationSize(small.Net):
    def validation_step(self, batch, batch_idx):
        return self.loss((batch[0].view(32, 8), batch[1]))


@dataclass(slots=True)
class Slotted:
    inputs: torch.Tensor
    labels: torch.Tensor


class EditsItsBatch(small.Net):
    def loss(self, batch):
        return super().loss((batch.inputs.mul_(2), batch.labels))


class Jittered(Dataset):
    def __init__(self):
        self.examples, self.rng = small.dataset(0), np.random.default_rng(0)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.examples[index][0] + self.rng.normal(), self.examples[index][1]


def slotted():
    return [
        DataLoader(small.dataset(i), 16, collate_fn=lambda rows: Slotted(*default_collate(rows)))
        for i in (0, 1)
    ]


STYLES = {
    "averages": (SwapsInAverages, small.loaders),
    "scheduler": (StepsItsScheduler, small.loaders),
    "optimizer": (PenalisesThroughItsOptimizer, small.loaders),
    "large state": (KeepsLargeState, small.loaders),
    "numpy": (UsesNumpy, small.loaders),
    "skipped batch": (SkipsItsFirstBatch, small.loaders),
    "batch size": (KnowsItsValidationSize, lambda: (small.loaders()[0], DataLoader(small.dataset(1), 32))),
    "slots": (EditsItsBatch, slotted),
    "dataset generator": (
        small.Net,
        lambda: [DataLoader(part, 16) for part in random_split(Jittered(), [48, 16])],
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_the_run_stays_intact(style, tmp_path, capsys):
    model, data = STYLES[style]

    def fit(*callbacks):
        torch.manual_seed(0)
        logger = L.pytorch.loggers.CSVLogger(tmp_path)
        return small.fit(*callbacks, model=model, data=data(), max_epochs=3, logger=logger)

    tuner = STNCallback(lr=0.0)
    assert small.same_weights(fit(tuner), fit())
    assert tuner.rounds > 3 and not tuner.skipped_rounds
    assert "validation_step" in capsys.readouterr().out


def test_a_step_that_clears_gradients_gives_the_same_schedule():
    class Clearing(small.Net):
        def training_step(self, batch, batch_idx):
            self.loss(batch).backward()
            self.zero_grad()
            return self.loss(batch)

    class Idle(small.Net):
        def training_step(self, batch, batch_idx):
            self.loss(batch)
            return self.loss(batch)

    assert small.same_weights(*(small.fit(STNCallback(), model=model) for model in (Clearing, Idle)))


def test_steps_that_cannot_be_repeated_are_refused():
    class Reading(small.Net):
        def on_train_start(self):
            self.extra = itertools.cycle(small.loaders()[0])

        def training_step(self, batch, batch_idx):
            return self.loss(next(self.extra))

    class Clamping(small.Net):
        def __init__(self):
            super().__init__()
            weight = self.net[0].weight
            self.clamp = lambda: weight.data.clamp_(-0.1, 0.1)

        def training_step(self, batch, batch_idx):
            self.clamp()
            return self.loss(batch)

    for model, expected in ((Reading, "iterator"), (Clamping, "net.0.weight")):
        with pytest.raises(SetupError, match=expected):
            small.fit(STNCallback(), model=model)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
def test_torchscript_is_refused():
    with pytest.raises(SetupError, match="TorchScript"):
        small.fit(STNCallback(), model=lambda: small.Net(torch.jit.script(small.Net().net)))


def test_a_side_pass_that_raises_costs_one_round():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(small.dataset(1, 49))

    net, tuner = nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3)), STNCallback(every=2)
    with pytest.warns(UserWarning, match="round was skipped.*more than 1 value"):
        small.fit(tuner, model=lambda: small.Net(net), data=(small.loaders()[0], DataLoader(Stream(), 16)))
    assert tuner.rounds > 2 * tuner.skipped_rounds > 0


def test_an_early_fp16_overflow_does_not_hide_a_knob():
    class Large(small.Net):
        def loss(self, batch):
            return F.mse_loss(self.net(batch[0])[:, 0].float(), batch[1] * 50.0 + 100)

    tuner = STNCallback("dropout/*", every=2)
    small.fit(tuner, model=Large, plugins=[MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))])
    assert tuner.rounds > 10 and tuner.values["dropout/net.2"] != 0.2


def test_masked_logits_and_sparse_gradients_are_left_alone_and_attention_dropout_is_found():
    class Mixed(small.Net):
        def loss(self, batch):
            hidden = self.net(batch[0].gt(0).long())
            hidden = F.scaled_dot_product_attention(hidden, hidden, hidden, dropout_p=0.2 * self.training)
            return F.cross_entropy(hidden.mean(1).masked_fill(torch.arange(4) == 3, -torch.inf), batch[1])

    tuner = STNCallback()
    small.fit(tuner, model=lambda: Mixed(nn.Embedding(2, 4, sparse=True), torch.optim.SGD))
    assert set(tuner.values) == {"dropout/loss:0"} and tuner.values["dropout/loss:0"] != 0.2
    assert "masked" in tuner.skipped["label_smoothing"] and "sparse" in tuner.skipped["weight_decay/0"]


def test_a_returned_score_is_not_minimised(capsys):
    class Scoring(small.Net):
        def validation_step(self, batch, batch_idx):
            self.log("val_psnr", score := -self.loss(batch).log10())
            return score

    small.fit(STNCallback(), model=Scoring, max_epochs=1)
    assert "training_step in eval mode" in capsys.readouterr().out


def test_a_model_pickled_during_the_fit_needs_only_torch():
    class Saving(small.Net):
        def on_train_epoch_end(self):
            self.saved = pickle.dumps(self.net), self.net[2].p

    saved, rate = small.fit(STNCallback(), model=Saving).lightning_module.saved
    assert b"lightning_hypertune" not in saved and pickle.loads(saved)[2].p == rate != 0.2


def test_a_lone_callback_under_the_other_package_names_the_fix():
    with pytest.raises(TypeError, match=r"callbacks=\[STNCallback"):
        pytorch_lightning.Trainer(callbacks=STNCallback(), **small.QUIET)


def test_an_optimizer_may_be_annotated_with_names_that_only_a_type_checker_imports():
    class Annotated(torch.optim.AdamW):
        def __init__(self, params: ParamsT, lr=0.01, weight_decay=0.1):  # noqa: F821
            super().__init__(params, lr=lr, weight_decay=weight_decay)

    small.fit(tuner := STNCallback(), model=lambda: small.Net(optimizer=Annotated))
    assert tuner.values["weight_decay"] != 0.1


@pytest.mark.parametrize("where", ["each pass", "first pass", "list"])
def test_a_dropout_layer_outside_the_model_is_listed_as_skipped(where):
    class Stray(nn.Linear):
        def forward(self, inputs):
            if not hasattr(self, "kept"):
                self.kept = [nn.Dropout(0.2)] if where == "list" else nn.ModuleList([nn.Dropout(0.2)])
            return super().forward((nn.Dropout(0.2) if where == "each pass" else self.kept[0])(inputs))

    small.fit(tuner := STNCallback(), model=lambda: small.Net(Stray(8, 3)))
    assert "in __init__" in tuner.skipped["dropout/Dropout(0.2)"]
    assert not any(name.startswith("dropout") for name in tuner.values)


@pytest.mark.parametrize("style", ["rate in an attribute", "eval mode", "own knob"])
def test_an_outside_dropout_layer_that_is_tuned_or_off_is_not_listed(style):
    outside = nn.Dropout(0.2).train(style != "eval mode")

    class Stray(nn.Linear):
        def forward(self, inputs):
            layer = nn.Dropout(self.dropout) if style == "rate in an attribute" else outside
            return super().forward(layer(inputs) if self.training else inputs)

    net = Stray(8, 3)
    if style == "rate in an attribute":
        net.dropout = 0.25
    own = [Knob(outside, "p", range=(0, 0.9))] * (style == "own knob")
    small.fit(tuner := STNCallback(["auto", *own]), model=lambda: small.Net(net))
    assert tuner.skipped == {}
    assert len(tuner.values) == 2 + (style != "eval mode")
