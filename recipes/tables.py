"""Reading a table of numbers as people and spreadsheets save it."""

import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .files import DataError, reading

DELIMITERS = ("\t", ";", "|", ",", " ")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# A line that begins with a spreadsheet's #N/A, #DIV/0! or #### is a damaged row, not a comment.
COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?]|#+[,;|\t])")
Row = tuple[int, list[str]]  # A line's number, and its cells.


@dataclass(frozen=True)
class Table:
    values: Tensor
    names: list[str]  # Empty when the file has no header.


def read_table(path: Path, *, decimal: str = ".", drop: Sequence[int | str] = ()) -> Table:
    """Read cells separated by tabs, semicolons, bars, commas or spaces.

    Titles and a header above the numbers, `#` comments, and empty rows and columns are passed over.
    Anything else that is not a number raises a `DataError` with its line: no data row is ever dropped.
    The columns in `drop`, given by name or index, are not read.
    """
    if decimal not in (".", ","):
        raise DataError(f"decimal must be '.' or ',', not {decimal!r}.")
    with reading(path, "a table in UTF-8 text (in a spreadsheet, save as CSV UTF-8)", csv.Error):
        text = path.read_text(encoding="utf-8-sig")
        splits = [_split(text, delimiter) for delimiter in DELIMITERS if delimiter != decimal]
    rows = max(splits, key=_numeric_cells)
    start = next((index for index, (_, cells) in enumerate(rows) if _is_data(cells)), None)
    if start is None:
        raise DataError(
            f"{path} has no rows of numbers. It needs two or more numeric columns, separated by "
            "commas, semicolons, tabs or spaces."
        )
    # A damaged row at the top must be reported, not taken for a title.
    while start and _is_damaged_data(rows[start - 1][1], rows[start][1]):
        start -= 1
    body = rows[start:]
    filled = sorted({column for _, cells in body for column, cell in enumerate(cells) if cell})
    header = _header(rows[:start], filled)
    # A column with a name and no values stays, and is reported: it may be the target.
    columns = sorted({*filled, *(column for column, name in enumerate(header) if name)})
    names = [header[column] for column in columns if header]
    dropped = {columns[column_index(column, names, len(columns), "drop")] for column in drop}
    kept = [column for column in columns if column not in dropped]
    if len(kept) < 2:
        raise DataError(f"data.drop leaves {len(kept)} of the columns of {path}. Keep an input and a target.")
    _check_widths(path, body, dropped)
    values = [[_parse(path, row, column, decimal) for column in kept] for row in body]
    return Table(torch.tensor(values, dtype=torch.float64), [header[column] for column in kept if header])


def column_index(column: int | str, names: list[str], width: int, option: str) -> int:
    """Return the position of a column given by name or by index, negative ones counting from the end."""
    if isinstance(column, int) and -width <= column < width:
        return column % width
    if isinstance(column, str) and column in names:
        return names.index(column)
    named = f", or one of: {', '.join(names)}" if names else " (the table has no header)"
    raise DataError(f"There is no column {column!r}. data.{option} takes 0 to {width - 1}{named}.")


def _split(text: str, delimiter: str) -> list[Row]:
    lines = ["\n" if COMMENT.match(line) else line for line in io.StringIO(text)]
    if delimiter == " ":
        lines = [" ".join(line.split()) for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [
        (reader.line_num, [cell.strip().replace("\N{MINUS SIGN}", "-") for cell in row]) for row in reader
    ]
    return [(line, cells) for line, cells in rows if any(cells)]


def _looks_numeric(cell: str) -> bool:
    return NUMBER.fullmatch(cell.replace(",", ".")) is not None


def _numeric_cells(rows: list[Row]) -> int:
    return sum(_looks_numeric(cell) for _, cells in rows for cell in cells)


def _is_data(cells: list[str]) -> bool:
    numbers = sum(map(_looks_numeric, cells))
    return numbers >= 2 and 2 * numbers >= sum(map(bool, cells))


def _is_damaged_data(cells: list[str], below: list[str]) -> bool:
    return len(cells) == len(below) and any(map(_looks_numeric, cells))


def _check_widths(path: Path, body: list[Row], dropped: set[int]) -> None:
    widths = [
        max((column + 1 for column, cell in enumerate(cells) if cell and column not in dropped), default=0)
        for _, cells in body
    ]
    usual = max(dict.fromkeys(widths), key=widths.count)
    for (line, cells), width in zip(body, widths, strict=True):
        if width != usual:
            raise DataError(
                f"{path}, line {line}: {width} cells where other rows have {usual} "
                f"({' '.join(cells)[:60]!r}). Complete or remove that line."
            )


def _parse(path: Path, row: Row, column: int, decimal: str) -> float:
    line, cells = row
    cell = cells[column] if column < len(cells) else ""
    other_mark = "," if decimal == "." else "."
    if (
        other_mark not in cell
        and _looks_numeric(cell)
        and math.isfinite(value := float(cell.replace(",", ".")))
    ):
        return value
    if not cell:
        cause = "the cell is empty. Fill it in, remove its line, or list its column in data.drop"
    elif other_mark in cell and _looks_numeric(cell):
        cause = (
            f"{cell!r} holds a '{other_mark}'. If that is the decimal mark, set "
            f"\"data.decimal='{other_mark}'\"; if it separates thousands, remove it"
        )
    else:
        cause = f"{cell[:40]!r} is not a finite number. Correct it, or list its column in data.drop"
    raise DataError(f"{path}, line {line}, column {column + 1}: {cause}.")


def _header(above: list[Row], columns: list[int]) -> list[str]:
    """The row that names every column, but perhaps the first: pandas leaves its index unnamed."""
    full = [cells for _, cells in above if len(cells) > columns[-1] and all(cells[c] for c in columns[1:])]
    # A title can have as many words as there are columns, or more; the header is the closest fit below it.
    return min(reversed(full), key=lambda cells: sum(map(bool, cells)), default=[])
