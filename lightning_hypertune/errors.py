"""The error that stops a run before its first step."""

from collections.abc import Iterable
from numbers import Real
from typing import Any


class SetupError(ValueError):
    """Tuning cannot start. The message lists every problem found, each with its remedy."""


def is_number(value: Any, kind: Any = Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def refuse(subject: str, problems: Iterable[str]) -> None:
    """Raise one `SetupError` that lists all `problems`, if there are any."""
    lines = [f"  - {problem}" for problem in problems]
    if lines:
        raise SetupError("\n".join([f"{subject}:", *lines]))
