"""Options that Hydra accepts and that nothing would read."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from .configuration import KEYS, RATES, ConfigError, flattened, guess, key_of

# For each section: the key that turns it on, and a value that does.
_SWITCHES = {
    "tuner": ("tuner", "delta_stn"),
    "lr_tuner": ("lr_tuner", "hypergradient"),
    "optimizer": ("optimizer", "dog"),
    "search": ("search", "tpe_hyperband"),
    "pretraining": ("pretraining.method", "autoencoder"),
}


def refuse_stray_keys(settings: Mapping[str, Any], written: str) -> None:
    """A key of the user's own must be used in an interpolation, somewhere in the text `written`."""
    for key in map(str, settings):
        is_used = re.search(rf"\$\{{(\.*|[^}}]*[:,] *){re.escape(key)}\b", written)
        if not (key in KEYS or key.startswith("_") or is_used):
            raise ConfigError(
                f"Nothing reads {key}.{guess(key, [*KEYS, *flattened(settings)])} A key of your own must be "
                f"used as ${{{key}}}, or begin with _ if it is only a label."
            )


def check_sections(settings: Mapping[str, Any], overrides: Sequence[str], *, multirun: bool) -> None:
    """Refuse an override in a section that is off. If the user chose that, as in `search=none`, only warn."""
    keys = [key_of(override) for override in overrides if not override.startswith("~")]
    space = settings["search"].get("space") if settings["search"]["method"] else None
    searched = flattened(space) if isinstance(space, Mapping) else {}
    for key in keys:
        section, name, *_ = *key.split("."), ""
        if is_replaced(section, name, settings) and not multirun:
            warnings.warn(f"{key} has no effect with the chosen optimizer. Set optimizer.lr.", stacklevel=1)
        if section not in _SWITCHES or not name or is_read(section, name, settings[section]):
            continue
        switch, example = _SWITCHES[section]
        if key == switch or any(f"{each}.".startswith(f"{switch}.") for each in searched):
            continue
        # Every tuner takes STNCallback's options, so that any recipe runs with any tuner.
        if switch not in keys and section != "tuner":
            raise ConfigError(f"{key} has no effect by itself. Add {switch}={example}, or another choice.")
        if not multirun:  # There, another job may read it.
            warnings.warn(f"{key} has no effect with the chosen {switch}.", stacklevel=1)


def is_replaced(section: str, name: str, settings: Mapping[str, Any]) -> bool:
    """Whether this is an option of the model's own optimizer, whose place `optimizer=` has taken."""
    return section == "model" and name in (*RATES, "optimizer") and "lr" in settings["optimizer"]


def is_read(section: str, name: str, options: Mapping[str, Any]) -> bool:
    if section in ("search", "pretraining"):
        return options["method"] not in (None, "none")
    return name == "_target_" or (options["_target_"] is not None and name in options.get("_only_", [name]))
