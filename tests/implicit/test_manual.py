"""The code in the manual runs, in order, and the manual names everything that it should."""

import re
from pathlib import Path

import pytest
import torch

from lightning_hypertune import implicit

DOCS = Path(__file__).parents[2] / "docs"
MANUAL = (DOCS / "implicit.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", ["implicit.md", "implicit_callback.md"])
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    torch.manual_seed(0)
    exec("\n".join(blocks), {})


def test_every_solver_condition_and_map_is_named():
    modules = {f"{implicit.__name__}.{name}" for name in ("solvers", "conditions", "proximal", "root")}
    names = [name for name in implicit.__all__ if getattr(implicit, name).__module__ in modules]
    assert names and not [name for name in names if f"`{name}" not in MANUAL]
