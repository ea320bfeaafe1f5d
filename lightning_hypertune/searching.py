"""A search on the command line. Each trial is the job's configuration with a few more overrides."""

import copy
import pydoc
import re
import shlex
import warnings
from collections.abc import Mapping
from dataclasses import fields
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.utils import instantiate
from lightning.pytorch.loggers import WandbLogger
from omegaconf import DictConfig, OmegaConf, open_dict

from .configuration import ConfigError, build, flattened, guess, key_of, resolve
from .configured_space import read_space, require_some, space_around
from .credentials import split_password
from .experiment import assemble, loggable, refuse_restarts
from .idle_options import is_read, is_replaced
from .packages import NATIVE, package_of, retargeted
from .search import Choice, Fit, Params, SearchError, SearchResult, search
from .search.options import PLACEMENT, Options
from .search.result import spell
from .search.space import Parameter

_PLACEMENT = tuple(f"trainer.{name}" for name in PLACEMENT)
# The same for all trials.
_FIXED = ("search", "hydra", "logger", "strategy", "monitor", "direction", "resume", *_PLACEMENT)
# Settings that do not change a score, or not by much.
_INCIDENTAL = (
    *("logger.*", "monitor", "direction", "resume", "seed", "trainer.enable_*", "trainer.log_every_n_steps"),
    *("trainer.num_sanity_val_steps", "trainer.limit_test_batches", "trainer.profiler*", "trainer.logger*"),
    *(f"{key}*" for key in _PLACEMENT),
)
# Options of `search` that the command line takes from other keys.
_SET_ELSEWHERE = {
    **{name: name for name in ("monitor", "direction", "seed")},
    **dict(zip(PLACEMENT, _PLACEMENT, strict=True)),
    "folder": "hydra.run.dir",
    "progress": "trainer.enable_progress_bar",
    "context": "search.ignore",
}
_ABSENT = object()
# Quoted text, or punctuation with the spaces around it, at which a shell would split an override.
_SPACING = re.compile(r"""('[^']*'|"[^"]*")|\s*([][{},:])\s*""")


def run_search(config: DictConfig, folder: Path, *, multirun: bool = False) -> SearchResult:
    """Run the search that `config` describes, and fill `folder`."""
    settings = resolve(config)
    if settings["resume"] is not None:
        raise ConfigError(
            "resume= takes the checkpoint of one run. To resume a search, give its hydra.run.dir."
        )
    options = {name: value for name, value in settings["search"].items() if value is not None}
    written, auto, ignored = (
        read_space(options.pop("space", {})),
        options.pop("auto", None),
        options.pop("ignore", []),
    )
    _refuse_unknown(options)
    if not isinstance(auto, bool | None) or not isinstance(ignored, list):
        raise ConfigError("search.auto must be true or false, and search.ignore a list of keys.")
    space, first = space_around(settings) if (not written if auto is None else auto) else ({}, {})
    is_around = bool(space)
    space |= written
    require_some(space)
    trials = _Trials(config, folder)
    trials.check(written)
    if isinstance(queue := options.get("queue", []), list):
        options["queue"] = [
            flattened(s, lambda key, _: key in space) if isinstance(s, dict) else s for s in queue
        ]
        if first and options["method"] != "grid" and not written:
            options["queue"].append(first)

    # Built once here, so that a mistake in the Trainer's options is not taken for a failed trial.
    package = _package_named_by(settings["model"])
    settings["trainer"] = retargeted(settings["trainer"], package)
    trainer_options = {"_target_": f"{package}.Trainer", **settings["trainer"]}
    trainer = build("trainer", trainer_options | {"callbacks": None, "logger": False})
    if multirun:
        refuse_restarts(trainer)
    placement = {name: settings["trainer"][name] for name in PLACEMENT if name in settings["trainer"]}
    options |= instantiate(placement, _convert_="all") | {
        "monitor": settings["monitor"],
        "direction": settings["direction"],
        "seed": settings["seed"],
        "folder": folder,
        "context": _context(settings, ignored),
        "progress": bool(settings["trainer"].get("enable_progress_bar", True)),
    }
    try:
        result = search(trials.build, space, **options)
    except SearchError as error:
        raise ConfigError(str(error)) from error
    if result.study is not None:
        _report(result, trials, is_around)
    return result


def _package_named_by(model: Mapping[str, Any]) -> str:
    """No model is built before the first trial, which also reports a bad `_target_`."""
    try:
        target = pydoc.locate(str(model.get("_target_")))
    except pydoc.ErrorDuringImport:
        return NATIVE
    return package_of(target)


def _refuse_unknown(options: Mapping[str, Any]) -> None:
    known = [field.name for field in fields(Options)]
    for name in options:
        if name in _SET_ELSEWHERE:
            raise ConfigError(f"search.{name} has no effect. Set {_SET_ELSEWHERE[name]} instead.")
        if name not in known:
            close = guess(f"search.{name}", (f"search.{each}" for each in known))
            raise ConfigError(f"There is no option search.{name}.{close} `--cfg job` lists the options.")


def _context(settings: dict[str, Any], ignored: list[str]) -> dict[str, Any]:
    return {
        key: split_password(value)[0] if isinstance(value, str) else value
        for key, value in flattened(loggable(settings)).items()
        if not any(fnmatchcase(key, str(pattern)) for pattern in (*_INCIDENTAL, *ignored))
    }


