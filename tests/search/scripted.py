"""A module whose validation scores follow a script, so that tests know what a search must decide."""

import lightning as L
import torch
from optuna.trial import TrialState
from torch.utils.data import DataLoader

from lightning_hypertune.search import Fit, search


class Scripted(L.LightningModule):
    """Logs `scores[epoch]` in validation, and tests to the score of the epoch whose weights it holds."""

    def __init__(self, scores, name="val_loss"):
        super().__init__()
        self.scores, self.name = scores, name
        self.layer = torch.nn.Linear(1, 1)
        self.register_buffer("held", torch.zeros((), dtype=torch.float64))

    def training_step(self, batch, index):
        return self.layer(batch).square().mean()

    def validation_step(self, batch, index):
        self.held.fill_(self.scores[self.current_epoch])
        self.log(self.name, self.scores[self.current_epoch], batch_size=1)

    def test_step(self, batch, index):
        self.log("test_loss", self.held.item(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def scripted(*scores, model=Scripted, name="val_loss", **trainer):
    loader = DataLoader(torch.ones(2, 1), 2)
    options = {"max_epochs": len(scores), "num_sanity_val_steps": 0} | trainer
    return Fit(model(scores, name), loader, loader, loader, **options)


def quietly(build, space, folder, **options):
    return search(build, space, **{"folder": folder, "accelerator": "cpu", "progress": False} | options)


def states(result):
    return [trial.state.name.lower() for trial in result.study.trials]


def settings(result, name="x"):
    return [trial.params.get(name) for trial in result.study.trials if trial.state != TrialState.FAIL]
