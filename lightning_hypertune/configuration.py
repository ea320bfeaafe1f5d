"""Turning the command line's configuration into objects, with a short message for each mistake in it."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, cast

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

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
    seed = settings["seed"]
    if seed is not None and (type(seed) is not int or not 0 <= seed < 2**32):
        raise ConfigError(f"seed must be an integer from 0 to {2**32 - 1}, or null, not {seed!r}.")
    for group in ("model", "data", "tuner", "lr_tuner", "optimizer", "logger", "trainer", "pretraining"):
        if not isinstance(settings.get(group), dict):
            raise ConfigError(
                f"{group}={settings.get(group)} is not a choice here. Set options, as in  {group}.NAME=VALUE."
            )
    if settings["direction"] not in (None, "minimize", "maximize"):
        raise ConfigError(f"direction must be minimize or maximize, not {settings['direction']!r}.")
    for name in TRAINER_COUNTS:
        if not isinstance(count := settings["trainer"].get(name), int | None):
            raise ConfigError(f"trainer.{name} must be an integer, not {count!r}.")
    return settings


def build(group: str, options: Mapping[str, Any], **arguments: Any) -> Any:
    """Call `options["_target_"]` with the other options and `arguments`."""
    target = options.get("_target_")
    try:
        factory = instantiate(dict(options), _partial_=True, _convert_="all")
    except InstantiationException as error:
        raise ConfigError(f"Cannot build the {group}: {error.__cause__ or error}") from error
    if not callable(factory):
        raise ConfigError(f"Add {group}._target_=package.module.Class to the command.")
    try:
        inspect.signature(factory.func).bind(**factory.keywords | arguments)
    except TypeError as error:
        accepted = ", ".join(inspect.signature(factory.func).parameters) or "no arguments"
        own = " For your own classes, recipe=custom passes no arguments but yours." * (
            group in ("model", "data")
        )
        raise ConfigError(
            f"Cannot build the {group}, {target}: {error}. It takes: {accepted}.{own}"
        ) from error
    try:
        return factory(**arguments)
    except (TypeError, ValueError, RuntimeError, OSError, ImportError) as error:
        raise ConfigError(f"Cannot build the {group}, {target}: {error}") from error


def build_tuner(options: Mapping[str, Any]) -> Any:
    """Return the tuning callback, or None for a plain run. An option set to null keeps its default."""
    if options["_target_"] is None:
        return None
    names = ["_target_", *options["_only_"]] if "_only_" in options else options
    return build("tuner", {name: options[name] for name in names if options[name] is not None})
