"""The schedule file: written one way, and read as spreadsheets and people leave it."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..atomic import replacing

FORMAT_VERSION = 1
STEP, VERSION = RESERVED = ("step", "format_version")

_FIXED_NAMES = (*RESERVED, "weight_decay", "label_smoothing")
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")

Row = tuple[int, list[str]]  # The line number in the file, and the cells.


class _RowError(ValueError):
    """A fault in one row; `read_csv` adds the file and the row number."""


def write_csv(path: Path, steps: Sequence[int], columns: Mapping[str, Sequence[float | None]]) -> None:
    with replacing(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([STEP, *columns, VERSION])
        writer.writerows([*row, FORMAT_VERSION] for row in zip(steps, *columns.values(), strict=True))


def read_csv(path: Path, *, gaps: bool = False) -> list[tuple[int, dict[str, float]]]:
    """Return the step and the knob values of each row, in order of step. `gaps` allows empty cells."""
    (line, header), *body = _find_table(path)
    rows: dict[int, dict[str, float]] = {}
    try:
        names = _column_names(header)
        # A newer format may break any other rule, so its version is the first thing to report.
        for line, cells in body:  # noqa: B007 (the handler reports `line`)
            _check_version(dict(zip(names, cells, strict=False)).get(VERSION, ""))
        if not body and set(names) - {"", *RESERVED}:
            raise _RowError("there are no rows under the header. Add one with the values at step 0.")
        mark = _decimal_mark(body)
        for line, cells in body:  # noqa: B007
            step, values = _parse_row(names, cells, mark, gaps)
            if rows.setdefault(step, values) != values:
                raise _RowError(f"step {step} is given twice, with different values. Delete one of the rows.")
    except _RowError as error:
        raise ValueError(f"{path}, row {line}: {error}") from None
    return sorted(rows.items())


def _find_table(path: Path) -> list[Row]:
    """Return the non-empty rows from the header on, split at the delimiter that suits the header."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, row {line}: this is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    tables = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise ValueError(f"{path}, row {reader.line_num}: {error}. Look for an unclosed quote.") from None
        rows = [(line, cells) for line, cells in rows if any(cells)]
        for index, (_, cells) in enumerate(rows):
            if len(cells) > 1 and STEP in map(str.lower, cells):
                tables.append(rows[index:])
                break
    if not tables:
        raise ValueError(
            f"{path}: no row is a header with a column named {STEP!r} and a column for each knob. "
            "Start the table with a row such as: step,dropout/net.2,weight_decay"
        )
    return max(tables, key=lambda table: len(table[0][1]))


def _column_names(header: list[str]) -> list[str]:
    # Module paths are case-sensitive, so a name is lowered only when "step" shows the same change of case.
    step = next(cell for cell in header if cell.lower() == STEP)
    recasings = [recase for recase in (str.upper, str.title, str.capitalize) if recase(STEP) == step]
    names = []
    for name in header:
        plain = name.lower().replace(" ", "_")
        if plain in _FIXED_NAMES or any(recase(name) == name for recase in recasings):
            name = plain
        if name and name in names:
            raise _RowError(f"two columns are named {name!r}. Delete or rename one.")
        names.append(name)
    return names


def _check_version(cell: str) -> None:
    if not cell:  # Rows typed by hand leave it out.
        return
    version = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else None
    if version is not None and version > FORMAT_VERSION:
        raise _RowError(
            f"the format version is {cell}, and this release reads up to {FORMAT_VERSION}. Upgrade "
            f"lightning-hypertune, or, if you edited the file, check that {VERSION} holds {FORMAT_VERSION} "
            "and that no decimal comma has split a cell."
        )
    if version != FORMAT_VERSION:
        raise _RowError(f"{VERSION} is {cell!r}. Set it to {FORMAT_VERSION}, or delete that column.")


def _decimal_mark(body: list[Row]) -> str:
    """Return the mark that tells 1,250 from 1.250: a comma only if the numbers show it and no point."""
    cells = (cell.removesuffix("%").rstrip() for _, row in body for cell in row)
    clear = "".join(
        cell for cell in cells if _NUMBER.fullmatch(cell) and not _MAYBE_THOUSANDS.fullmatch(cell)
    )
    return "," if "," in clear and "." not in clear else "."


def _parse_row(names: list[str], cells: list[str], mark: str, gaps: bool) -> tuple[int, dict[str, float]]:
    for index, cell in enumerate(cells):
        if cell and (index >= len(names) or not names[index]):
            raise _RowError(
                f"{cell!r} is in column {index + 1}, which has no name. Name the column or delete it; "
                "if commas separate the cells, write decimals with a point."
            )
    row = dict.fromkeys(names, "") | dict(zip(names, cells, strict=False))
    # Either mark could group thousands in a step, which is a whole number.
    step = _parse_number(STEP, row[STEP], mark="")
    if step < 0 or not step.is_integer():
        raise _RowError(f"the step is {row[STEP]!r}. Write a whole number of optimizer steps, 0 or more.")
    knobs = [name for name in names if name and name not in RESERVED and (row[name] or not gaps)]
    return int(step), {name: _parse_number(name, row[name], mark) for name in knobs}


def _parse_number(name: str, cell: str, mark: str) -> float:
    if not cell:
        raise _RowError(f"{name!r} is empty. Fill it in; repeat the value above to leave a knob unchanged.")
    text = cell.replace("\N{MINUS SIGN}", "-")
    if _MAYBE_THOUSANDS.fullmatch(text) and text[-4] != mark:
        raise _RowError(
            f"{name!r} is {cell!r}, where {text[-4]!r} may mark decimals or thousands. Write "
            f"{text.replace(text[-4], '')} or {float(text.replace(',', '.')):.4f}, whichever you mean."
        )
    if text.endswith("%"):
        text = text[:-1].rstrip() + "e-2"  # Dividing by 100 would round a second time.
    if not _NUMBER.fullmatch(text) or not math.isfinite(value := float(text.replace(",", "."))):
        raise _RowError(
            f"{name!r} is {cell!r}, which is not a finite number. Write one such as 0.25 or 1e-4, with "
            "no thousands separator, or delete the row or column if it is a note."
        )
    return value
