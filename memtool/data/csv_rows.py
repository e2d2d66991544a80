"""Spreadsheets as rows. The header is the first line that names our columns, and it shows the separator too."""

import ast
import csv
import io
import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

from memtool.data.fields import CHAT, KNOWN, Row, key_name
from memtool.data.raw import MAX_CHARS, Unreadable

_HEADER_LINES = 50
_SEPARATORS = ",;\t|"
_LIST_COLUMNS = (*CHAT, "questions", "qas", "answers")


def csv_rows(text: str, name: str) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARS))
    above, separator, header = _find_header(text, name)
    if twice := [key for key in KNOWN.intersection(header) if header.count(key) > 1]:
        raise Unreadable(f"{name}, line {above}", f"two columns are named '{twice[0]}'. Rename one")
    lines = islice(io.StringIO(text), above, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    width = max(index for index, key in enumerate(header) if key) + 1
    while True:
        where = f"{name}, line {above + reader.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            advice = 'Close each quoted cell, and write a quote inside one as ""'
            raise Unreadable(where, f"not valid CSV ({error})" + f". {advice}" * ("limit" not in str(error))) from None
        if any(cells[width:]):
            raise Unreadable(
                where, f"more cells than the header has. Put quotes around a cell that holds {separator!r}"
            )
        if any(cells) and not all(
            len(cell) < 99 and key_name(cell) == key for key, cell in zip(header, cells, strict=False)
        ):
            cells += [""] * (width - len(cells))
            yield Row({key: _value(key, cell, where) for key, cell in zip(header, cells, strict=False) if key}, where)


def starts_as_table(text: str) -> bool:
    """Excel names its tab-separated files .txt. A Markdown table, which opens with a bar, is a document."""
    line = text[:1000].lstrip().partition("\n")[0]
    return any(len(KNOWN.intersection(_keys(line, separator))) > 1 for separator in _SEPARATORS.strip("|"))


def _keys(line: str, separator: str) -> list[str]:
    return [key_name(cell[:99]) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _find_header(text: str, name: str) -> tuple[int, str, list[str]]:
    """Its line number, the separator and the keys. A title such as "Questions" loses to a line with two keys."""
    best: tuple[int, str, list[str]] | None = None
    for number, line in enumerate(text[:1_000_000].split("\n")[:_HEADER_LINES], 1):
        for separator in _SEPARATORS:
            keys = _keys(line, separator)
            known = len(KNOWN.intersection(keys))
            if known > 1:
                return number, separator, keys
            if known and best is None:
                best = number, separator, keys
    if best is None:
        raise Unreadable(
            name, "no header found. Name the columns context, question and answer, or prompt and completion"
        )
    return best


def _value(key: str, cell: str, where: str) -> Any:
    """A list in a cell is JSON, or Python's notation if pandas wrote it."""
    if key not in _LIST_COLUMNS or not cell.startswith(("[", "{")):
        return cell
    try:
        return ast.literal_eval(cell) if cell.lstrip("[{ ").startswith("'") and "' '" not in cell else json.loads(cell)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise Unreadable(where, f"the cell under '{key}' starts like a list, but is not valid JSON") from None
