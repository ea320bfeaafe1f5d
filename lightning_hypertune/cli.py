"""The `hypertune` command: Hydra composes a configuration, and `experiment` or `searching` runs it."""

import logging
import os
import re
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from hydra.types import RunMode
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import DictConfig, OmegaConf

from .configuration import key_of, repeat, resolve
from .credentials import PASSWORD_VARIABLE, split_password
from .experiment import run
from .idle_options import check_sections, refuse_stray_keys
from .mistakes import composing, job_began, message_for
from .packages import START_UP_LOGGERS
lazy from .searching import run_search

# Advice that does not apply to data held in memory, or that only Lightning's maintainers can act on.
IDLE_WARNINGS = (
    r".*does not have many workers",
    r".*smaller than the logging interval",
    r".*isinstance\(treespec, LeafSpec\)",
    r"Checkpoint directory .* exists and is not empty",
    r"The dirpath has changed from",
)
# Lightning's start-up tips, and a line for each request to the Hugging Face Hub.
CHATTY_LOGGERS = (*START_UP_LOGGERS, "httpx", "httpx2")
# Hydra's own files are left to rank 0.
OTHER_RANKS = ("hydra.output_subdir=null", "hydra/job_logging=stdout")
_TAKE_A_PATH = ("--config-dir", "-cd", "--config-path", "-cp", "--experimental-rerun")
_STORAGE_IN_DICT = re.compile(r"""(\bstorage\s*:\s*)('[^']*'|"[^"]*"|(?:\$\{[^}]*\}|[^,}])*)""")


def main() -> None:
    OmegaConf.register_new_resolver("repeat", repeat, replace=True)
    arguments = _unnested([_without_password(argument) for argument in sys.argv[1:]])
    if rank_zero_only.rank > 0:  # type: ignore[attr-defined]
        arguments = [*OTHER_RANKS, *arguments]
    sys.argv[1:] = _overrides_first(arguments)
    with composing():
        _job()


def _overrides_first(arguments: list[str]) -> list[str]:
    """Hydra takes overrides only if they stand side by side, with no flag between them."""
    overrides: list[str] = []
    flags: list[str] = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        is_override = re.match(r"~|[^-].*=", word) and before not in _TAKE_A_PATH
        (overrides if is_override else flags).append(word)
    return overrides + flags


def _without_password(argument: str) -> str:
    """Hydra saves and prints the arguments, and W&B uploads them. A password moves to the environment."""
    key, _, value = argument.partition("=")
    if key_of(key) == "search":
        return _STORAGE_IN_DICT.sub(lambda found: found[1] + _public_url(found[2]), argument)
    return f"{key}={_public_url(value)}" if key_of(key) == "search.storage" else argument


def _public_url(value: str) -> str:
    if "://" not in value:
        return value
    url, password = split_password(value[1:-1] if value[0] in "'\"" and value[0] == value[-1] else value)
    if password is not None and _is_reference(password):
        return value
    if password is not None:
        os.environ[PASSWORD_VARIABLE] = password
    return f"'{url}'"


def _unnested(arguments: list[str]) -> list[str]:
    """Hydra cannot put `optimizer.lr` inside the list that `optimizer` is, so it becomes one dotted key."""
    prefix = "search.space."
    lists = tuple(
        f"{key_of(each)}." for each in arguments if key_of(each).startswith(prefix) and "=[" in each
    )
    rewritten = []
    for argument in arguments:
        key, value = key_of(argument), argument.partition("=")[2]
        is_inside = key.startswith(lists) and argument.startswith("+")
        rewritten.append(f"++search.space={{{key.removeprefix(prefix)}:{value}}}" if is_inside else argument)
    return rewritten


def _is_reference(password: str) -> bool:
    """Such as `${oc.env:NAME}`, which Hydra saves as it is written."""
    return password.startswith("${") and password.endswith("}")


def _unsave_password(config: DictConfig, job: Any) -> None:
    """By now Hydra has saved what the user's own YAML files say."""
    written: Any = OmegaConf.to_container(config)
    storage = search.get("storage") if isinstance(search := written.get("search"), dict) else None
    if (
        not isinstance(storage, str)
        or (split := split_password(storage))[1] is None
        or _is_reference(split[1])
    ):
        return
    saved = [Path(job.runtime.output_dir, job.output_subdir or "", "config.yaml")]
    saved += [Path(job.sweep.dir, "multirun.yaml")] if job.mode == RunMode.MULTIRUN else []
    for path in filter(Path.is_file, saved):
        content = OmegaConf.load(path)
        OmegaConf.update(content, "search.storage", split[0])
        OmegaConf.save(content, path)


@hydra.main(config_path="pkg://lightning_hypertune.conf", config_name="config", version_base="1.3")
def _job(config: DictConfig) -> None:
    """Run one job. A user's mistake ends in a short message; HYDRA_FULL_ERROR=1 shows its traceback."""
    job_began()
    # `python -m` finds the user's own modules in the working directory; an installed script does not.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    for message in IDLE_WARNINGS:
        warnings.filterwarnings("ignore", message)
    for name in CHATTY_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    job = HydraConfig.get()
    folder, multirun = Path(job.runtime.output_dir), job.mode == RunMode.MULTIRUN
    settings: dict[str, Any] = {}
    _unsave_password(config, job)
    try:
        settings = resolve(config)
        refuse_stray_keys(settings, f"{config} {job}")
        check_sections(settings, job.overrides.task, multirun=multirun)
        if settings["search"]["method"] is None:
            run(settings, folder, multirun=multirun)
        else:
            run_search(config, folder, multirun=multirun)
    except Exception as error:
        if (refusal := message_for(error, settings.get("resume"))) is None:
            raise
        # Hydra prints this type without a traceback.
        raise CompactHydraException(refusal) from error
    # Under torchrun each rank names a folder by its own clock. Those of the other ranks stay empty.
    if folder != Path.cwd():
        with suppress(OSError):
            folder.rmdir()
