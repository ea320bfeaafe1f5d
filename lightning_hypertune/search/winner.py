"""The end of a search: the winner's checkpoint and test score, and the files that report them."""

import json
import shutil
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial, TrialState

from ..report.schedule import Schedule
from .anova import importance
from .edges import edges_of
from .fitting import CHECKPOINT, Fitter, Order
from .judging import Judge
from .options import Options, SearchError
from .records import Records
from .result import SearchResult
from .space import Space
from .team import describe
lazy from .plots import plot_history, plot_importance

_STORED = ("values", "metrics", "test")


def conclude(
    records: Records, fitter: Fitter, space: Space, options: Options, folder: Path, began: float, ran: int
) -> SearchResult:
    """While other workers have trials running there is only a leader, which is not tested."""
    running, best = records.trials(TrialState.RUNNING), records.best()
    if best is None and not running:
        errors = [t.user_attrs["error"] for t in records.trials(TrialState.FAIL) if "error" in t.user_attrs]
        cause = f" The last failure was {errors[-1]}" if errors else ""
        raise SearchError(f"No trial of the study has a score, so raise the number of trials.{cause}")
    final: dict[str, Any] = {"test": {}, "checkpoint": None, "values": {}, "metrics": {}}
    if best is not None:
        final |= {key: best.user_attrs["outcome"][key] for key in ("values", "metrics")}
    if best is not None and not running:
        try:
            _crown(best, final, records, fitter, options, folder)
        except Exception as error:  # It would cost the result of the whole search.
            (folder / "error.txt").write_text(traceback.format_exc(), encoding="utf-8")
            lacking = "test score" if final["checkpoint"] else "checkpoint or test score"
            warnings.warn(
                f"The winner, trial {best.number}, has no {lacking}: {describe(error)}. The traceback is in "
                f"{folder / 'error.txt'}. Mend the cause and run the search again in the same folder.",
                stacklevel=4,
            )
    labels = best.params if best else {}
    states = [trial.state for trial in records.counted()]
    result = SearchResult(
        params=space.values(labels),
        printable=space.printable(labels),
        labels=labels,
        trial=best.number if best else None,
        monitor=options.monitor,
        score=best.value if best else None,
        checkpoint=final["checkpoint"],
        test=final["test"],
        values=final["values"],
        metrics=final["metrics"],
        counts={state.name.lower(): states.count(state) for state in TrialState if state in states},
        ran=ran,
        importance=importance(records.study),
        edges=edges_of(space, labels),
        focus=(records.recall("focus") or {}).get("kept"),
        group=records.group,
        storage=records.database.url,
        seconds=time.monotonic() - began,
        folder=folder,
        study=records.study,
    )
    _write(result)
    return result


def _crown(
    best: FrozenTrial, final: dict[str, Any], records: Records, fitter: Fitter, options: Options, folder: Path
) -> None:
    """Put the winner's checkpoint in `folder`, and test it unless that has been done. Fills in `final`."""
    outcome, is_tested = best.user_attrs["outcome"], False
    own = folder / "trials" / str(best.number)
    earlier = records.recall("winner")
    places = [own, *([Path(outcome["folder"])] if outcome["folder"] else [])]
    if earlier and earlier["trial"] == best.number:
        final |= {key: earlier[key] for key in _STORED}
        is_tested, places = True, [*places, Path(earlier["folder"])]
    elif not outcome["folder"]:
        places = []  # Anything there is from a refit that was interrupted.
    order = Order(best.params, f"trial-{best.number}-refit", records.group, str(own))
    source = next((place for place in places if (place / CHECKPOINT).exists()), None)
    if source is None:
        # It was cross-validated, or it ran on a machine whose disk this one cannot read.
        judge, source, is_tested = Judge(options, options.worst), own, False
        values = fitter.run(order, judge)
        judge.score()
        final |= {"values": values, "metrics": judge.metrics, "test": {}}

    checkpoint = folder / "checkpoints" / CHECKPOINT
    checkpoint.parent.mkdir(exist_ok=True)
    if (source / CHECKPOINT).is_dir():
        shutil.copytree(source / CHECKPOINT, checkpoint, dirs_exist_ok=True)
    else:
        shutil.copyfile(source / CHECKPOINT, checkpoint)
    final["checkpoint"] = checkpoint
    for name in ("schedule.csv", "losses.csv", "schedule.png"):
        (folder / name).unlink(missing_ok=True)  # An earlier winner's.
    if (source / "schedule.csv").exists():
        schedule = Schedule.load(source, losses=True)
        schedule.export(folder)
        schedule.plot(folder / "schedule.png")
    if not is_tested:
        final["test"] = fitter.run(order._replace(checkpoint=str(checkpoint)))
        stored = {key: final[key] for key in _STORED}
        records.remember("winner", stored | {"trial": best.number, "folder": str(source)})


def _write(result: SearchResult) -> None:
    text = json.dumps(result.to_json(), indent=2, allow_nan=False)
    (result.folder / "result.json").write_text(text + "\n", encoding="utf-8")
    (result.folder / "overrides.txt").write_text(" ".join(result.overrides) + "\n", encoding="utf-8")
    assert result.study is not None
    plot_history(result.study, result.monitor).savefig(result.folder / "history.png")
    plot_importance(result.importance).savefig(result.folder / "importance.png")
