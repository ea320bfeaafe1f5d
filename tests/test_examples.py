"""Each example, at a tiny size, reaches its result and draws it."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.svm import LinearSVC

from lightning_hypertune.examples import dictionary, distillation, imaml, packing, ridge, svm
from lightning_hypertune.examples.command import Labelled, image_splits


@pytest.fixture
def run(tmp_path):
    def run(example, arguments=""):
        results = example.main(["--out", str(tmp_path), *arguments.split()])
        stem = tmp_path / example.__name__.rpartition(".")[2]
        assert json.loads(stem.with_suffix(".json").read_text()) == results
        with Image.open(stem.with_suffix(".png")) as plot:
            assert np.asarray(plot).std() > 0
        return results

    return run


def test_ridge_on_a_table_matches_its_grid(run, tmp_path):
    rows = np.random.default_rng(0).normal(size=(200, 13))
    rows[:, -1] = rows[:, :-1].sum(1) + 3 * rows[:, -1]
    np.savetxt(tmp_path / "table.csv", rows, delimiter=",")
    results = run(ridge, f"--data {tmp_path / 'table.csv'}")
    assert results["val_error"] == pytest.approx(results["best_grid_error"], rel=2e-3)


def test_ridge_downloads_nothing_for_a_mistyped_table(run, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr("lightning_hypertune.recipes.files.download_url_to_file")
    with pytest.raises(SystemExit):
        run(ridge, f"--data {tmp_path / 'absent.csv'}")
    assert "does not exist" in capsys.readouterr().err


def test_svm_lowers_its_validation_loss(run):
    results = run(svm, "--train-size 100 --steps 6")
    assert results["val_loss"] < 0.8 * results["first_val_loss"] and results["test_accuracy"] > 0.75


def test_svm_is_that_of_crammer_and_singer():
    inputs, labels = image_splits(None, 60, 1, 1)[0]
    train = Labelled((inputs - inputs.mean(0)).double(), torch.eye(10).double()[labels])
    penalty = torch.tensor(5.0).double()
    weights = svm.primal(svm.solve_dual(train.targets, penalty, train), penalty, train)
    other = LinearSVC(multi_class="crammer_singer", C=0.2, fit_intercept=False, tol=1e-8, random_state=0)
    np.testing.assert_allclose(weights.T, other.fit(train.inputs, labels).coef_, atol=1e-5)


def test_learned_atoms_beat_principal_components(run):
    results = run(dictionary, "--train-size 200 --atoms 3 --steps 30")
    assert results["test_accuracy"] > results["unsupervised_test_accuracy"] + 0.05


def test_distilled_images_beat_class_means(run):
    results = run(distillation, "--steps 12")
    assert results["test_accuracy"] > results["class_means_test_accuracy"] + 0.02


def test_packing_agrees_with_finite_differences(run):
    results = run(packing, "--discs 12")
    assert results["discs_held"] >= 9 and results["error_against_finite_differences"] < 1e-3


def test_a_learned_anchor_beats_a_random_one(run):
    results = run(imaml, "--tasks 8 --steps 25")
    assert results["learned_anchor_test_error"] < 0.6 * results["random_anchor_test_error"]


@pytest.mark.parametrize(
    ("example", "arguments", "message"),
    [
        (svm, "--steps 0", "positive integer"),
        (ridge, "--train-size 5000", "Ask for fewer"),
        (packing, "--discs 4", "at least 8"),
    ],
)
def test_bad_options(run, capsys, example, arguments, message):
    with pytest.raises(SystemExit):
        run(example, arguments)
    assert message in capsys.readouterr().err
