"""Scoring a fit as it runs. `Watch` reads the score on every rank, and one `Judge` decides."""

import math
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean
from threading import Thread
from typing import Any, NamedTuple

from lightning.pytorch import LightningModule, Trainer

from ..callbacks import internals
from ..callbacks.ranks import Ranks
from ..errors import SetupError
from .options import Options

# Of a fit whose length is unknown.
_ASSUMED_VALIDATIONS = 81


class Report(NamedTuple):
    score: float
    metrics: dict[str, float]
    planned: int
    is_last: bool
    patience: int | None


class Verdict(NamedTuple):
    save: bool = False
    stop: bool = False


class Judge:
    """Keeps a fit's best score, and says when to save and when to stop.

    Args:
        to_beat: Only a score beyond this is worth a checkpoint. None saves nothing.
        is_hopeless: Gets the count of validations, the best score so far and the latest report.
    """

    def __init__(
        self,
        options: Options,
        to_beat: float | None,
        is_hopeless: Callable[[int, float, Report], bool] = lambda *_: False,
    ) -> None:
        self._options, self._to_beat, self._is_hopeless = options, to_beat, is_hopeless
        self._count = self._best_at = 0
        self._best = options.worst
        self._stopped = False
        self._diverged: float | None = None
        self.metrics: dict[str, float] = {}
        self.pruned = self.saved = False

    def __call__(self, report: Report) -> Verdict:
        if self._stopped:  # min_epochs can keep a stopped fit going.
            return Verdict(stop=True)
        self._count += 1
        if not math.isfinite(report.score):
            self._diverged, self._stopped = report.score, True
            return Verdict(stop=True)
        options, save = self._options, False
        if options.beats(report.score, self._best):
            self._best, self._best_at, self.metrics = report.score, self._count, report.metrics
            save = self._to_beat is not None and options.beats(report.score, self._to_beat)
        self.saved |= save
        self.pruned = self._is_hopeless(self._count, self._best, report)
        self._stopped = self.pruned or self._count - self._best_at >= (options.patience or math.inf)
        return Verdict(save, self._stopped)

    def require_finite(self) -> None:
        if self._diverged is not None:
            raise FloatingPointError(
                f"{self._options.monitor} was {self._diverged} at validation {self._count}"
            )

    def score(self) -> float:
        """The best score of the finished fit."""
        self.require_finite()
        if not self._count:
            monitor = self._options.monitor
            raise SetupError(f"The fit ended before it gave a {monitor}. Train longer, or validate sooner.")
        return self._best


class Watch:
    """Reads the score, and saves the weights that were scored.

    The sanity check is passed over, and a tuner's side passes call no hooks. A fit without `has_length` was
    given no limit: Lightning's default of 1,000 epochs says nothing of how long it will run.
    """

    def __init__(self, monitor: str, path: Path, *, has_length: bool) -> None:
        self.ask: Callable[[Report], Verdict] | None = None
        self._monitor, self._path, self._has_length = monitor, path, has_length
        self._count = 0
        self._is_late = self._is_due = False

    def as_callback(self, package: Any) -> Any:
        """A `Checkpoint` of the Trainer's own Lightning package runs after all else that logs."""
        callback = package.callbacks.Checkpoint()
        callback.on_validation_end, callback.on_train_epoch_end = self._validated, self._epoch_ended
        return callback

    def _validated(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or trainer.state.fn != "fit":
            return
        # A metric that is logged at the end of the training epoch would here be that of the epoch before.
        if not self._count:
            self._is_late = not any(Ranks(trainer).gather(self._monitor in trainer.callback_metrics))
        if self._is_late:
            self._is_due = True
        else:
            self._score(trainer)

    def _epoch_ended(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_due or not trainer.enable_validation:
            self._is_due = False
            self._score(trainer)

    def _score(self, trainer: Trainer) -> None:
        self._count += 1
        metrics = {name: float(v) for name, v in trainer.callback_metrics.items() if v.numel() == 1}
        # Without sync_dist each rank has the score of its own share of the data.
        scores = [score for score in Ranks(trainer).gather(metrics.get(self._monitor)) if score is not None]
        if not scores:
            raise SetupError(
                f"The module does not log {self._monitor!r}. Log it, or set monitor to one of: "
                f"{', '.join(metrics) or '(nothing is logged)'}."
            )
        score, verdict = fmean(scores), None
        length = self._length(trainer) if self._has_length else None
        if self.ask is not None and trainer.is_global_zero:
            planned = _ASSUMED_VALIDATIONS if length is None else round(self._count * length)
            is_last = length is not None and length <= 1
            stoppers = (c for c in internals.callbacks(trainer) if internals.is_a(c, "EarlyStopping"))
            patience = min((stopper.patience for stopper in stoppers), default=None)
            verdict = self.ask(Report(score, metrics | {self._monitor: score}, planned, is_last, patience))
        verdict = trainer.strategy.broadcast(verdict)
        if verdict and verdict.save:
            trainer.save_checkpoint(self._path, weights_only=False)
        if verdict and verdict.stop:
            trainer.should_stop = True

    @staticmethod
    def _length(trainer: Trainer) -> float | None:
        """The length of the whole fit, as a multiple of the part that is done."""
        steps, epochs = trainer.estimated_stepping_batches, trainer.max_epochs or -1
        # With manual optimization a batch may count as several steps.
        by_steps = trainer.lightning_module.automatic_optimization or epochs < 0
        if by_steps and 0 < steps < math.inf and trainer.global_step:
            return steps / trainer.global_step
        return epochs / (trainer.current_epoch + 1) if epochs > 0 else None


class _Remote:
    """Stands in for a judge in the process that spawned the ranks."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __call__(self, report: Report) -> Verdict:
        self._connection.send(report)
        if isinstance(answer := self._connection.recv(), str):
            raise RuntimeError(answer)
        return answer


@contextmanager
def for_spawned_ranks(judge: Judge) -> Iterator[Callable[[Report], Verdict]]:
    """The study and its connections stay in this process, where a thread answers the ranks."""
    here, there = multiprocessing.Pipe()

    def serve() -> None:
        while (report := here.recv()) is not None:
            try:
                here.send(judge(report))
            except Exception as error:
                here.send(f"The study did not take a score: {error}")

    thread = Thread(target=serve, daemon=True)
    thread.start()
    with here, there:
        try:
            yield _Remote(there)
        finally:
            there.send(None)
            thread.join()
