"""`hypertune-report`. A stand-in takes the place of W&B's servers."""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import wandb
from wandb.sdk.lib.service.service_connection import WandbApiFailedError

from lightning_hypertune import Schedule
from lightning_hypertune.report import plot
from lightning_hypertune.report.command import main

ODD = "dropout/a(.*)${b}"


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, values in {"x/a": {ODD: 0.1, "l1": 0.0}, "y/b": {"dropout/b": 0.2, "l1": 1e-5}}.items():
        schedule = Schedule.constant(values)
        schedule.losses.add("validation", 5, 0.5)
        schedule.export(name)


@pytest.fixture(autouse=True)
def server(monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    api = mock.Mock()
    api._service_api = mock.Mock(app_url="https://wandb.invalid/")
    vars(api)["_service_api"] = api._service_api
    api._service_api.execute_graphql.return_value = {"upsertView": {"view": {"id": "1", "name": "nw-a-v"}}}
    api.runs.return_value = []
    monkeypatch.setattr(wandb, "Api", lambda: api)
    return api


def saved(server):
    """The request that saved the workspace, and the settings of each section's panels."""
    request = server._service_api.execute_graphql.call_args.kwargs["variables"]
    sections = json.loads(request["spec"])["section"]["panelBankConfig"]["sections"]
    return request, {
        section["name"]: [panel["config"] for panel in section["panels"]] for section in sections
    }


def test_the_workspace_has_a_panel_for_each_knob_on_the_trainers_step(server, capsys):
    main(["workspace", "team/project", "x/a", "y/b/schedule.csv", "--metrics", "val/acc"])
    request, sections = saved(server)
    assert (request["entityName"], request["projectName"]) == ("team", "project")
    assert capsys.readouterr().out.startswith("https://wandb.invalid/team/project?nw=")

    assert not sections.pop("Hidden Panels")
    *bars, table = sections.pop("Final values")
    assert [bar["metrics"][0] for bar in bars] == [f"hypertune_final/{ODD}", "hypertune_final/l1"]
    assert "hypertune_panels/values" in json.dumps(table)
    assert {title: [panel["metrics"] for panel in panels] for title, panels in sections.items()} == {
        "Scores": [["val/acc"]],
        "Schedules: dropout": [[f"hypertune/{ODD}"], ["hypertune/dropout/b"]],
        "Schedules: l1": [["hypertune/l1"]],
        "Implicit solves": [["hypertune_solve/residual"]],
        **{
            title: [[f"{prefix}/{ODD}", f"{prefix}/dropout/b"], [f"{prefix}/l1"]]
            for title, prefix in (
                ("Hypergradients", "hypertune_hypergradient"),
                ("Perturbation scales", "hypertune_perturbation"),
            )
        },
    }
    for panel in (panel for panels in sections.values() for panel in panels):
        assert panel["xAxis"] == "trainer/global_step" and not panel.get("useMetricRegex")


def test_without_schedules_the_knobs_come_from_the_projects_runs(server):
    keys = ["hypertune/l1", "hypertune_final/l1", "val_loss"]
    server.runs.return_value = [SimpleNamespace(summary_metrics=dict.fromkeys(keys, 0.1))]
    main(["workspace", "team/project"])
    assert [title for title in saved(server)[1] if title.startswith("Schedules")] == ["Schedules: l1"]


@pytest.mark.parametrize(
    ("arguments", "labels"), [("x/a y/b/schedule.csv", ["x/a", "y/b"]), ("x/a y/b --labels p q", ["p", "q"])]
)
def test_saved_runs_are_overlaid_with_their_losses(arguments, labels, tmp_path):
    with mock.patch("lightning_hypertune.report.command.plot_runs", wraps=plot.plot_runs) as plot_runs:
        main(["plot", *arguments.split(), "-o", "new/both.svg"])
    runs = plot_runs.call_args.args[0]
    assert list(runs) == labels and all(run.losses == {"validation": {5: 0.5}} for run in runs.values())
    assert "<svg" in (tmp_path / "new/both.svg").read_text()


def test_overrides_are_printed_as_the_folder_holds_them(tmp_path, capsys):
    main(["overrides", "y/b"])
    expected = "tuner=fixed +tuner.values={dropout/b:0.2} +tuner.values={l1:1e-05}\n"
    assert capsys.readouterr().out == (tmp_path / "y/b/overrides.txt").read_text() == expected


def refusal(arguments, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(arguments.split())
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plot x", "schedule.csv does not exist"),
        ("plot x/a/overrides.txt", "no row is a header"),
        ("plot x/a y/b --labels p", "--labels"),
        ("plot x/a x/a", "--labels"),
        ("plot x/a -o plot.doc", "supported formats"),
        ("workspace project", "ENTITY/PROJECT"),
        ("workspace team/project", "have no knobs"),
        ("workspace team/project x/a --name a+b", "--name"),
    ],
)
def test_a_mistake_gets_a_short_message(arguments, message, capsys):
    printed = refusal(arguments, capsys)
    assert message in printed and printed.count("\n") == 1


def test_a_missing_package_or_permission_names_its_remedy(server, monkeypatch, capsys):
    server._service_api.execute_graphql.side_effect = WandbApiFailedError("permission denied")
    assert "wandb login" in refusal("workspace team/project x/a", capsys)
    monkeypatch.setitem(sys.modules, "wandb_workspaces", None)
    assert "lightning-hypertune[workspace]" in refusal("workspace team/project x/a", capsys)


def test_an_overlay_leaves_out_the_runs_without_a_schedule(tmp_path, capsys):
    (tmp_path / "failed").mkdir()
    main(["plot", "x/a", "failed", "y/b"])
    assert "Left out failed" in capsys.readouterr().out and (tmp_path / "schedules.png").exists()
    with pytest.raises(SystemExit):
        main(["plot", "failed"])
