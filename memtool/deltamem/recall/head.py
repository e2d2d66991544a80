"""The recall head's weights: profiles for the words of a text, and the judgement of what a question calls up.

The judge sees how a question's words lie around a candidate, far more than which words they are, so what it learns on
some texts carries over to others.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from memtool.deltamem.recall.lookup import MATCHES, STATISTICS, Evidence
from memtool.deltamem.recall.state import PROFILE_WIDTH, REACH
from memtool.deltamem.recall.text import neighbours

ANSWER_WORDS = 16
_WORD, _ROLE, _PAIR, _ASKED, _HIDDEN = 64, 8, 24, 64, 96
_NEIGHBOURS = (-1, 0, 1, 2)
_READINGS = REACH + 3  # of nearness: absent, far, each distance, and the word itself
_FADING = (0.01, 0.5, 0.75, 0.92)  # per word
_NEVER = -1e4


class Reply(IntEnum):
    QUOTE, UNKNOWN, OWN = range(3)  # OWN is the backbone's


class Judgement(NamedTuple):
    """Of Q questions, each with at most C candidates."""

    replies: Tensor  # [Q, 3], the log-probability of each Reply
    starts: Tensor  # [Q, C], the log-probability that the answer starts at a candidate
    candidates: Tensor  # [Q, C, _HIDDEN]


class _Asked(NamedTuple):
    words: Tensor  # [Q, J, 2·_PAIR]
    weights: Tensor  # [Q, 1, J, 1], how much each word matters
    wanted: Tensor  # [Q, 1, PROFILE_WIDTH + _HIDDEN], the kind of answer
    intent: Tensor  # [Q, 3], the kind of prompt

    def pooled(self, pairs: Tensor) -> Tensor:
        """[Q, n, J, _PAIR] -> [Q, n, 2·_PAIR]: the mean and the maximum over the question's words."""
        weighted = self.weights * pairs.relu()
        return torch.cat([weighted.sum(2) / (self.weights.sum(2) + 0.1) * 2, weighted.max(2).values], -1)


def _stacked(evidence: Sequence[Evidence], device: torch.device, field: str, padding: int) -> Tensor:
    arrays = [getattr(each, field) for each in evidence]
    whole = np.full((len(arrays), *np.max([array.shape for array in arrays], 0)), padding, arrays[0].dtype)
    for row, array in zip(whole, arrays, strict=True):
        row[tuple(map(slice, array.shape))] = array
    return torch.from_numpy(whole).to(device)


def _network(*widths: int) -> nn.Sequential:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.GELU())]
    return nn.Sequential(*layers[:-1])


class RecallHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.text_word = nn.Linear(width, _WORD)
        self.profile = _network(len(_NEIGHBOURS) * _WORD, 2 * PROFILE_WIDTH, PROFILE_WIDTH)
        self.question_word = nn.Linear(width, 2 * _ASKED)
        self.role = nn.Linear(2 * _ASKED, _ROLE + 3)
        self.word = _network(_ROLE + STATISTICS, 2 * _PAIR, 2 * _PAIR + 1)
        self.match = nn.Linear(MATCHES, 2 * _PAIR)
        self.nearness = nn.Parameter(torch.zeros(2 * _READINGS, _PAIR))
        self.nearness_trend = nn.Linear(2 * len(_FADING), _PAIR, bias=False)
        self.sentence = _network(6 * _PAIR + 1, _HIDDEN, _HIDDEN // 2)
        self.candidate = nn.Linear(2 * _PAIR + _HIDDEN // 2 + 2 * PROFILE_WIDTH, _HIDDEN)
        self.wanted = nn.Linear(_ASKED, PROFILE_WIDTH + _HIDDEN)
        self.refine = _network(_HIDDEN, _HIDDEN, _HIDDEN)
        self.start = nn.Linear(_HIDDEN, 1)
        self.superseded = _network(_HIDDEN + 4, 32, 1)
        self.end = _network(3 * _HIDDEN + ANSWER_WORDS, _HIDDEN, 1)
        self.sentence_end = nn.Parameter(torch.zeros(_HIDDEN))
        self.intent = _network(_ASKED, 32, 3)
        self.found = _network(_HIDDEN + _HIDDEN // 2 + 4, 64, 2)

    def profiles(self, features: Tensor, neighbours: Tensor) -> Tensor:
        """[words, width] -> [n, PROFILE_WIDTH] of unit mean square, for n rows of `self.neighbours`."""
        words = F.pad(F.gelu(self.text_word(features)), (0, 0, 0, 1))
        return F.rms_norm(self.profile(words[neighbours].flatten(1)), (PROFILE_WIDTH,))

    @staticmethod
    def neighbours(sentences: np.ndarray) -> np.ndarray:
        """For the words of these sentences, which words make each one's profile; -1 beyond its sentence."""
        return neighbours(sentences, np.array(_NEIGHBOURS))

    def forward(
        self, questions: Sequence[Tensor], evidence: Sequence[Evidence], profiles: Sequence[Tensor]
    ) -> Judgement:
        """For each of Q questions: its words' features [J, width], its evidence, and its candidates' profiles."""
        stacked = partial(_stacked, evidence, self.start.weight.device)
        owners, messages = stacked("owners", -1), stacked("messages", -1)
        members = owners[:, None] == torch.arange(messages.shape[1], device=owners.device)[:, None]  # [Q, K, C]
        own = torch.arange(len(owners), device=owners.device)[:, None], owners  # picks each candidate's sentence

        asked = self._asked(pad_sequence(list(questions), batch_first=True), stacked("statistics", -1))
        matches = asked.words[:, None] + 3 * self.match(stacked("matches", 0).float())  # [Q, K, J, 2·_PAIR]
        sentences = self._sentences(asked, matches[..., :_PAIR], members, messages >= 0)
        sides = stacked("nearness", 0).long()
        near = F.embedding(sides[..., 0] * _READINGS + sides[..., 1], self._nearness_table())  # [Q, C, J, _PAIR]
        around = torch.cat([asked.pooled(near + matches[..., _PAIR:][own]), sentences[own]], -1)
        candidates, scores = self._candidates(asked, around, pad_sequence(list(profiles), batch_first=True))
        scores = scores.masked_fill(owners < 0, _NEVER)
        scores = scores - self._superseded(scores, members, messages, sentences)[own]
        replies = self._replies(asked, scores, torch.cat([candidates, sentences[own]], -1))
        return Judgement(replies, scores.log_softmax(-1), candidates)

    def _asked(self, features: Tensor, statistics: Tensor) -> _Asked:
        """Of a word's identity, only _ROLE numbers reach the matching."""
        words = F.gelu(self.question_word(features))
        roles, attention = self.role(words).split([_ROLE, 3], dim=-1)
        attention = attention.masked_fill(statistics[..., :1] < 0, _NEVER).softmax(1)
        wanted, intent = (attention[..., :2, None] * words.unflatten(-1, (2, -1))).sum(1).unbind(1)
        own, weights = self.word(torch.cat([roles.tanh(), statistics], -1)).split(2 * _PAIR, dim=-1)
        weights = weights.sigmoid() * (statistics[..., :1] > 0)
        return _Asked(own, weights[:, None], self.wanted(wanted)[:, None], self.intent(intent))

    def _sentences(self, asked: _Asked, matches: Tensor, members: Tensor, real: Tensor) -> Tensor:
        """[Q, K, _HIDDEN / 2]: how well a sentence covers the question, on its own and beside the others."""
        cover = asked.pooled(matches)
        rivals = cover.masked_fill(~real[..., None], _NEVER).amax(1, keepdim=True)
        mass = cover[..., :_PAIR] * asked.weights.sum(2) / 4
        lengths = members.sum(-1, keepdim=True).log1p() - 2.5
        return self.sentence(torch.cat([cover, rivals - cover, mass, mass.square() / 4, lengths], -1))

    def _nearness_table(self) -> Tensor:
        """A vector for each pair of readings, before and after: smooth in the distance, plus what each has learned."""
        reading = torch.arange(_READINGS, device=self.nearness.device)[:, None]
        trends = (reading > 1) * self.nearness.new_tensor(_FADING) ** (REACH + 1 - reading).clamp(min=0)
        trends[-1] = 0  # the candidate is the question's word itself
        before, after = (3 * self.nearness_trend(torch.block_diag(trends, trends)) + 2 * self.nearness).chunk(2)
        return (before[:, None] + after).flatten(0, 1)

    def _candidates(self, asked: _Asked, around: Tensor, profiles: Tensor) -> tuple[Tensor, Tensor]:
        """Each one's vector, and its score as the answer's first word."""
        wanted, bias = asked.wanted.split([PROFILE_WIDTH, _HIDDEN], dim=-1)
        vectors = F.gelu(self.candidate(torch.cat([around, profiles / 2, profiles * wanted], -1)) + bias)
        vectors = vectors + self.refine(vectors)
        return vectors, 2 * self.start(vectors)[..., 0] + (profiles * wanted).sum(-1) / 4

    def _superseded(self, scores: Tensor, members: Tensor, messages: Tensor, sentences: Tensor) -> Tensor:
        """[Q, K]: what a sentence's score loses to the best one in a later message, which may have changed its fact."""
        best = scores[:, None].masked_fill(~members, _NEVER).logsumexp(-1)
        rival, which = best[:, None].masked_fill(messages[:, None] <= messages[..., None], _NEVER).max(-1)
        lead = (rival - best).clamp(-24, 24)
        figures = torch.stack([lead / 8, (lead / 3 + 1).tanh(), best.clamp(min=-40) / 8, rival.clamp(min=-40) / 8], -1)
        later = sentences.gather(1, which[..., None].expand_as(sentences))
        loss = 4 * F.softplus(self.superseded(torch.cat([sentences, later, figures], -1))[..., 0] - 2)
        return loss * (rival > _NEVER / 2)

    def _replies(self, asked: _Asked, scores: Tensor, vectors: Tensor) -> Tensor:
        """First, whether an answer was found; if not, whether only the memory could have known it."""
        starts = scores.log_softmax(-1)
        doubts = torch.stack([scores.logsumexp(-1) / 8, starts.amax(-1), *asked.intent[:, 1:].tanh().T], dim=-1)
        found, bears = self.found(torch.cat([(starts.exp()[:, None] @ vectors)[:, 0], doubts], -1)).unbind(-1)
        personal = asked.intent[:, 0] + bears
        otherwise = (F.logsigmoid(-2 * found) + F.logsigmoid(each) for each in (personal, -personal))
        return torch.stack([F.logsigmoid(2 * found), *otherwise], -1)

    def ends(self, candidates: Tensor, quotes: Sequence[Sequence[int]]) -> Tensor:
        """[quotes, ANSWER_WORDS], the log-probability that an answer ends with each word of a quote.

        A quote is rows of `candidates` [n, _HIDDEN]: its words and the one that follows, -1 at a sentence's end.
        """
        words = torch.tensor(
            [[*quote, *[-2] * (ANSWER_WORDS + 1 - len(quote))] for quote in quotes], device=candidates.device
        )
        vectors = torch.cat([candidates, self.sentence_end.expand(2, -1)])[words]
        lengths = torch.ones(ANSWER_WORDS, ANSWER_WORDS, device=words.device).tril().expand(len(words), -1, -1)
        parts = [vectors[:, :1].expand_as(vectors[:, 1:]), vectors[:, :-1], vectors[:, 1:], lengths]
        stops = 2 * self.end(torch.cat(parts, -1))[..., 0]
        # An answer goes on until it stops, so a far end is unlikely once a near one is likely.
        reached = F.pad(F.logsigmoid(-stops).cumsum(-1)[:, :-1], (1, 0))
        return (reached + F.logsigmoid(stops)).masked_fill(words[:, 1:] == -2, _NEVER).log_softmax(-1)
