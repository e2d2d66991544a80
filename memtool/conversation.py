"""A chat with a memory: the history, what falls out of it, and the file that is kept up to date."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from memtool.data.episodes import Message, Messages, MessagesLike, exchange
from memtool.data.text import POINTS_BACK
from memtool.errors import MemtoolError
from memtool.memory import Memory, locked
from memtool.model import MemoryModel, OnText

_MAX_HISTORY_TOKENS = 16384  # bounds the cache where the backbone's window does not


class Conversation:
    """`memory` is a Memory, or a file that is created if need be and saved after each turn.

    A turn happens whole or not at all: after an error or Ctrl-C, history, memory and file are as they were.
    """

    def __init__(
        self,
        model: MemoryModel,
        memory: Memory | str | os.PathLike[str] | None = None,
        *,
        read_only: bool = False,
        **decoding: Any,
    ) -> None:
        self.model, self.read_only, self.decoding = model, read_only, decoding
        self._longest_reply = model.config.decoding.of(decoding).max_new_tokens
        self._turns: list[tuple[Messages, int]] = []  # each with its length in tokens
        self._aside: list[tuple[Messages, int]] = []  # the last turn, if the memory answered it
        self._carry: Any = None
        self._file_version: tuple[int, ...] | None = None
        self.path = None if memory is None or isinstance(memory, Memory) else Path(memory).expanduser()
        self.memory = model.checked(memory) if isinstance(memory, Memory) else model.empty_memory()
        if self.path and (read_only or self.path.exists()):
            self._load(self.path)

    def create_file(self) -> bool:
        """Create the memory's file now, not at the first write. Returns whether it was missing."""
        with self._updating():
            if missing := self.path is not None and not self.path.exists():
                self._keep(self.memory)
        return missing

    @property
    def history(self) -> Messages:
        return tuple(message for messages, _ in self._turns + self._aside for message in messages)

    def say(self, text: str, on_text: OnText | None = None) -> str:
        """Reply to `text`, and remember it unless read-only."""
        if not text.strip():
            raise MemtoolError("There is nothing to say: the text is empty.")
        chat, carry = self.model.backbone.chat, self._carry
        self._carry = None  # it advances in place, so it is of no use after an interrupted turn
        # A small backbone that sees a bare answer in its history gives that answer to whatever comes next.
        aside = self._aside if POINTS_BACK.search(text) else []
        turns = self._turns_that_fit([*self._turns, *aside], len(chat.prompt([Message("user", text)])))
        history = [*(message for messages, _ in turns for message in messages), Message("user", text)]
        with self._updating():
            turn = self.model.converse(
                history,
                self.memory,
                carry=carry if turns == self._turns else None,
                remember=not self.read_only,
                on_text=on_text,
                **self.decoding,
            )
            if turn.memory is not self.memory:
                self._keep(turn.memory)
        length = len(chat.follow_up(text)) + len(chat.plain(turn.reply)) + len(chat.reply_footer)
        new = [(exchange(text, turn.reply), length)]
        self._turns, self._aside = (turns, new) if turn.is_aside else (turns + new, [])
        self._carry = turn.carry
        return turn.reply

    def write(self, content: MessagesLike, **options: Any) -> Memory:
        """Add to the memory without a turn. `options` are those of the model's `write`."""
        if self.read_only:
            raise MemtoolError("This chat is read-only, so it writes nothing.")
        with self._updating():
            self._keep(self.model.write(content, self.memory, **options))
        return self.memory

    def clear(self) -> None:
        """Forget the history and keep the memory."""
        self._turns, self._aside, self._carry = [], [], None

    def _turns_that_fit(self, turns: list[tuple[Messages, int]], new_tokens: int) -> list[tuple[Messages, int]]:
        """When the window is full, the older half goes at once, so that the rest is not read anew at every turn."""
        window = min(self.model.backbone.context_window, _MAX_HISTORY_TOKENS)
        room = window - new_tokens - min(self._longest_reply, window // 2)
        if sum(length for _, length in turns) > room:
            while turns and sum(length for _, length in turns) > room // 2:
                del turns[0]
        return turns

    @contextmanager
    def _updating(self) -> Iterator[None]:
        """Holds the file's lock, having taken up whatever another process wrote meanwhile."""
        if self.path is None or self.read_only:
            yield
            return
        with locked(self.path):
            if self.path.exists() and _version(self.path) != self._file_version:
                self._load(self.path)
            yield

    def _load(self, path: Path) -> None:
        version = _version(path) if path.exists() else None  # first, so that a save meanwhile is not missed
        self.memory, self._file_version = self.model.load_memory(path), version

    def _keep(self, memory: Memory) -> None:
        if self.path:
            memory.save(self.path)
            self._file_version = _version(self.path)
        self.memory = memory


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size
