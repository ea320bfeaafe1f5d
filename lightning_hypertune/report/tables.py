"""The tables printed when tuning starts and ends."""

from collections.abc import Collection, Mapping, Sequence

from ..knobs.knob import Knob

_MOST_NAMES = 3


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Nothing for a header alone, as when all knobs are tensors."""
    if len(rows) == 1:
        return []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


def some_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _range(knob: Knob) -> str:
    scale = knob.scale
    return f"{scale.low:g} to {scale.high:g}" + ", log" * scale.log + ", integer" * scale.integer


def opening(
    title: str, knobs: Collection[Knob], frozen: Collection[Knob], loss: str, skipped: Mapping[str, str]
) -> str:
    rows = [(k.name, f"{k.get():.3g}", "frozen" if k in frozen else _range(k)) for k in knobs]
    lines = [title, *_table([("knob", "start", "range"), *rows]), f"  Validation loss: {loss}"]
    by_reason: dict[str, list[str]] = {}
    for name, reason in skipped.items():
        by_reason.setdefault(reason, []).append(name)
    lines += [f"  Skipped {some_names(names)}: {reason}" for reason, names in by_reason.items()]
    return "\n".join(lines)


def closing(title: str, knobs: Collection[Knob], start: Mapping[str, float], advice: Sequence[str]) -> str:
    rows = [
        (k.name, f"{start[k.name]:.3g}", f"{k.get():.3g}", note)
        for k in knobs
        for note in ["at its upper bound" if k.get() >= k.scale.high else ""]
    ]
    table = _table([("knob", "start", "tuned", ""), *rows])
    return "\n".join([title, *table, *(f"  Warning: {text}" for text in advice)])
