"""Words as the frozen backbone sees them: its hidden states at a few depths, on their principal components."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memtool.backbones.decoders import Decoder
from memtool.data.chat_format import ChatFormat
from memtool.deltamem.recall.text import Words, cue
from memtool.tensors import check_finite, padded

_BATCH_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 16384}
_taps: ContextVar[list[Tensor] | None] = ContextVar("recall_taps", default=None)


def _components(samples: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, and the principal directions with their variances, the largest first."""
    mean = samples.float().mean(0)
    centred = (samples - mean).cpu()
    variances, directions = torch.linalg.eigh(centred.T @ centred / len(centred))
    return mean, directions.flip(1), variances.flip(0).clamp(min=1e-5 * variances[-1] + 1e-12)


class _DeepEnough(Exception):
    """Ends a forward pass at the last block that is needed."""


class _Piece(NamedTuple):
    """As much of a text as fits the window."""

    text: int
    start: int
    ids: list[int]
    lasts: list[int]


class Features(nn.Module):
    mean: Tensor
    projection: Tensor
    mean_embedding: Tensor
    whitening: Tensor

    def __init__(self, decoder: Decoder, chat: ChatFormat, tapped: Sequence[int], width: int, window: int) -> None:
        super().__init__()
        self.decoder, self.chat, self.tapped, self.vocab = decoder, chat, tapped, decoder.config.vocab_size
        self.width = min(width, len(tapped) * decoder.width)
        self.register_buffer("mean", torch.zeros(len(tapped) * decoder.width))
        self.register_buffer("projection", torch.eye(len(self.mean), self.width) * decoder.width**0.5)
        self.register_buffer("mean_embedding", torch.zeros(decoder.width))
        self.register_buffer("whitening", torch.eye(decoder.width))  # of the embeddings
        self._opening = chat.plain("\n") if chat.bos_id is None else [chat.bos_id]  # the first token is a sink
        self._room = max(window - len(self._opening), 1)
        for number in tapped:
            decoder.blocks[number].register_forward_hook(self._tap)

    @property
    def batch_tokens(self) -> int:
        return _BATCH_TOKENS.get(self.mean.device.type, 1024)

    def _tap(self, block: nn.Module, args: tuple, output: Any) -> None:
        if (taps := _taps.get()) is not None:
            taps.append(output[0] if isinstance(output, tuple) else output)
            if len(taps) == len(self.tapped):
                raise _DeepEnough

    def _tapped(self, rows: Sequence[list[int]]) -> list[Tensor]:
        taps: list[Tensor] = []
        token = _taps.set(taps)
        try:
            with suppress(_DeepEnough):  # under causal attention, padding on the right needs no mask
                self.decoder.hidden(padded([self._opening + row for row in rows], self.mean.device))
        finally:
            _taps.reset(token)
        return taps

    @torch.no_grad()
    def hidden(self, texts: Sequence[Words], then: Callable[[Tensor], Tensor] = torch.clone) -> list[Tensor]:
        """For each text, `then` of the joined unit hidden states at its words' last tokens, [words, taps·hidden]."""
        pieces = [
            _Piece(
                number,
                start,
                text.ids[start : start + self._room],
                [last - start for last in text.lasts if start <= last < start + self._room],
            )
            for number, text in enumerate(texts)
            for start in range(0, len(text.ids), self._room)
        ]
        waiting, found = sorted(pieces, key=lambda piece: len(piece.ids)), dict[tuple[int, int], Tensor]()
        while waiting:  # pieces of like length share a pass
            longest = len(waiting[-1].ids)
            batch = waiting[-max(self.batch_tokens // (longest + 1), 1) :]
            if self.mean.device.type == "cpu":  # where padding costs more than another pass
                batch = [piece for piece in batch if len(piece.ids) >= min(0.8 * longest, longest - 4)]
            del waiting[-len(batch) :]
            places = [(row, len(self._opening) + last) for row, piece in enumerate(batch) for last in piece.lasts]
            rows, columns = torch.tensor(places, dtype=torch.long, device=self.mean.device).view(-1, 2).T
            taps = self._tapped([piece.ids for piece in batch])
            states = then(torch.cat([F.normalize(tap[rows, columns].float(), dim=-1) for tap in taps], dim=-1))
            check_finite({"hidden states": states}, "The backbone overflowed, so try another --dtype. Its output")
            parts = states.split([len(piece.lasts) for piece in batch])
            found |= {(piece.text, piece.start): part for piece, part in zip(batch, parts, strict=True)}
        return [
            torch.cat([found[number, start] for start in range(0, len(text.ids), self._room)])
            for number, text in enumerate(texts)
        ]

    def project(self, hidden: Tensor) -> Tensor:
        return (hidden - self.mean) @ self.projection

    def forward(self, texts: Sequence[Words]) -> list[Tensor]:
        """For each text, [words, width]."""
        return self.hidden(texts, self.project)

    @torch.no_grad()
    def fit(self, hidden: Tensor) -> None:
        """To a sample [words, taps·hidden]. It is half whitened: in full, noise would weigh as much as meaning."""
        mean, directions, variances = _components(hidden)
        spread = variances[: self.width].sqrt()
        self.mean.copy_(mean)
        self.projection.copy_(directions[:, : self.width] / (spread * spread.mean()).sqrt())
        mean, directions, variances = _components(self.decoder.embeddings[:: self.vocab // 32768 + 1])
        self.mean_embedding.copy_(mean)
        self.whitening.copy_(directions / variances.sqrt())  # or any two common words would look alike

    @torch.no_grad()
    def likeness(self, question: Words, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cosine [words, tokens] of the backbone's input embeddings, and each token's cue.

        Only a word of one token has an embedding that means anything.
        """
        ids = torch.tensor([*(question.ids[start] for start in question.starts), *tokens.tolist()])
        vectors = F.normalize(
            (self.decoder.embeddings[ids.to(self.mean.device)] - self.mean_embedding) @ self.whitening, dim=-1
        )
        asked, known = vectors.split([len(question.starts), len(tokens)])
        spans = zip(question.starts, question.lasts, question.texts, strict=True)
        whole = np.array([start == last and cue(text) > 0 for start, last, text in spans])
        pieces = self.chat.tokenizer.convert_ids_to_tokens(tokens.tolist())
        cues = np.array([cue((piece or "").lstrip("Ġ▁")) for piece in pieces])  # as vocabularies spell a space
        return (asked @ known.T).cpu().numpy() * whole[:, None] * (cues > 0), cues
