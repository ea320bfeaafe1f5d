"""Turning the command line's configuration into objects, with a short message for each mistake in it."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, cast, get_args, get_origin

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from .signatures import signature

SECTIONS = ("model", "data", "tuner", "lr_tuner", "optimizer", "logger", "trainer", "pretraining", "search")
RATES = ("lr", "learning_rate")
KEYS = (*SECTIONS, "from_data", "seed", "monitor", "direction", "resume")
# The Trainer accepts any type for these, and fails later without naming them.
TRAINER_COUNTS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "log_every_n_steps",
    "accumulate_grad_batches",
    "num_sanity_val_steps",
)


class ConfigError(ValueError):
    """The configuration cannot be run as it stands."""


def flattened(
    tree: Mapping[Any, Any], is_leaf: Callable[[str, Any], bool] = lambda *_: False
) -> dict[str, Any]:
    """Nested settings by their dotted keys. `is_leaf(key, mapping)` keeps a mapping whole."""
    leaves: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping) and value and not is_leaf(str(name), value):
            leaves |= flattened({f"{name}.{key}": item for key, item in value.items()}, is_leaf)
        else:
            leaves[str(name)] = value
    return leaves


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def guess(key: str, known: Iterable[str]) -> str:
    """A question that offers the keys which `key` may be a slip for, or "" if there are none."""
    others = sorted(set(known) - {key})
    close = [other for other in others if other.endswith(f".{key}")] or get_close_matches(key, others, 1, 0.8)
    return f" Did you mean {' or '.join(close)}?" if close else ""


def place_of(trace: str) -> str:
    """The innermost line of the user's own code in the text of a traceback, in brackets, or else ""."""
    ours = (Path(__file__).parent, Path(inspect.__file__).parent)
    for name, line in reversed(re.findall(r'^  File "([^<].*)", line (\d+)', trace, re.MULTILINE)):
        if not re.search("(site|dist)-packages", name) and not any(map(Path(name).is_relative_to, ours)):
            return f" ({name}, line {line})"
    return ""


def repeat(value: Any, times: int) -> ListConfig:
    """`${repeat:${width},${depth}}` makes a list of widths from two numbers that a search can vary."""
    return ListConfig([value] * times)


def resolve(config: DictConfig) -> dict[str, Any]:
    """Return the configuration as plain lists and dicts, with every interpolation filled in."""
    try:
        missing = sorted(OmegaConf.missing_keys(config))
        settings = cast(dict[str, Any], OmegaConf.to_container(config, resolve=True))
    except OmegaConfBaseException as error:
        raise ConfigError(f"The configuration cannot be resolved: {error}") from error
    if missing:
        raise ConfigError(f"Add {' and '.join(f'{key}=...' for key in missing)} to the command.")
    _check_layout(settings)
    seed = settings["seed"]
    if seed is not None and (type(seed) is not int or not 0 <= seed < 2**32):
        raise ConfigError(f"seed must be an integer from 0 to {2**32 - 1}, or null, not {seed!r}.")
    if settings["direction"] not in (None, "minimize", "maximize"):
        raise ConfigError(f"direction must be minimize or maximize, not {settings['direction']!r}.")
    for name in TRAINER_COUNTS:
        if not isinstance(count := settings["trainer"].get(name), int | None):
            raise ConfigError(f"trainer.{name} must be an integer, not {count!r}.")
    if not isinstance(limit := settings["trainer"].get("max_time"), str | dict | None):
        raise ConfigError(f"trainer.max_time must be DD:HH:MM:SS or like {{minutes:30}}, not {limit!r}.")
    callbacks = settings["trainer"]["callbacks"] = settings["trainer"].get("callbacks") or []
    if not isinstance(callbacks, list) or not all(isinstance(each, dict) for each in callbacks):
        raise ConfigError(
            f"trainer.callbacks must be a list like [{{_target_:module.Class,NAME:VALUE}}], not {callbacks}."
        )
    return settings


def _check_layout(settings: Mapping[str, Any]) -> None:
    if absent := [key for key in KEYS if key not in settings]:
        if "recipe" in settings:
            raise ConfigError("The recipe's file must begin with this line:  # @package _global_")
        raise ConfigError(
            f"The configuration lacks {', '.join(absent)}. Do not delete these with ~. Give settings of your "
            "own as a recipe: --config-dir FOLDER recipe=NAME reads FOLDER/recipe/NAME.yaml."
        )
    for group in (*SECTIONS, "from_data"):
        if not isinstance(value := settings[group], dict):
            in_file = f" A recipe's file chooses a group with  defaults: [override /{group}: {value}]"
            raise ConfigError(
                f"{group}={value} is not a choice here. Set options, as in  {group}.NAME=VALUE."
                + in_file * (group in ("tuner", "lr_tuner", "optimizer", "logger", "search"))
            )
    for group, off in {"tuner": "none", "lr_tuner": "none", "optimizer": "own", "search": "none"}.items():
        if (key := "method" if group == "search" else "_target_") not in settings[group]:
            raise ConfigError(f"The configuration lacks {group}.{key}. To do without, write {group}={off}.")


def build(group: str, options: Mapping[str, Any], **arguments: Any) -> Any:
    """Call `options["_target_"]` with the other options and `arguments`."""
    target = options.get("_target_")
    try:
        factory = instantiate(dict(options), _partial_=True, _convert_="all")
    except InstantiationException as error:
        cause = str(error.__cause__ or error).partition("\nAre you sure")[0].replace(":\n", ": ")
        raise ConfigError(
            f"Cannot build the {group}: {cause}\nA _target_ is module.Class, where the module is installed "
            "or in the working directory, and can be imported."
        ) from error
    if not callable(factory):
        raise ConfigError(f"Add {group}._target_=package.module.Class to the command.")
    try:
        signature(factory.func).bind(**factory.keywords | arguments)
    except TypeError as error:
        accepted = ", ".join(signature(factory.func).parameters) or "no arguments"
        own = " For your own classes, recipe=custom passes no arguments but yours." * (
            group in ("model", "data")
        )
        raise ConfigError(
            f"Cannot build the {group}, {target}: {error}. It takes: {accepted}.{own}"
        ) from error
    for name, parameter in signature(factory.func).parameters.items():
        # Otherwise "no" counts as true, and a mistyped number fails deep inside the fit.
        if isinstance(value := factory.keywords.get(name), str) and (kind := _kind(parameter.annotation)):
            raise ConfigError(f"{group}.{name} must be {kind}, not {value!r}.")
    try:
        return factory(**arguments)
    except (TypeError, ValueError, RuntimeError, OSError, ImportError) as error:
        place = "" if isinstance(error, ValueError) else place_of("".join(traceback.format_exception(error)))
        raise ConfigError(f"Cannot build the {group}, {target}: {error}{place}") from error


def _kind(annotation: Any) -> str | None:
    """Words for an annotation that admits only switches or numbers."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    if not all(member in (bool, int, float, NoneType) for member in members):
        return None
    return "true or false" if bool in members else "a number"


def build_tuner(options: Mapping[str, Any]) -> Any:
    """Return the tuning callback, or None for a plain run. An option set to null keeps its default."""
    if options["_target_"] is None:
        return None
    names = ["_target_", *options["_only_"]] if "_only_" in options else options
    return build("tuner", {name: options[name] for name in names if options[name] is not None})
