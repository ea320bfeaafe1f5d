"""`search`: one worker's share of a study."""

import gc
import logging
import shutil
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
import torch
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from optuna.trial import FrozenTrial, TrialState

from ..errors import refuse
from ..packages import START_UP_LOGGERS
from .database import Database
from .fitting import CHECKPOINT, Fit, Fitter, Order, Params
from .judging import Judge, Report
from .options import Options, SearchError
from .records import Records, this_worker
from .result import SearchResult, as_overrides
from .sampling import Sampling, grid_of
from .shortlist import shortlist
from .space import Labels, Parameter, Space
from .team import Team, describe
from .winner import conclude

# A collection takes a tenth of a second, so short trials are left to Python's own.
_COLLECT_AFTER_SECONDS = 10


def search(
    build: Callable[[Params], Fit], space: Mapping[str, Parameter | Sequence[Any]], **options: Any
) -> SearchResult:
    """Find the setting in `space` for which the fit that `build` describes scores best.

    `build` is called for every fit, and must make a new model and new callbacks each time. `Options` lists
    the keyword arguments.

    Raises:
        SetupError: The space or the options are faulty, or do not match the stored study.
        SearchError: Trial after trial failed. The message has the cause.
    """
    checked, settings = Space(space), Options(**options)
    unknown = [name for name in settings.screen if name not in checked.parameters]
    refuse("The search got bad options", (f"screen has {name}, which is not searched" for name in unknown))
    queue = [checked.labels(values) for values in settings.queue]
    with _quiet():
        team = Team(settings.placement)
        fitter = Fitter(build, checked, settings, team)
        if team.rank > 0:
            return _follow(team, fitter, checked)
        try:
            result = _lead(fitter, checked, settings, queue)
        except Exception as error:
            team.share({"error": str(error)})
            raise
        team.share({"result": result.to_json()})
        return result


@contextmanager
def _quiet() -> Iterator[None]:
    """Without Optuna's lines, which ours replace, and Lightning's start-up lines for every trial."""
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        for name in ("optuna", *START_UP_LOGGERS):
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _follow(team: Team, fitter: Fitter, space: Space) -> SearchResult:
    while "order" in (message := team.share()):
        try:
            fitter.obey(Order(*message["order"]))
        except Exception:
            if team.count == 1:  # The team has broken up. Rank 0 records any other fault.
                raise
    if "error" in message:
        raise SearchError(message["error"])
    return SearchResult.from_json(message["result"], space)


def _lead(fitter: Fitter, space: Space, options: Options, queue: list[Labels]) -> SearchResult:
    began, grid = time.monotonic(), grid_of(space, options)
    folder = Path(options.folder or f"outputs/search/{datetime.now():%Y-%m-%d_%H-%M-%S_%f}").absolute()
    with closing(Database(options.storage or folder / "study.db")) as database:
        with database.lock():
            records = Records(database, space, options)
            records.claim(folder)
            for labels in queue:
                records.study.enqueue_trial(labels, skip_if_exists=True)
            if options.screen and records.recall("screening") is None:
                shortlist(records, fitter, space, options, folder)
        worker = _Worker(records, Sampling(records, space, options, grid), fitter, space, options, folder)
        ran = worker.work(began)
        return conclude(records, fitter, space, options, folder, began, ran)


