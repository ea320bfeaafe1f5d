"""The end of a search: the winner's checkpoint and test score, and the files that report them."""

import json
import shutil
import time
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


def conclude(
    records: Records, fitter: Fitter, space: Space, options: Options, folder: Path, began: float
) -> SearchResult:
    """While other workers have trials running there is only a leader, which is not tested."""
    running, best = records.trials(TrialState.RUNNING), records.best()
    if best is None and not running:
        errors = [t.user_attrs["error"] for t in records.trials(TrialState.FAIL) if "error" in t.user_attrs]
        cause = f" The last failure was {errors[-1]}" if errors else ""
        raise SearchError(f"No trial of the study has a score, so raise the number of trials.{cause}")
    final: dict[str, Any] = {"test": {}, "checkpoint": None, "values": {}, "metrics": {}}
    if best is not None and not running:
        final = _crown(best, records, fitter, options, folder)
    elif best is not None:
        final |= {key: best.user_attrs["outcome"][key] for key in ("values", "metrics")}
    labels = best.params if best else {}
    states = [trial.state for trial in records.counted()]
    result = SearchResult(
        params=space.values(labels),
        printable=space.printable(labels),
        labels=labels,
        trial=best.number if best else None,
        monitor=options.monitor,
        score=best.value if best else None,
        checkpoint=final["checkpoint"] and Path(final["checkpoint"]),
        test=final["test"],
        values=final["values"],
        metrics=final["metrics"],
        counts={state.name.lower(): states.count(state) for state in TrialState if state in states},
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
    best: FrozenTrial, records: Records, fitter: Fitter, options: Options, folder: Path
) -> dict[str, Any]:
    """Put the winner's checkpoint in `folder`, and test it unless that has been done."""
    outcome = best.user_attrs["outcome"]
    final = {"trial": best.number, "values": outcome["values"], "metrics": outcome["metrics"]}
    own = folder / "trials" / str(best.number)
    earlier = records.recall("winner")
    places = [own, *([Path(outcome["folder"])] if outcome["folder"] else [])]
    if earlier and earlier["trial"] == best.number:
        final, places = earlier, [*places, Path(earlier["folder"])]
    elif not outcome["folder"]:
        places = []  # Anything there is from a refit that was interrupted.
    order = Order(best.params, f"trial-{best.number}-refit", records.group, str(own))
    source = next((place for place in places if (place / CHECKPOINT).exists()), None)
    if source is None:
        # It was cross-validated, or it ran on a machine whose disk this one cannot read.
        judge, source = Judge(options, options.worst), own
        final = {"trial": best.number, "values": fitter.run(order, judge), "metrics": judge.metrics}
        judge.require_finite()

    checkpoint = folder / "checkpoints" / CHECKPOINT
    checkpoint.parent.mkdir(exist_ok=True)
    if (source / CHECKPOINT).is_dir():
        shutil.copytree(source / CHECKPOINT, checkpoint, dirs_exist_ok=True)
    else:
        shutil.copyfile(source / CHECKPOINT, checkpoint)
    for name in ("schedule.csv", "losses.csv", "schedule.png"):
        (folder / name).unlink(missing_ok=True)  # An earlier winner's.
    if (source / "schedule.csv").exists():
        schedule = Schedule.load(source, losses=True)
        schedule.export(folder)
        schedule.plot(folder / "schedule.png")
    if "test" not in final:
        final["test"] = fitter.run(order._replace(checkpoint=str(checkpoint)))
        records.remember("winner", final | {"folder": str(source)})
    return final | {"checkpoint": checkpoint}


def _write(result: SearchResult) -> None:
    from .plots import plot_history, plot_importance  # Loads matplotlib, which no other rank needs.

    text = json.dumps(result.to_json(), indent=2, allow_nan=False)
    (result.folder / "result.json").write_text(text + "\n", encoding="utf-8")
    (result.folder / "overrides.txt").write_text(" ".join(result.overrides) + "\n", encoding="utf-8")
    assert result.study is not None
    plot_history(result.study, result.monitor).savefig(result.folder / "history.png")
    plot_importance(result.importance).savefig(result.folder / "importance.png")
