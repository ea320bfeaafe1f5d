"""What the Trainer's loggers get."""

from collections.abc import Mapping

from lightning.pytorch import Trainer

from . import internals


def log_round(trainer: Trainer, values: Mapping[str, float], diagnostics: Mapping[str, float]) -> None:
    metrics = {f"hypertune/{name}": value for name, value in values.items()}
    metrics |= {f"hypertune_{name}": value for name, value in diagnostics.items()}
    for logger in trainer.loggers:
        logger.log_metrics(metrics, step=internals.logger_step(trainer))
