"""`lightning.pytorch` and `pytorch_lightning` do not mix, so what is built for a model comes from its own."""

import re
from collections.abc import Mapping
from typing import Any

NATIVE, OLDER = "lightning.pytorch", "pytorch_lightning"
# These print each Trainer's start-up lines and tips.
START_UP_LOGGERS = tuple(f"{package}.utilities.rank_zero" for package in (NATIVE, OLDER))


def package_of(built: object) -> str:
    """The name of the package that a class, or an object's class, derives from."""
    bases = (built if isinstance(built, type) else type(built)).__mro__
    return OLDER if any(base.__module__.startswith(f"{OLDER}.") for base in bases) else NATIVE


def retargeted(options: Any, package: str) -> Any:
    """The settings, with each `_target_` that names a class of either package taken from this one."""
    if isinstance(options, list):
        return [retargeted(item, package) for item in options]
    if not isinstance(options, Mapping):
        return options
    return {
        key: re.sub(r"^(lightning\.pytorch|pytorch_lightning)\b", package, value)
        if key == "_target_" and isinstance(value, str)
        else retargeted(value, package)
        for key, value in options.items()
    }
