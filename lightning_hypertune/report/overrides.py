"""Knob values as arguments of the `hypertune` command, and back."""

import math
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from .names import DISPLACEMENT_SCALE, LR_MULTIPLIER

# Hydra cannot quote a key, so what it or a shell would act on is percent-encoded. That includes the first
# character of a name that Hydra would take for a keyword, a number or a directive such as `_target_`.
_UNSAFE = re.compile(r"[^a-z0-9_./@-]|^[^a-z]|^(?=(null|true|false|inf|nan)$).", re.IGNORECASE | re.ASCII)


def to_overrides(values: Mapping[str, float]) -> list[str]:
    """One override for each knob, since a shell would split `{a,b}` at its comma."""
    return [
        "tuner=fixed",
        *["lr_tuner=none"] * (LR_MULTIPLIER in values or DISPLACEMENT_SCALE in values),
        *(f"+tuner.values={{{_encode(name)}:{value!r}}}" for name, value in values.items()),
    ]


def from_overrides(values: Any) -> dict[str, float]:
    """Read `tuner.values` as Hydra composed it."""
    if not (isinstance(values, Mapping) and values):
        raise ValueError(
            "tuner.values must give a number for each knob. Add '+tuner.values={weight_decay:0.001}', or "
            "what a tuned run wrote to its overrides.txt"
        )
    for name, value in values.items():
        if type(value) not in (int, float) or not math.isfinite(value):
            raise ValueError(f"tuner.values has {value!r} for {name}. Give a finite number, such as 0.1")
    return {unquote(str(name)): value for name, value in values.items()}


def _encode(name: str) -> str:
    return _UNSAFE.sub(lambda found: "".join(f"%{byte:02X}" for byte in found[0].encode()), name)