class _Worker:
    def __init__(
        self,
        records: Records,
        sampling: Sampling,
        fitter: Fitter,
        space: Space,
        options: Options,
        folder: Path,
    ) -> None:
        self._records, self._sampling, self._fitter = records, sampling, fitter
        self._space, self._options, self._folder = space, options, folder
        self._failures: list[str] = []
        self._cause: BaseException | None = None

    def work(self, began: float) -> int:
        """Run trials until the budget is spent, and return how many."""
        records, options, ran = self._records, self._options, 0
        start: dict[str, Any] = {"total": self._sampling.budget(), "initial": len(records.counted())}
        with Tqdm(desc=options.name, unit="trial", disable=not options.progress, **start) as bar:
            while True:
                with ExitStack() as turn:
                    turn.enter_context(records.database.lock())
                    records.recover()
                    counted, budget, best = records.counted(), self._sampling.budget(), records.best()
                    bar.total = budget
                    bar.update(len(counted) - bar.n)
                    bar.set_postfix_str(f"best {options.monitor} {best.value:.4g}" if best else "")
                    spent = max(
                        len(counted) / budget if budget else 0,
                        (time.monotonic() - began) / options.timeout if options.timeout and counted else 0,
                    )
                    if spent >= 1 or self._has_stalled(counted, best):
                        break
                    self._run_one(turn, spent, best)
                    ran += 1
        if not records.best() and self._failures and not records.trials(TrialState.RUNNING):
            self._give_up()
        return ran

    def _has_stalled(self, counted: list[FrozenTrial], best: FrozenTrial | None) -> bool:
        if best is None or self._options.plateau is None:
            return False
        return sum(t.number > best.number and t.state.is_finished() for t in counted) >= self._options.plateau

    def _run_one(self, turn: ExitStack, spent: float, best: FrozenTrial | None) -> None:
        number = -1

        def objective(trial: optuna.Trial) -> float:
            nonlocal number
            number = trial.number
            trial.set_user_attr("worker", this_worker())
            self._sampling.prepare(trial, spent)
            labels = self._space.suggest(trial)
            turn.close()
            return self._attempt(trial, labels, self._options.worst if best is None else best.values[0])

        try:
            self._records.study.optimize(objective, n_trials=1)
        except KeyboardInterrupt as interruption:
            for trial in self._records.trials(TrialState.FAIL):
                if trial.number == number:
                    self._records.retry(trial)
            raise interruption.__cause__ or interruption from None
        self._review(next(trial for trial in self._records.trials() if trial.number == number))

    def _attempt(self, trial: optuna.Trial, labels: Labels, to_beat: float) -> float:
        """Optuna records NaN as a failure, and goes on."""
        folder = self._folder / "trials" / str(trial.number)
        shutil.rmtree(folder, ignore_errors=True)  # Left by a study that failed and began again.
        try:
            return self._evaluate(trial, labels, to_beat, folder)
        except SystemExit as stop:
            # Lightning's answer to Ctrl-C and SIGTERM. Optuna would leave the trial running.
            raise KeyboardInterrupt from stop
        except optuna.TrialPruned, SearchError:
            raise
        except Exception as error:
            trial.set_user_attr("error", describe(error))
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "error.txt").write_text(traceback.format_exc(), encoding="utf-8")
            # Its frames hold the model, whose memory the next trial needs.
            traceback.clear_frames(error.__traceback__)
            self._cause = error
            return float("nan")

    def _evaluate(self, trial: optuna.Trial, labels: Labels, to_beat: float, folder: Path) -> float:
        def is_hopeless(count: int, best: float, report: Report) -> bool:
            trial.report(best, count)
            return not report.is_last and self._sampling.should_prune(trial, count, report)

        options = self._options
        order = Order(labels, f"trial-{trial.number}", self._records.group, str(folder))
        if options.folds is None:
            fits = [(order, Judge(options, to_beat, is_hopeless))]
        else:
            # The first fold is the same for all trials, so they are pruned on that.
            fits = [
                (
                    order._replace(name=f"{order.name}-fold-{k}", folder=str(folder / f"fold-{k}"), fold=k),
                    Judge(options, None) if k else Judge(options, None, is_hopeless),
                )
                for k in range(options.folds)
            ]
        scores = []
        for each, judge in fits:
            values = self._fitter.run(each, judge)
            scores.append(judge.score())
            if judge.pruned:
                raise optuna.TrialPruned
        outcome: dict[str, Any] = {"scores": scores, "values": {}, "metrics": {}}
        if options.folds is None:
            outcome |= {"values": values, "metrics": judge.metrics}
        trial.set_user_attr("outcome", outcome | {"folder": str(folder) if judge.saved else None})
        return fmean(scores)

    def _review(self, trial: FrozenTrial) -> None:
        """After a trial: report it, free what it held, and stop if trials keep failing."""
        options, records, error = self._options, self._records, trial.user_attrs.get("error")
        if options.progress:
            score = "no score" if trial.value is None else f"{options.monitor} {trial.value:.4g}"
            verdict = score if error is None else f"failed, {error}"
            pruned = f", pruned at validation {trial.last_step or 0}" * (trial.state == TrialState.PRUNED)
            setting = " ".join(as_overrides(self._space.printable(trial.params), digits=3))
            Tqdm.write(f"Trial {trial.number} ({setting}): {verdict.partition(chr(10))[0]}{pruned}")
        if options.after_trial is not None:
            options.after_trial(trial)
        self._drop_beaten_checkpoints()
        if error is not None or (trial.duration and trial.duration.total_seconds() > _COLLECT_AFTER_SECONDS):
            gc.collect()
            torch.cuda.empty_cache()
        self._failures = [] if error is None else [*self._failures, f"trial {trial.number}: {error}"]
        if self._failures and len(self._failures) >= options.max_failures * (4 if records.best() else 1):
            self._give_up()

    def _drop_beaten_checkpoints(self) -> None:
        # In this order: a trial that another worker ends in between is then not among them.
        ended = [trial.number for trial in self._records.trials() if trial.state.is_finished()]
        best = self._records.best()
        for number in ended:
            if best is None or number != best.number:
                with suppress(FileNotFoundError):
                    path = self._folder / "trials" / str(number) / CHECKPOINT
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def _give_up(self) -> None:
        self._records.remember("gave_up", True)
        raise SearchError(
            f"The search stopped, since {len(self._failures)} trials in a row failed. The last was "
            f"{self._failures[-1]}\nEach traceback is in {self._folder / 'trials/N/error.txt'}. Mend the "
            "cause and run the search again, or raise max_failures if much of the space is expected to fail."
        ) from self._cause
