"""The three recipes at a tiny size, and the code of the manual."""

import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.stats import rankdata

from lightning_hypertune.examples import pretraining, random_search, screening
from lightning_hypertune.search import Options

DOCS = Path(__file__).parents[2] / "docs"


def run(example, folder, arguments):
    results = example.main(["--out", str(folder), *arguments.split()])
    with Image.open(folder / f"{example.__name__.rpartition('.')[2]}.png") as plot:
        assert np.asarray(plot).std() > 0
    return results


def test_more_random_trials_find_a_better_winner(tmp_path):
    results = run(random_search, tmp_path, "--train-size 200 --epochs 2 --grid-trials 2 --random-trials 8")
    assert results["random_8_test_accuracy"] > results["random_1_test_accuracy"]
    assert random_search.winners(np.array([[1, 9], [2, 3], [5, 4], [0, 8]]), 2).tolist() == [3, 4]


def test_screening_agrees_with_training(tmp_path):
    assert run(screening, tmp_path, "--train-size 400 --epochs 4 --draws 2")["rank_correlation"] > 0.3
    assert (screening.ranks([3, 1, 3, 2]) + 0.5).tolist() == rankdata([3, 1, 3, 2]).tolist()


def test_pretraining_beats_torchs_own_start(tmp_path):
    results = run(pretraining, tmp_path, "--train-size 400 --epochs 8 --pretraining-epochs 5 --repeats 1")
    for start in ("autoencoder", "rbm"):
        assert results[f"{start}_test_accuracy"] > results["random_test_accuracy"] + 0.1


@pytest.mark.parametrize("page", ["search.md", "screening.md"])
def test_the_code_of_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    names = {}
    exec(re.sub(r"\b(trials|max_epochs)=\d+", r"\1=2", "\n".join(blocks)), names)
    assert names["result"].test["test_loss"] > 0


def test_the_manual_names_every_option():
    manual = (DOCS / "search.md").read_text(encoding="utf-8")
    assert not [option.name for option in fields(Options) if f"`{option.name}`" not in manual]
