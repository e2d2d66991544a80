"""The layers' loss. Pass 1 writes a context into an empty memory; pass 2 sees only a dialogue and reads that memory.

Dialogues about one context share a row, behind one copy of their common opening, with a mask that keeps them apart.
On a short question, the system turn would otherwise cost more than the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import torch
from torch import Tensor
from torch.nn import functional as F

from memtool.data.chat_format import IGNORE, common_start
from memtool.deltamem.network import Network, WriteResult
from memtool.deltamem.steering import Pass
from memtool.deltamem.windows import Window
from memtool.model import Loss
from memtool.tensors import Tensors, padded

_ROW_TOKENS = 768
TARGET_GATE = 0.05


@dataclass(frozen=True)
class Dialogue:
    ids: list[int]
    targets: list[int]  # the label that each position predicts


@dataclass(frozen=True)
class Passes:
    windows: list[Window]
    dialogues: list[Dialogue]

    @property
    def label_count(self) -> int:
        return sum(target != IGNORE for dialogue in self.dialogues for target in dialogue.targets)


@dataclass
class _Row:
    example: int
    ids: list[int]
    positions: list[int]
    owners: list[int]  # 0 for the common opening, else the dialogue's number
    paths: list[tuple[Dialogue, list[int]]] = field(default_factory=list)  # each dialogue and its columns


def _pack(number: int, dialogues: Sequence[Dialogue], row_tokens: int) -> list[_Row]:
    opening = common_start(*(dialogue.ids for dialogue in dialogues))
    shared, rows = len(opening), list[_Row]()
    for owner, dialogue in enumerate(dialogues, 1):
        rest = dialogue.ids[shared:]
        if not rows or len(rows[-1].ids) + len(rest) > row_tokens:
            rows.append(_Row(number, list(opening), list(range(shared)), [0] * shared))
        row = rows[-1]
        row.paths.append((dialogue, [*range(shared), *range(len(row.ids), len(row.ids) + len(rest))]))
        row.ids += rest
        row.positions += range(shared, len(dialogue.ids))
        row.owners += [owner] * len(rest)
    return rows


def write_contexts(network: Network, examples: Sequence[Passes], checkpointing: bool) -> WriteResult:
    empty = {name: torch.zeros(shape, device=network.device) for name, shape in network.memory_shapes().items()}
    return network.write(zip_longest(*(each.windows for each in examples)), [empty] * len(examples), checkpointing)


def answer_loss(
    network: Network, examples: Sequence[Passes], memories: Sequence[Tensors], checkpointing: bool
) -> Tensor:
    """Cross-entropy summed over the labels of all dialogues. Logits are taken at labels only."""
    device, sliding = network.device, network.decoder.sliding_window
    longest = max(len(dialogue.ids) for example in examples for dialogue in example.dialogues)
    row_tokens = 0 if sliding and longest > sliding else _ROW_TOKENS  # our mask would override a sliding window
    rows = [row for number, example in enumerate(examples) for row in _pack(number, example.dialogues, row_tokens)]
    ids, inputs = padded([row.ids for row in rows], device), {}
    if any(len(row.paths) > 1 for row in rows):
        owners = padded([row.owners for row in rows], device, value=-1)
        visible = ((owners[:, None] == owners[:, :, None]) | (owners[:, None] == 0)).tril()
        dtype = network.decoder.trunk.dtype
        inputs["mask"] = torch.where(visible[:, None], 0, torch.finfo(dtype).min).to(dtype)
        inputs["positions"] = padded([row.positions for row in rows], device)
    by_row = [memories[row.example] for row in rows]
    run = Pass(network.states(by_row), checkpointing=checkpointing)
    hidden = network.hidden(run, ids, **inputs).flatten(0, 1)

    paths = [
        (dialogue, [n * ids.shape[1] + c for c in path]) for n, row in enumerate(rows) for dialogue, path in row.paths
    ]
    columns = padded([path for _, path in paths], device)
    targets = padded([dialogue.targets for dialogue, _ in paths], device, value=IGNORE)
    labelled = targets != IGNORE
    return F.cross_entropy(network.decoder.logits(hidden[columns[labelled]]), targets[labelled], reduction="sum")


def loss(network: Network, examples: Sequence[Passes], checkpointing: bool) -> Loss:
    """The answers' cross-entropy, and for each label the paper's penalty on (mean β − TARGET_GATE)²."""
    memories, mean_gate = write_contexts(network, examples, checkpointing)
    weights = torch.tensor([example.label_count for example in examples], device=network.device)
    penalty = network.config.gate_penalty * (weights * (mean_gate - TARGET_GATE) ** 2).sum()
    answers = answer_loss(network, examples, memories, checkpointing)
    return Loss(answers + penalty, {"mean_gate": (weights * mean_gate).sum().detach()})
