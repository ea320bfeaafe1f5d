"""The tables of the headline benchmark."""

import math
from collections.abc import Mapping, Sequence
from statistics import mean, median, stdev

from .jobs import Result, print_table
from .search import curve, stored

# By task, contender and seed.
Runs = dict[str, dict[str, dict[int, Result]]]
# By task and contender: the time of a fit over that of a plain one, for each seed.
Costs = Mapping[str, Mapping[str, Sequence[float]]]

STARTS = ("tuned", "from_off", "from_strong")
RIVALS = ("untuned", "constant", "ramp", "tpe", "random", "delta_stn")


def loss(by_seed: Mapping[int, Result]) -> float:
    return mean(result["test_loss"] for result in by_seed.values())


def _error(values: Sequence[float]) -> float:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else math.inf


def _paired(runs: Mapping[str, Mapping[int, Result]], name: str, rival: str) -> tuple[float, float] | None:
    """The excess of test loss over the rival's, and its standard error, as shares of the rival's."""
    seeds = runs.get(name, {}).keys() & runs.get(rival, {}).keys()
    if not seeds:
        return None
    gaps = [runs[name][seed]["test_loss"] - runs[rival][seed]["test_loss"] for seed in seeds]
    base = mean(runs[rival][seed]["test_loss"] for seed in seeds)
    return mean(gaps) / base, _error(gaps) / base


def _summary(by_seed: Mapping[int, Result], key: str) -> str:
    scores = [result[key] for result in by_seed.values() if result[key] is not None]
    if not scores:
        return ""
    form = ".3f" if mean(scores) >= 0.2 else ".4f"
    error = f" ± {_error(scores):{form}}" if key == "test_loss" and len(scores) > 1 else ""
    return f"{mean(scores):{form}}{error}"


def print_scores(runs: Runs, contenders: Sequence[str]) -> None:
    for key in ("test_loss", "last_loss", "scaled_loss", "accuracy"):
        rows = [[name, *(_summary(runs[task].get(name, {}), key) for task in runs)] for name in contenders]
        print_table([key, *runs], [row for row in rows if any(row[1:])])


def _share(runs: Mapping[str, Mapping[int, Result]], name: str) -> float | None:
    """Of the search's gain. None unless that gain is over twice its standard error."""
    search, ours = _paired(runs, "tpe", "untuned"), _paired(runs, name, "untuned")
    return ours[0] / search[0] if search and ours and -search[0] > 2 * search[1] else None


def _compute_to_match(task: str, runs: Mapping[str, Mapping[int, Result]], costs: Costs) -> float | None:
    """The search's, in tuned runs. One that never matches counts at its full cost."""
    if not ((trials := stored(task, "tpe")) and "tuned" in runs and costs[task].get("tuned")):
        return None
    points = curve(trials)
    spent = next((cost for cost, found in points if found <= loss(runs["tuned"])), points[-1][0])
    return spent / median(costs[task]["tuned"])


def _print_rows(
    title: str, tasks: Sequence[str], rows: Mapping[str, tuple[str, Sequence[float | None]]]
) -> None:
    """Each row has a format and a figure for each task, and gets their median."""
    table = []
    for name, (form, figures) in rows.items():
        if known := [figure for figure in figures if figure is not None]:
            table.append([name, *("" if f is None else form.format(f) for f in (*figures, median(known)))])
    print_table([title, *tasks, "median"], table)


def print_verdicts(runs: Runs, costs: Costs) -> None:
    tasks = list(runs)
    timed = dict.fromkeys(name for task in tasks for name in costs[task])
    times = {name: [median(costs[t][name]) if costs[t].get(name) else None for t in tasks] for name in timed}
    _print_rows("Time over a plain fit", tasks, {name: ("{:.2f}", row) for name, row in times.items()})

    shares = {f"Share of the gain: {n}": ("{:.0%}", [_share(runs[t], n) for t in tasks]) for n in STARTS}
    spent = [curve(trials)[-1][0] if (trials := stored(task, "tpe")) else None for task in tasks]
    matched = [_compute_to_match(task, runs[task], costs) for task in tasks]
    many = [bool((trials := stored(task, "tpe")) and len(trials[0]["values"]) >= 6) for task in tasks]
    compute = {
        "Its cost, in plain runs": ("{:.0f}", spent),
        "Its cost until it matches, in tuned runs": ("{:.1f}", matched),
        "The same, with 6 or more knobs": (
            "{:.1f}",
            [cost if counts else None for cost, counts in zip(matched, many, strict=True)],
        ),
    }
    _print_rows("Against TPE", tasks, shares | compute)

    rows = []
    for name, rival in [*(("tuned", rival) for rival in RIVALS), *((name, "untuned") for name in STARTS[1:])]:
        gaps = [_paired(runs[task], name, rival) for task in tasks]
        cells = [f"{g[0]:+.1%}" + " worse" * (g[0] > max(0.01, 2 * g[1])) if g else "" for g in gaps]
        if any(gaps):
            rows.append([f"{name} against {rival}", *cells, f"{median(g[0] for g in gaps if g):+.1%}"])
    print_table(["Test loss, paired by seed", *tasks, "median"], rows)
