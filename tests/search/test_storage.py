"""A study outlives its process, is shared by workers, and is never mixed with another."""

import os
import shutil
import signal
import sqlite3
import uuid
from contextlib import closing
from pathlib import Path

import optuna
import pytest
from processes import CONTEXT, PATIENCE, on_ranks
from scripted import Scripted, quietly, scripted, settings, states

from lightning_hypertune import SetupError
from lightning_hypertune.credentials import split_password
from lightning_hypertune.search import Float, records

X = {"x": Float(0, 1)}
SERVER = os.environ.get("HYPERTUNE_TEST_POSTGRES")
needs_server = pytest.mark.skipif(not SERVER, reason="needs PostgreSQL: run it with .ci/with-postgres")


def line(params):
    return scripted(params["x"])


def killed_in_trial_two(folder):
    def build(params):
        if params.name == "trial-2":
            os.kill(os.getpid(), signal.SIGKILL)
        return line(params)

    quietly(build, X, folder, method="random", trials=4)


def test_a_killed_search_resumes_with_no_trial_lost(tmp_path):
    folder = tmp_path / "odd {name} 100%?"
    on_ranks(1, killed_in_trial_two, folder, exit_code=-signal.SIGKILL)
    result = quietly(line, X, folder, method="random", trials=4)
    trials = result.study.trials
    assert states(result) == ["complete", "complete", "fail", "complete", "complete"]
    assert trials[3].params == trials[2].params and len(set(settings(result))) == 4
    assert trials[0].user_attrs["worker"]["pid"] != os.getpid() and (folder / "study.db").exists()


def test_a_trial_whose_worker_died_as_it_took_it_is_not_waited_for(resume, tmp_path):
    optuna.load_study(study_name="search", storage=f"sqlite:///{tmp_path}/study.db").ask()
    assert states(resume(trials=2)) == ["complete", "fail", "complete"]


def test_ctrl_c_ends_the_search_and_its_trial_is_tried_again(tmp_path):
    class Interrupted(Scripted):
        def training_step(self, batch, index):
            raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        quietly(lambda p: scripted(0, model=Interrupted), X, tmp_path, trials=1)
    signal.signal(signal.SIGINT, handler)  # Lightning ignores it from then on.
    lost, again = quietly(line, X, tmp_path, trials=1).study.trials
    assert again.params == lost.params and again.value == pytest.approx(again.params["x"])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    quietly(line, X, folder, trials=1, context={"epochs": 1})
    return folder


@pytest.fixture
def resume(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)
    return lambda space=X, **options: quietly(line, space, tmp_path, **{"context": {"epochs": 1}} | options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"monitor": "val_error"}, "monitor was 'val_loss' and is now 'val_error'"),
        ({"direction": "maximize"}, "direction was 'minimize'"),
        ({"folds": 2}, "folds was None"),
        ({"context": {"epochs": 2}}, "epochs was 1"),
        ({"space": {"x": Float(0.1, 1, log=True)}}, "only the ends of a range"),
        ({"name": "other"}, "holds the trials of another study"),
    ],
)
def test_another_objective_is_refused_and_nothing_is_lost(resume, tmp_path, change, message):
    with pytest.raises(SetupError, match=message):
        resume(**change)
    assert len(optuna.load_study(study_name="search", storage=f"sqlite:///{tmp_path}/study.db").trials) == 1
    assert (tmp_path / "trials/0/best.ckpt").exists()


def test_a_range_may_widen_and_the_budget_may_grow(resume):
    result = resume({"x": Float(-1, 1)}, trials=2, queue=[{"x": -0.5}])
    assert (result.trial, result.test) == (1, {"test_loss": -0.5})


def test_other_formats_and_other_programs_studies_are_refused(resume, tmp_path, monkeypatch):
    foreign = optuna.create_study(study_name="foreign", storage=f"sqlite:///{tmp_path}/study.db")
    foreign.optimize(lambda trial: 0, 1)
    with pytest.raises(SetupError, match="another program"):
        resume(name="foreign")
    monkeypatch.setattr(records, "FORMAT", 0)
    with pytest.raises(SetupError, match="has format 1"):
        resume()


def test_a_winner_on_another_machines_disk_is_fitted_again(tmp_path):
    options = {"trials": 1, "storage": tmp_path / "shared.db"}
    first = quietly(line, X, tmp_path / "there", **options)
    shutil.rmtree(tmp_path / "there")
    second = quietly(line, X, tmp_path / "here", **options)
    assert second.checkpoint.exists() and second.test == first.test and len(second.study.trials) == 1


def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("my notes " * 50)
    with pytest.raises(SetupError, match="not a database"):
        quietly(line, X, tmp_path, storage=tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "my notes " * 50


def test_a_folder_of_the_users_own_trials_is_left_alone(tmp_path):
    (tmp_path / "trials/0").mkdir(parents=True)
    (tmp_path / "trials/0/mine.csv").touch()
    with pytest.raises(SetupError, match="no search made"):
        quietly(line, X, tmp_path)
    assert (tmp_path / "trials/0/mine.csv").exists()


def worker(folder, storage, name, gate, results):
    waits = [True]

    def build(params):
        if waits and waits.pop():
            gate.wait(PATIENCE)  # Both workers are now inside a trial.
        return line(params)

    result = quietly(build, X, folder, storage=storage, name=name, trials=8, queue=[{"x": 0.5}])
    results.put((result.test, result.score))


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgresql", marks=needs_server)])
def test_two_workers_share_a_study(tmp_path, database):
    storage, name = SERVER if database == "postgresql" else tmp_path / "shared.db", uuid.uuid4().hex
    gate, results = CONTEXT.Barrier(2), CONTEXT.SimpleQueue()
    workers = [
        CONTEXT.Process(target=worker, args=(tmp_path / side, storage, name, gate, results), daemon=True)
        for side in "ab"
    ]
    for process in workers:
        process.start()
    for process in workers:
        process.join(PATIENCE)
    assert [process.exitcode for process in workers] == [0, 0]

    result = quietly(line, X, tmp_path / "a", storage=storage, name=name, trials=8)
    assert states(result) == ["complete"] * 8 and len(set(settings(result))) == 8
    assert {trial.user_attrs["worker"]["pid"] for trial in result.study.trials} == {p.pid for p in workers}
    tested = [report for report in (results.get(), results.get()) if report[0]]
    assert tested and all(report == ({"test_loss": result.score}, result.score) for report in tested)
    if database == "postgresql":
        secret = split_password(SERVER)[1].encode()
        assert not [path for path in Path(tmp_path).rglob("*.*") if secret in path.read_bytes()]


@needs_server
def test_a_refused_password_is_not_in_the_message(tmp_path):
    wrong = SERVER.replace(split_password(SERVER)[1], "hunter@2")
    with pytest.raises(SetupError, match="password authentication failed") as refusal:
        quietly(line, X, tmp_path, storage=wrong)
    assert "hunter" not in str(refusal.value) and refusal.value.__suppress_context__


def test_a_study_with_a_damaged_page_is_refused(tmp_path):
    quietly(line, X, tmp_path, trials=1)
    with closing(sqlite3.connect(tmp_path / "study.db")) as connection:
        (page,) = connection.execute(
            "SELECT rootpage FROM sqlite_master WHERE name='trial_params'"
        ).fetchone()
        (size,) = connection.execute("PRAGMA page_size").fetchone()
    with (tmp_path / "study.db").open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"x" * size)
    with pytest.raises(SetupError, match=r"is damaged.*good copy"):
        quietly(line, X, tmp_path, trials=2)
