"""What the recipes' models share: the steps, the logged scores and the optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import MulticlassAccuracy

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}
SCHEDULES = ("constant", "cosine")


class Supervised(L.LightningModule, ABC):
    """A model of batches `(*inputs, target)` that logs `<stage>_loss` and `<stage>_<score_name>`."""

    def __init__(
        self, score_name: str, score: Metric, optimizer: str, lr: float, weight_decay: float, schedule: str
    ) -> None:
        super().__init__()
        if optimizer not in OPTIMIZERS:
            raise ValueError(f"optimizer must be one of {', '.join(OPTIMIZERS)}, not {optimizer!r}.")
        if schedule not in SCHEDULES:
            raise ValueError(f"schedule must be one of {', '.join(SCHEDULES)}, not {schedule!r}.")
        for name, value in (("lr", lr), ("weight_decay", weight_decay)):
            if not isinstance(value, int | float) or not value >= 0:
                raise ValueError(f"{name} must be a number, 0 or more, not {value!r}.")
        self.score_name = score_name
        self.val_score = score
        self.test_score = score.clone()
        self.optimizer_name = optimizer
        self.lr = lr
        self.weight_decay = weight_decay
        self.schedule = schedule

    @abstractmethod
    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        """Return the batch's mean loss."""

    def update_score(self, score: Metric, output: Tensor, target: Tensor) -> None:
        score.update(output, target)

    def training_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        *inputs, target = batch
        loss = self.loss(self(*inputs), target)
        self.log("train_loss", loss, batch_size=len(target))
        return loss

    def validation_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self._evaluate(batch, "val", self.val_score)

    def test_step(self, batch: Sequence[Tensor], batch_idx: int) -> Tensor:
        return self._evaluate(batch, "test", self.test_score)

    def _evaluate(self, batch: Sequence[Tensor], stage: str, score: Metric) -> Tensor:
        *inputs, target = batch
        output = self(*inputs)
        loss = self.loss(output, target)
        self.update_score(score, output.detach(), target)
        self.log(f"{stage}_loss", loss, prog_bar=True, batch_size=len(target), sync_dist=True)
        self.log(f"{stage}_{self.score_name}", score, prog_bar=True, batch_size=len(target))
        return loss

    def configure_optimizers(self) -> OptimizerLRScheduler:
        build = OPTIMIZERS[self.optimizer_name]
        optimizer = build(self.parameters(), lr=self.lr, weight_decay=self.weight_decay)
        if self.schedule == "constant":
            return optimizer
        steps = int(self.trainer.estimated_stepping_batches)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cosine, "interval": "step"}}


class Classifier(Supervised):
    """Cross-entropy, scored by accuracy."""

    def __init__(self, classes: int, optimizer: str, lr: float, weight_decay: float, schedule: str) -> None:
        accuracy = MulticlassAccuracy(classes, average="micro", validate_args=False)
        super().__init__("accuracy", accuracy, optimizer, lr, weight_decay, schedule)

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(output, target)


def dropout_rates(dropout: float | Sequence[float], count: int) -> list[float]:
    """Return a rate for each of `count` dropout layers, from one shared rate or a list."""
    rates = list(dropout) if isinstance(dropout, Sequence) else [dropout] * count
    if len(rates) != count or not all(isinstance(rate, int | float) and 0 <= rate < 1 for rate in rates):
        raise ValueError(f"dropout must be a rate in [0, 1) or a list of {count} of them, not {dropout!r}.")
    return [float(rate) for rate in rates]
