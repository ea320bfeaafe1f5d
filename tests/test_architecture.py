"""Imports point one way, and one module holds all private Lightning API."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "lightning_hypertune"
MAY_IMPORT = {
    "knobs": {"errors", "kernels", "signatures"},
    "stn": {"errors", "kernels", "knobs"},
    "implicit": {"errors", "kernels", "knobs", "stn"},
    "optim": {"atomic", "errors", "kernels", "knobs", "stn", "implicit"},
    "report": {"atomic", "errors", "knobs"},
    "callbacks": {
        "errors",
        "kernels",
        "knobs",
        "stn",
        "implicit",
        "optim",
        "report",
        "signatures",
        "lightning",
    },
    "search": {"errors", "credentials", "packages", "report", "callbacks", "lightning"},
}


def imported(folder):
    """The first part of each import's name, with that of the package left off."""
    names = set()
    for path in folder.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level != 1:
                names |= {node.module} if node.module else {alias.name for alias in node.names}
    return {name.removeprefix("lightning_hypertune.").partition(".")[0] for name in names}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_one_way(folder):
    layered = {path.stem for path in PACKAGE.iterdir()} | {
        "lightning",
        "pytorch_lightning",
        "hydra",
        "recipes",
    }
    assert imported(PACKAGE / folder) & layered <= MAY_IMPORT[folder] | {folder}


def test_recipes_know_nothing_of_the_library():
    assert not imported(ROOT / "recipes") & {"lightning_hypertune", *MAY_IMPORT}


def test_private_lightning_api_stays_in_one_module():
    private = re.compile(r"\b(trainer|strategy|lightning_module|pl_module)\.(_[a-z]|fit_loop)")
    assert {path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text())} == {
        "internals.py"
    }
