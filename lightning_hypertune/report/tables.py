"""The tables printed when tuning starts and ends."""

from collections.abc import Collection, Mapping, Sequence

from ..knobs.knob import Knob

_MOST_NAMES = 3


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _range(knob: Knob) -> str:
    scale = knob.scale
    return f"{scale.low:g} to {scale.high:g}" + ", log" * scale.log + ", integer" * scale.integer


def opening(
    knobs: Collection[Knob], frozen: Collection[Knob], loss: str, skipped: Mapping[str, str], pace: str
) -> str:
    rows = [(k.name, f"{k.get():.3g}", "frozen" if k in frozen else _range(k)) for k in knobs]
    lines = [
        f"STNCallback: {pace}",
        *_table([("knob", "start", "range"), *rows]),
        f"  Validation loss: {loss}",
    ]
    by_reason: dict[str, list[str]] = {}
    for name, reason in skipped.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
        lines.append(f"  Skipped {', '.join(names[:_MOST_NAMES])}{more}: {reason}")
    return "\n".join(lines)


def closing(
    knobs: Collection[Knob], start: Mapping[str, float], rounds: int, skipped: int, share: float
) -> str:
    rows = [
        (k.name, f"{start[k.name]:.3g}", f"{k.get():.3g}", "at its upper bound" * (k.get() >= k.scale.high))
        for k in knobs
    ]
    lost = f" ({skipped} more skipped)" if skipped else ""
    title = f"STNCallback: {rounds} rounds{lost}; tuning took {share:.0%} of the training time"
    return "\n".join([title, *_table([("knob", "start", "tuned", ""), *rows])])