class _Trials:
    """Makes the configuration of each trial."""

    def __init__(self, config: DictConfig, folder: Path) -> None:
        self._job, self._folder = HydraConfig.get(), folder
        self._composed: dict[tuple[str, ...], DictConfig] = {(): config}
        self.given = {key_of(override): override for override in self._job.overrides.task}

    def _is_group(self, key: str) -> bool:
        return key in self._job.runtime.choices

    def _before_values(self, params: Mapping[str, Any]) -> DictConfig:
        """With the trial's choices among Hydra's groups."""
        chosen = tuple(f"{key}={value}" for key, value in params.items() if self._is_group(key))
        if chosen not in self._composed:
            groups = {key for key in params if self._is_group(key)}
            kept = [override for override in self._job.overrides.task if key_of(override) not in groups]
            try:
                self._composed[chosen] = hydra.compose(self._job.job.config_name, [*kept, *chosen])
            except HydraException as error:
                raise ConfigError(f"The search cannot try {' '.join(chosen)}: {error}") from error
        return self._composed[chosen]

    def check(self, space: Mapping[str, Parameter]) -> None:
        """Refuse the keys that a trial cannot set, or would set to no effect."""
        variants = [self._before_values({})]
        for key, parameter in space.items():
            if any(key == fixed or key.startswith((f"{fixed}.", f"{fixed}/")) for fixed in _FIXED):
                raise ConfigError(f"{key} is the same for all trials. Take it out of search.space.")
            if self._is_group(key):
                if not isinstance(parameter, Choice):
                    raise ConfigError(
                        f"{key} is a group, so search.space.{key} must be a list of its choices."
                    )
                variants += [self._before_values({key: choice}) for choice in parameter.choices]
            if key in self.given and not self.given[key].startswith("+"):
                warnings.warn(f"{key} is searched, so the trials do not use {self.given[key]}.", stacklevel=1)
        for key in (key for key in space if not self._is_group(key)):
            reasons = [_reason_to_refuse(key, config, space) for config in variants]
            if all(reasons):
                raise ConfigError(f"search.space has {key}, but {reasons[0]}.")

    def overrides(self, params: Mapping[str, Any]) -> list[str]:
        """The arguments of a single run with this setting, but for --config-dir."""
        config = self._before_values(params)
        job = [
            _SPACING.sub(lambda found: found[1] or found[2], override)
            for override in self._job.overrides.task
            if key_of(override).partition(".")[0] != "search"
            if key_of(override) not in params or override.startswith("+")
        ]
        own = [
            f"{'' if self._is_group(key) or _has(config, key) else '++'}{key}={spell(value)}"
            for key, value in params.items()
        ]
        return [*job, "search=none", *own]  # A recipe may ask for a search.

    def build(self, params: Params) -> Fit:
        config = copy.deepcopy(self._before_values(params))
        with open_dict(config):
            for key, value in params.items():
                if not self._is_group(key):
                    OmegaConf.update(config, key, value, force_add=True)
        settings = resolve(config)
        self._aim_logger(settings["logger"], params)
        parts = assemble(settings)
        own = (*PLACEMENT, "callbacks", "enable_progress_bar")
        options = instantiate({k: v for k, v in settings["trainer"].items() if k not in own}, _convert_="all")
        options = {"logger": parts.logger, **options, "callbacks": parts.callbacks}
        return Fit(parts.model, parts.data, hyperparameters=loggable(settings), **options)

    def _aim_logger(self, logger: dict[str, Any], params: Params) -> None:
        if "save_dir" in logger:
            is_default = Path(logger["save_dir"]).absolute() == self._folder.absolute()
            logger["save_dir"] = str(
                params.folder if is_default else Path(logger["save_dir"], params.group, params.name)
            )
        if str(logger.get("_target_")).endswith(WandbLogger.__name__):
            logger["name"] = "-".join(filter(None, (logger.get("name"), params.name)))
            if logger.get("group") in (None, self._job.runtime.choices["recipe"]):
                logger["group"] = params.group


def _has(config: DictConfig, key: str) -> bool:
    return OmegaConf.select(config, key, default=_ABSENT) is not _ABSENT


def _reason_to_refuse(key: str, config: DictConfig, space: Mapping[str, Parameter]) -> str | None:
    section, name, *_ = *key.split("."), ""
    settings: Any = OmegaConf.to_container(config)
    if section in ("tuner", "lr_tuner", "optimizer") and not is_read(section, name, settings[section]):
        return f"the chosen {section} does not use it; choose another {section}, or leave the key out"
    if (
        section == "pretraining"
        and settings[section]["method"] == "none"
        and "pretraining.method" not in space
    ):
        return "nothing is pretrained; set pretraining.method"
    if is_replaced(section, name, settings) or (
        key == "model.weight_decay" and "lr" in settings["optimizer"]
    ):
        instead = "optimizer.weight_decay" if name == "weight_decay" else "optimizer.lr"
        return f"the chosen optimizer takes the place of the model's; search {instead}, or use optimizer=own"
    # Any other argument of a class is checked when that is built.
    if not _has(config, key) and section not in (
        "model",
        "data",
        "tuner",
        "lr_tuner",
        "optimizer",
        "trainer",
    ):
        return f"the configuration has no such key; correct it, or add it with +{key}=VALUE"
    return None


def _report(result: SearchResult, trials: _Trials, is_around: bool) -> None:
    assert result.study is not None
    overrides = trials.overrides(result.printable)
    (result.folder / "overrides.txt").write_text(" ".join(overrides) + "\n", encoding="utf-8")
    print(f"\n{result}")
    if wider := {edge.name: edge.spec for edge in result.edges if edge.spec and "low" in edge.spec}:
        more = [
            f"hydra.run.dir={spell(str(result.folder))}",
            f"search.trials={2 * sum(result.counts.values())}",
        ]
        more += ["search.auto=true"] * is_around
        print("To go on with wider ranges, add", shlex.join([*more, f"++search.space={spell(wider)}"]))
