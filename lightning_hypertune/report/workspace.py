"""A saved Weights & Biases workspace that compares schedules across runs. Needs `wandb-workspaces`."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import wandb
import wandb_workspaces.reports.v2 as reports
import wandb_workspaces.workspaces as workspaces

from .names import WANDB_STEP, by_kind, final_key, side_key, value_key
from .wandb_run import VALUES_TABLE

_RUNS_READ = 50
_DIAGNOSTICS = {"hypergradient": "Hypergradients", "perturbation": "Perturbation scales"}


def logged_knobs(entity: str, project: str) -> list[str]:
    """Ask W&B for the knobs of the project's latest runs."""
    runs = islice(wandb.Api().runs(f"{entity}/{project}", order="-created_at"), _RUNS_READ)
    keys = {key for run in runs for key in run.summary_metrics}
    return sorted(key.removeprefix(value_key("")) for key in keys if key.startswith(value_key("")))


def build(
    entity: str, project: str, name: str, knobs: Sequence[str], metrics: Sequence[str]
) -> workspaces.Workspace:
    """Describe the workspace, without contacting W&B. Each panel has a line or a bar for each run.

    Panels list their keys in full. A pattern or an expression would give a knob's name a meaning.
    """
    kinds = by_kind(knobs)
    finals = [
        reports.BarPlot(title=kind, metrics=[final_key(knob) for knob in names])
        for kind, names in kinds.items()
    ]
    opened: dict[str, list[Any]] = {
        "Scores": [_line(metric, [metric]) for metric in metrics],
        **{
            f"Schedules: {kind}": [_line(knob, [value_key(knob)]) for knob in names]
            for kind, names in kinds.items()
        },
        "Final values": [*finals, reports.WeavePanelSummaryTable(table_name=VALUES_TABLE)],
    }
    closed: dict[str, list[Any]] = {
        title: [_line(kind, [side_key(f"{quantity}/{k}") for k in names]) for kind, names in kinds.items()]
        for quantity, title in _DIAGNOSTICS.items()
    }
    closed["Implicit solves"] = [_line("residual", [side_key("solve/residual")])]
    sections = [
        workspaces.Section(name=title, panels=panels, is_open=title in opened)
        for title, panels in (opened | closed).items()
    ]
    settings = workspaces.WorkspaceSettings(x_axis=WANDB_STEP)
    try:
        return workspaces.Workspace(
            entity=entity, project=project, name=name, sections=sections, settings=settings
        )
    except ValueError as error:
        raise ValueError(f"W&B refuses {name!r}. Choose a --name without symbols or emoji.") from error


def _line(title: str, keys: Sequence[str]) -> reports.LinePlot:
    return reports.LinePlot(title=title, x=WANDB_STEP, y=list(keys))
