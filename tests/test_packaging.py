"""The wheel holds the whole project, and its command runs away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = {
    "lightning_hypertune": "lightning_hypertune",
    "conf": "lightning_hypertune/conf",
    "recipes": "lightning_hypertune/recipes",
}


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_installed_wheel_is_complete_and_runs(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    expected = {
        Path(installed) / path.relative_to(source / folder)
        for folder, installed in FOLDERS.items()
        for path in (source / folder).rglob("*.*")
    }
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    call(sys.executable, "-m", "pip", "install", *offline, "--target", site, source)
    assert {path.relative_to(site) for path in site.glob("lightning_hypertune/**/*.*")} == expected

    arguments = ["hydra.run.dir=run", "trainer.max_epochs=2", "trainer.accelerator=cpu"]
    call(site / "bin/hypertune", *arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert (tmp_path / "run/result.json").is_file() and (tmp_path / "run/schedule.png").is_file()


def test_every_dependency_has_a_tested_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [
        *project["dependencies"],
        *(r for extra in project["optional-dependencies"].values() for r in extra),
    ]
    pinned = re.findall(r"^([\w-]+)==", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert {re.match(r"[\w-]+", requirement)[0] for requirement in requirements} == set(pinned)
