"""JSON and JSON Lines as rows with their line numbers. One parser reads both, since files are often misnamed."""

import json
import re
from collections.abc import Iterator
from typing import Any

from memtool.data.fields import KNOWN, Row, key_name
from memtool.data.raw import TOO_DEEP, Unreadable, check_size
from memtool.data.turns import is_turn

_GAP = re.compile(r"[\s\ufeff]*")  # files that were joined keep their byte-order marks
_DECODER = json.JSONDecoder(strict=False)  # people type tabs and line breaks inside strings


class _Cursor:
    def __init__(self, text: str, name: str) -> None:
        self.text, self.name = text, name
        self.position, self.line = 0, 1
        self._advance(0)

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    @property
    def done(self) -> bool:
        return self.position == len(self.text)

    def take(self, mark: str) -> bool:
        found = self.text.startswith(mark, self.position)
        if found:
            self._advance(self.position + 1)
        return found

    def value(self) -> tuple[Any, str]:
        where = self.where
        try:
            value, end = _DECODER.raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            problem = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            found = self.text[error.pos : error.pos + 20].partition("\n")[0]
            raise Unreadable(where, f"not valid JSON ({problem}, before {found or 'the end'!r})") from None
        except ValueError:
            raise Unreadable(where, "a number has thousands of digits. Put it in quotes") from None
        except RecursionError:
            raise Unreadable(where, TOO_DEEP) from None
        self._advance(end)
        return value, where

    def list_items(self) -> Iterator[tuple[Any, str]]:
        while not self.take("]"):
            yield self.value()
            if not self.take(",") and not self.text.startswith("]", self.position):
                raise Unreadable(self.where, "not valid JSON (the list lacks a ',' or its closing ']' here)")

    def _advance(self, position: int) -> None:
        position = _GAP.match(self.text, position).end()  # type: ignore[union-attr]
        self.line += self.text.count("\n", self.position, position)
        self.position = position


def json_text(text: str, name: str) -> str:
    """The same values with no indentation and no \\u escapes, which a memory would hold as they are spelt."""
    cursor, lines = _Cursor(text, name), []
    while not cursor.done:
        for value, where in cursor.list_items() if cursor.take("[") else [cursor.value()]:
            check_size(value, where)
            lines.append(json.dumps(value, ensure_ascii=False))
    return "\n".join(lines)


def json_rows(text: str, name: str) -> Iterator[Row]:
    cursor = _Cursor(text, name)
    while not cursor.done:
        where = cursor.where
        if cursor.take("["):
            items = list(cursor.list_items())
            if items and is_turn(items[0][0]):
                items = [([item for item, _ in items], where)]
        else:
            items = _unwrap(*cursor.value())
        yield from (_row(*item) for item in items)
        cursor.take(",")


def _row(value: Any, where: str) -> Row:
    if isinstance(value, str):
        return Row({"text": value}, where)
    if isinstance(value, list) and value and is_turn(value[0]):
        return Row({"messages": value}, where)
    return Row.of(value, where)


def _unwrap(value: Any, where: str) -> list[tuple[Any, str]]:
    """The rows of a file that is one object: `{"data": [...]}` as in SQuAD, or rows by their ids as in QASPER."""
    if isinstance(value, dict) and value and KNOWN.isdisjoint(map(key_name, value)):
        lists = [key for key, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)]
        if len(lists) == 1 and key_name(lists[0]) in ("data", "rows", "records", "items", "examples"):
            return [(item, f"{where}, {lists[0]}[{index}]") for index, item in enumerate(value[lists[0]])]
        if all(isinstance(item, dict) and not KNOWN.isdisjoint(map(key_name, item)) for item in value.values()):
            return [(item, f"{where}, {key[:40]!r}") for key, item in value.items()]
    return [(value, where)]
