"""A row, the names that its keys go by, and its values as text."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from memtool.data.raw import Unreadable, normalised

CHAT = ("messages", "conversations", "conversation", "chat_messages", "dialogue", "chat")
ROLE = ("role", "from", "sender", "speaker")
SAID = ("content", "value", "text", "parts", "message")
MATERIAL = ("context", "passage", "document", "story", "article")
TEXT = (*MATERIAL, "text", "content", "note", "notes")
QUESTION = ("questions", "qas", "question", "query")
ANSWER = ("answers", "answer", "response", "output")
PROMPT = ("instruction", "prompt")
REPLY = ("output", "completion", "response", "answer", "chosen", "target")
KNOWN = frozenset({*CHAT, *ROLE, *SAID, *TEXT, *QUESTION, *ANSWER, *PROMPT, *REPLY, "input", "system"})


@lru_cache(maxsize=1024)
def key_name(key: str) -> str:
    """`Answer(s):` and `answers` are one key."""
    return re.sub(r"[\s-]+", "_", key.strip(" \t\n\xa0\ufeff:*").casefold().replace("(s)", "s"))


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]  # keys in lower case
    where: str  # "file, line 3"

    @classmethod
    def of(cls, value: Any, where: str) -> "Row":
        if not isinstance(value, Mapping):
            raise Unreadable(where, f"expected an object with keys, not {_kind(value)}")
        fields = {key_name(str(key)): item for key, item in value.items()}
        if len(fields) < len(value):
            raise Unreadable(where, "two keys differ only in letter case or spacing. Remove one")
        return cls(fields, where)

    def error(self, problem: str) -> Unreadable:
        return Unreadable(self.where, problem)

    def key(self, names: Sequence[str]) -> str | None:
        """The first of `names` that holds something, else the first that is there. Tables give each row every key."""
        present = [name for name in names if name in self.fields]
        return next((name for name in present if self.fields[name] not in (None, "")), present[0] if present else None)

    def get(self, *names: str) -> Any:
        return self.fields.get(self.key(names) or "\0")

    def text(self, *names: str) -> str:
        return self.as_text(self.get(*names), self.key(names))

    def as_text(self, value: Any, key: str | None) -> str:
        if isinstance(value, str):
            return normalised(value).strip()
        if value is None or (isinstance(value, float) and not math.isfinite(value)):
            return ""
        if isinstance(value, bool):
            return "yes" if value else "no"
        if isinstance(value, list | dict | bytes):
            raise self.error(f"'{key}' should hold text, not {_kind(value)}")
        return str(value).removesuffix(".0")  # a table with a gap in a column turns its 2022 into 2022.0

    def items(self, *names: str) -> list[Any]:
        """A list, also where the Hub stores it as one list for each key."""
        value = self.get(*names)
        if isinstance(value, dict) and all(isinstance(column, list) for column in value.values()):
            if len({len(column) for column in value.values()}) > 1:
                raise self.error(f"the lists under '{self.key(names)}' differ in length")
            return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
        return value if isinstance(value, list) else [] if value in (None, "") else [value]

    def children(self, *names: str) -> list["Row"]:
        place = f"{self.where}, {self.key(names)}"
        return [Row.of(item, f"{place}[{index}]") for index, item in enumerate(self.items(*names))]


def _kind(value: Any) -> str:
    kinds = {list: "a list", dict: "an object", str: "text", bytes: "bytes", type(None): "null"}
    return kinds.get(type(value), "a number")
