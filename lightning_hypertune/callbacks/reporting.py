"""What the Trainer's loggers get. wandb is imported only for a Trainer that has a `WandbLogger`."""

import warnings
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from ..report.curves import Curves
from ..report.names import side_key, value_key
from ..report.schedule import Schedule
from . import internals
lazy from ..report import wandb_run


def log_start(trainer: Trainer) -> None:
    for logger in _wandb_loggers(trainer):
        wandb_run.use_trainer_step(logger.experiment)


def log_round(trainer: Trainer, values: Mapping[str, float], diagnostics: Mapping[str, float]) -> None:
    metrics = {value_key(name): value for name, value in values.items()}
    metrics |= {side_key(name): value for name, value in diagnostics.items()}
    for logger in trainer.loggers if metrics else ():
        logger.log_metrics(metrics, step=internals.logger_step(trainer))


def log_result(trainer: Trainer, schedule: Schedule, diagnostics: Curves) -> None:
    for logger in _wandb_loggers(trainer):
        try:
            logger.log_metrics(wandb_run.panels(schedule, diagnostics), step=internals.logger_step(trainer))
            wandb_run.store(logger.experiment, schedule)
        except Exception as error:  # It would cost a finished fit, and leave the other ranks waiting.
            warnings.warn(
                f"W&B did not take all of the schedule's panels and files ({error!r}). The fit is unharmed; "
                "keep the schedule with callback.schedule.export(folder).",
                stacklevel=2,
            )


def _wandb_loggers(trainer: Trainer) -> list[Any]:
    return [
        each for each in trainer.loggers if trainer.is_global_zero and internals.is_a(each, "WandbLogger")
    ]
