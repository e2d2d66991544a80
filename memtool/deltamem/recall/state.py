"""What a write associates. Each sentence gets a tag, which binds its associations and keeps them apart from others'.

links      which cues and tokens go with a tag, and which token followed which
nearness   how close a cue stood to a word, and on which side
profiles   a learned summary of the part that a word played

The tables are split into shelves. When all are full the oldest is emptied, so recall does not blur as text is added.
"""

from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from memtool.deltamem.recall import tables
from memtool.deltamem.recall.tables import key
from memtool.deltamem.recall.text import Parsed, joined, neighbours
from memtool.tensors import Layout, Tensors

SHELVES = 8
PROFILE_WIDTH = 64
REACH = 16  # words
AGAIN = 1 << 32
LINKS, NEARNESS, PROFILES, SEEN, FILL = (f"recall.{name}" for name in ("links", "nearness", "profiles", "seen", "fill"))
_LINK_BYTES, _NEARNESS_BYTES, _PROFILE_ROWS = 32, 96, 2.25  # for each token that a shelf has room for


class Kind(IntEnum):
    CUE, PAIR, LABEL, MARK, TOKEN, WORD, BEFORE, AFTER = range(1, 9)


def layout(capacity: int, vocab: int, shelves: int = SHELVES) -> Layout:
    room = capacity // shelves
    return {
        LINKS: ((shelves, _LINK_BYTES * room), torch.uint8),
        NEARNESS: ((shelves, _NEARNESS_BYTES * room), torch.uint8),
        PROFILES: ((shelves, int(_PROFILE_ROWS * room), PROFILE_WIDTH), torch.float16),
        SEEN: ((shelves, vocab), torch.bool),  # the tokens worth asking about
        FILL: ((shelves, 2), torch.int64),  # sentences and tokens; shelves fill in order
    }


def is_empty(tensors: Tensors) -> bool:
    return not tensors[FILL].any()


def symbols(tokens: np.ndarray, sentences: np.ndarray | int = 0) -> np.ndarray:
    """Each token, plus AGAIN for each time that its sentence had it before. So 4242 4242 cannot pass for 4242."""
    alike = sentences * AGAIN + tokens
    order = alike.argsort(kind="stable")
    repeats = np.empty_like(order)
    repeats[order] = np.arange(len(order)) - np.searchsorted(alike[order], alike[order])
    return tokens + AGAIN * repeats


def link(tensors: Tensors, shelf: int, text: Parsed) -> np.ndarray:
    """Write all but the profiles, in place. Returns the words' keys."""
    fill = tensors[FILL].numpy()[shelf]
    tags = fill[0] + np.arange(len(text.marks))
    owners = np.repeat(text.sentences, np.diff([*text.starts, len(text.tokens)]))
    own = symbols(text.tokens, owners)
    tokens = key(Kind.TOKEN, tags[owners], own)
    words = key(Kind.WORD, tags[text.sentences], own[text.starts])
    cues, cue_tags = text.cues[text.cues > 0], tags[text.sentences[text.cues > 0]]
    marked, marks = text.marks.nonzero()
    links = [
        key(Kind.CUE, cue_tags, cues),
        key(Kind.PAIR, cue_tags[1:], cues[:-1], cues[1:])[cue_tags[1:] == cue_tags[:-1]],
        key(Kind.LABEL, tags[text.labels[:, 0]], text.labels[:, 1]),
        key(Kind.MARK, tags[marked], marks),
        key(tokens[:-1], own[1:])[owners[1:] == owners[:-1]],
    ]
    tables.mark(tensors[LINKS].numpy()[shelf], np.concatenate([*links, tokens, words]))

    offsets = np.arange(-REACH, REACH + 1)
    near = neighbours(text.sentences, offsets)
    word, step = ((near >= 0) & (text.cues[near] > 0)).nonzero()
    sides = np.where(offsets[step] > 0, Kind.AFTER, Kind.BEFORE)
    keys = key(words[word], sides, text.cues[near[word, step]])
    tables.raise_to(tensors[NEARNESS].numpy()[shelf], keys, REACH + 1 - abs(offsets[step]))

    tensors[SEEN].numpy()[shelf, text.tokens] = True
    fill += len(tags), len(text.tokens)
    return words


class Writer:
    """Adds passages to a copy of a state, holding no more than one shelf's worth of them at a time."""

    def __init__(self, before: Tensors) -> None:
        self.tensors = {
            name: before[name].clone(memory_format=torch.contiguous_format)
            for name in (LINKS, NEARNESS, PROFILES, SEEN, FILL)
        }
        self.room = before[LINKS].shape[1] // _LINK_BYTES
        self.shelf = max(int(before[FILL][:, 1].count_nonzero()) - 1, 0)
        self.forgotten = 0  # tokens
        self._waiting: list[tuple[Parsed, Tensor]] = []
        self._used = int(before[FILL][self.shelf, 1])

    def add(self, text: Parsed, profiles: Tensor) -> None:
        """One passage, and its words' profiles."""
        if self._used and self._used + len(text.tokens) > self.room:
            self._flush()
            self._next_shelf()
        self._waiting.append((text, profiles))
        self._used += len(text.tokens)

    def finish(self) -> Tensors:
        self._flush()
        return self.tensors

    def _flush(self) -> None:
        if self._waiting:
            texts, profiles = zip(*self._waiting, strict=True)
            keys = link(self.tensors, self.shelf, joined(texts))
            tables.associate(self.tensors[PROFILES][self.shelf], keys, torch.cat(profiles))
        self._waiting = []

    def _next_shelf(self) -> None:
        self._used = 0
        if self.shelf + 1 < len(self.tensors[FILL]):
            self.shelf += 1
            return
        self.forgotten += int(self.tensors[FILL][0, 1])
        for tensor in self.tensors.values():
            for shelf in range(self.shelf):
                tensor[shelf] = tensor[shelf + 1]
            tensor[-1] = 0
