"""The pages' code runs on a reader's own small model, and their links lead somewhere."""

import re
from pathlib import Path

import lightning as L
import pytest
import small
from lightning.pytorch.loggers import CSVLogger

import lightning_hypertune

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Pages whose code brings its own model are run beside their feature's tests.
ON_THE_READERS_MODEL = [
    "README.md",
    *(f"docs/{name}.md" for name in ("augmentation", "callback", "dashboards", "extending", "learning_rate")),
    "docs/schedules.md",
]


@pytest.mark.parametrize("page", ON_THE_READERS_MODEL)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = L.Trainer
    monkeypatch.setattr(L, "Trainer", lambda **options: trainer(**small.QUIET | options | {"max_epochs": 15}))
    train, val = small.loaders()
    names = {
        "L": L,
        "model": small.Net(),
        "fresh_model": small.Net(),
        "train_loader": train,
        "all_data": train,
    }
    names |= {
        "val_loader": val,
        "WandbLogger": lambda project: CSVLogger(project),
        **vars(lightning_hypertune),
    }
    small.fit(tuner := lightning_hypertune.STNCallback(), max_epochs=1)
    tuner.schedule.export("run")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), names | {"tuner": tuner})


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
