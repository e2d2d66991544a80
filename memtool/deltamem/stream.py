"""A batch of sequences being read, piece by piece: the key-value cache, and everything else that goes with a row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from memtool.deltamem.layer import OpenMessage
from memtool.deltamem.network import Network
from memtool.deltamem.steering import Pass
from memtool.tensors import Tensors, padded


class Stream:
    """Streams share nothing, so one model serves any number of them. None can be rewound: a state is a recurrence."""

    def __init__(self, network: Network, memories: Sequence[Tensors], cached: bool = True) -> None:
        self.network = network
        self.cache: Any = network.decoder.new_cache() if cached else None
        self.mask = torch.zeros(len(memories), 0, dtype=torch.bool, device=network.device)
        self.has_padding = False
        self.offset = 0  # the length of a prefix that all rows share, and that is in neither cache nor mask
        self.open_messages: list[OpenMessage | None] | None = None
        self.states, self.is_silent = network.states(memories), network.is_silent()

    def __len__(self) -> int:
        """Columns so far, padding included."""
        return self.mask.shape[1]

    def feed_rows(self, rows: Sequence[Sequence[int]], write: bool = False) -> Tensor:
        """Go on with each row by a list of ids. Returns the next token's logits, [batch, vocab]."""
        device, uneven = self.network.device, len(set(map(len, rows))) > 1
        mask = padded([[True] * len(row) for row in rows], device, side="left") if uneven else None
        ends = None
        if write and self.network.config.writes == "ssw":
            ends = padded([self.network.chat.message_ends(row) for row in rows], device, side="left")
        return self.feed(padded(rows, device, side="left"), mask, write=write, ends=ends)[:, -1]

    def feed(
        self, ids: Tensor, mask: Tensor | None = None, *, write: bool = False, ends: Tensor | None = None, keep: int = 1
    ) -> Tensor:
        """Go on by `ids` [batch, length], real where `mask`. Returns logits for the last `keep` positions.

        With `write`, tokens write to the paper's states as they are read; `ends` marks where messages end.
        """
        network = self.network
        self.has_padding |= mask is not None
        mask = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask
        self.mask = torch.cat([self.mask, mask], dim=1)
        positions = (self.mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0) + self.offset
        if network.config.writes == "ssw" and ends is None:
            ends = torch.zeros_like(mask)
        run = None if self.is_silent else Pass(self.states, mask if write else None, ends, self.open_messages)
        hidden = network.hidden(
            run, ids, mask=self.mask if self.has_padding else None, positions=positions, cache=self.cache
        )
        if run and write:
            self.states, self.open_messages = run.final_states(), [step.open_message for step in run.steps.values()]
        return network.decoder.logits(hidden[:, -keep:])

    def select(self, rows: Sequence[int]) -> None:
        """Keep, reorder or repeat rows: for beams, finished rows, and many questions after one prefix."""
        index = torch.tensor(rows, device=self.network.device)
        if self.cache is not None:
            self.cache.reorder_cache(index)
        self.mask, self.states = self.mask[index], [state[index] for state in self.states]
        if self.open_messages:
            self.open_messages = [
                each and OpenMessage(each.total[index], each.tokens[index]) for each in self.open_messages
            ]
