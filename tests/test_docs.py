"""The pages' code runs on a reader's own small model, and their links lead somewhere."""

import contextlib
import re
import shlex
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import lightning as L
import pytest
import small
import torch
from lightning.pytorch.loggers import CSVLogger
from processes import on_ranks
from test_cli import hypertune  # noqa: F401

import lightning_hypertune
from lightning_hypertune.recipes.fashion_mnist import FashionMNISTData
from lightning_hypertune.recipes.splits import Rows, Splits

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# These bring their own models, and are run beside their features' tests.
RUN_ELSEWHERE = ("implicit", "implicit_callback", "search", "screening")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def train(model, optimizer, loader):
    for batch in loader:
        optimizer.zero_grad()
        model.loss(batch).backward()
        optimizer.step()


def readers_names():
    """What the pages take the reader to have."""
    model, (train_loader, val_loader) = small.Net(), small.loaders()
    model.noise_std, model.set_penalty = 0.1, lambda value: None
    return {
        **vars(lightning_hypertune),
        **dict.fromkeys(("train_loader", "all_data", "loader"), train_loader),
        "L": L,
        "WandbLogger": lambda project: CSVLogger(project),
        "model": model,
        "fresh_model": small.Net(),
        "new_model": small.Net(),
        "val_loader": val_loader,
        "episodes": [(small.Net(), train_loader)],
        "train": train,
        "loss_function": lambda *batch: model.loss(batch),
        "config": {"holes": 1},
        "dataset": SimpleNamespace(transform=SimpleNamespace(strength=0.5)),
    }


def run(page, folder, **sizes):
    def small_trainer(trainer=L.Trainer, **options):
        return trainer(**small.QUIET | options | sizes)

    with contextlib.chdir(folder), mock.patch.object(L, "Trainer", small_trainer):
        names = readers_names()
        if page.stem == "schedules":
            small.fit(names.setdefault("tuner", lightning_hypertune.STNCallback()))
            names["tuner"].schedule.export("run")
        exec("\n".join(blocks(page, "python")), names)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if blocks(p, "python") and p.stem not in RUN_ELSEWHERE], ids=lambda p: p.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    if page.stem == "distributed":
        on_ranks(2, partial(run, page, tmp_path, devices=2, max_epochs=2))
    elif page.stem == "recipes":
        images = Rows(torch.rand(16, 1, 28, 28), torch.arange(16) % 10)
        monkeypatch.setattr(FashionMNISTData, "load", lambda self: Splits(images, images, images))
        run(page, tmp_path, max_epochs=4)
    else:
        run(page, tmp_path, max_epochs=15)


def commands():
    """Those of the search pages are run whole, in test_cli_search.py."""
    pages = [page for page in PAGES if page.stem not in RUN_ELSEWHERE]
    lines = "".join(block for page in pages for block in blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("hypertune ") and "$(" not in line]


def first_job(command):
    """The arguments that print a command's configuration. Of a sweep, they take each first value."""
    words = shlex.split(command.replace("--cfg job", ""), comments=True)[1:]
    if "--multirun" in words:
        words = [word.partition(",")[0] for word in words if word != "--multirun"]
    return [*words, "--cfg", "job"]


@pytest.mark.parametrize("command", commands())
def test_the_commands_name_options_that_exist(command, hypertune, capsys):  # noqa: F811
    hypertune(*first_job(command), short=False)
    assert "trainer:" in capsys.readouterr().out


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.is_file(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert not [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme]
