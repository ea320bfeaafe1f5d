"""Reading a table of numbers as people and spreadsheets save it."""

import csv
import io
import math
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from .files import DataError, reading

DELIMITERS = ("\t", ";", "|", ",", " ")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
Row = tuple[int, list[str]]  # A line's number, and its cells.


@dataclass(frozen=True)
class Table:
    values: Tensor
    names: list[str]  # Empty when the file has no header.


def read_table(path: Path, *, decimal: str = ".") -> Table:
    """Read cells separated by tabs, semicolons, bars, commas or spaces.

    Titles and a header above the numbers, `#` comments, and empty rows and columns are passed over.
    Anything else that is not a number raises a `DataError` with its line: no data row is ever dropped.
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
    body = rows[start:]
    columns = sorted({column for _, cells in body for column, cell in enumerate(cells) if cell})
    _check_widths(path, body)
    values = [[_parse(path, row, column, decimal) for column in columns] for row in body]
    return Table(torch.tensor(values, dtype=torch.float64), _header(rows[:start], columns))


def _split(text: str, delimiter: str) -> list[Row]:
    lines = ["\n" if line.lstrip().startswith("#") else line for line in io.StringIO(text)]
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


def _check_widths(path: Path, body: list[Row]) -> None:
    widths = [max(column for column, cell in enumerate(cells, start=1) if cell) for _, cells in body]
    usual = max(dict.fromkeys(widths), key=widths.count)
    for (line, cells), width in zip(body, widths, strict=True):
        if width != usual:
            raise DataError(
                f"{path}, line {line}: {width} cells where other rows have {usual} "
                f"({' '.join(cells)[:60]!r}). Complete or remove that line."
            )


def _parse(path: Path, row: Row, column: int, decimal: str) -> float:
    line, cells = row
    cell = cells[column]
    other_mark = "," if decimal == "." else "."
    if (
        other_mark not in cell
        and _looks_numeric(cell)
        and math.isfinite(value := float(cell.replace(",", ".")))
    ):
        return value
    if not cell:
        cause = "the cell is empty. Fill it in, or remove the line"
    elif other_mark in cell and _looks_numeric(cell):
        cause = (
            f"{cell!r} holds a '{other_mark}'. If that is the decimal mark, set "
            f"\"data.decimal='{other_mark}'\"; if it separates thousands, remove it"
        )
    else:
        cause = f"{cell[:40]!r} is not a finite number. Correct it, or remove its line or column"
    raise DataError(f"{path}, line {line}, column {column + 1}: {cause}.")


def _header(above: list[Row], columns: list[int]) -> list[str]:
    for _, cells in above:
        if len(cells) > columns[-1] and all(cells[column] for column in columns):
            return [cells[column] for column in columns]
    return []
