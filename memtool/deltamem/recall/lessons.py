"""The recall head's training.

The backbone is frozen and a lookup has no weights, so both run once for an episode, and only the head runs in a step.
Profiles skip their table, and get the noise that a crowded one would add.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from memtool.data.episodes import UNKNOWN
from memtool.deltamem.recall.head import ANSWER_WORDS, RecallHead, Reply
from memtool.deltamem.recall.lookup import Evidence, Likeness, Lookup
from memtool.deltamem.recall.state import layout, link
from memtool.deltamem.recall.text import Parsed, Words, cue, cues, joined

_ARTICLES = {*map(cue, ("a", "an", "the"))}
_NOT_QUOTED = {"": Reply.OWN, UNKNOWN: Reply.UNKNOWN}
_PLACES = 4  # of an answer that a text holds many times
_DROPOUT = 0.35  # of the features, or the head learns the episodes' wording
_NOISE = 0.5  # the most that is added to profiles


class Exercise(NamedTuple):
    question: Tensor  # [J, width]
    evidence: Evidence
    sources: np.ndarray  # [C], the word of the text that each candidate is
    reply: Reply
    answers: list[tuple[list[int], int]]  # where the answer stands: a quote as `RecallHead.ends` takes it, and its end


@dataclass(frozen=True)
class Lesson:
    features: Sequence[Tensor]  # of each passage, [words, width]
    neighbours: np.ndarray
    exercises: list[Exercise]


def places(text: Parsed, answer: str) -> list[range]:
    """The runs of words in `text` that are `answer`, but for case, endings, punctuation and a leading article."""
    wanted, words = cues(answer), text.cues.nonzero()[0]
    wanted = wanted[1:] if len(wanted) > 1 and wanted[0] in _ARTICLES else wanted
    if not 0 < len(wanted) <= min(len(words), ANSWER_WORDS):
        return []
    found = (np.lib.stride_tricks.sliding_window_view(text.cues[words], len(wanted)) == wanted).all(1).nonzero()[0]
    opens, closes = answer.lstrip()[:1] in "$£€#", answer.rstrip(". ")[-1:] in "%)"
    runs = []
    for first, last in zip(words[found].tolist(), words[found + len(wanted) - 1].tolist(), strict=True):
        first -= bool(opens and first and not text.cues[first - 1])
        last += bool(closes and last + 1 < len(text.cues) and not text.cues[last + 1])
        if last - first < ANSWER_WORDS and text.sentences[first] == text.sentences[last]:
            runs.append(range(first, last + 1))
    return runs


def make_lesson(
    passages: Sequence[tuple[Parsed, Tensor]],
    turns: Sequence[tuple[Words, Tensor, str]],
    likeness: Likeness,
    vocab: int,
) -> Lesson:
    """A turn is a question, its features and its reply. One whose answer is not called up makes no exercise."""
    text = joined([parsed for parsed, _ in passages])
    tensors = {
        name: torch.zeros(shape, dtype=dtype)
        for name, (shape, dtype) in layout(len(text.tokens) + 64, vocab, 1).items()
    }
    keys = link(tensors, 0, text)
    lookup, order = Lookup(tensors, likeness), keys.argsort()
    exercises = []
    for question, features, reply in turns:
        evidence = lookup.evidence(question)
        sources = order[np.searchsorted(keys[order], evidence.keys).clip(max=len(order) - 1)]
        kind = _NOT_QUOTED.get(reply, Reply.QUOTE)
        runs, answers = places(text, reply) if kind == Reply.QUOTE else [], []
        candidates = dict(zip(evidence.keys.tolist(), range(len(sources)), strict=True)) if runs else {}
        for run in runs:
            span = slice(run[0], run[0] + ANSWER_WORDS + 1)
            words = keys[span][text.sentences[span] == text.sentences[run[0]]].tolist()
            if words[0] in candidates:
                answers.append(([*(candidates[word] for word in words), -1][: ANSWER_WORDS + 1], len(run) - 1))
        if answers or kind != Reply.QUOTE:
            exercises.append(Exercise(features, evidence, sources, kind, answers[-_PLACES:]))
    return Lesson([features for _, features in passages], RecallHead.neighbours(text.sentences), exercises)


def lesson_loss(head: RecallHead, lesson: Lesson, seed: int | None) -> Tensor:
    """−log p(kind of reply) − log Σ p(start) p(end | start), summed over exercises. No seed, no noise."""
    device, exercises = head.start.weight.device, lesson.exercises
    generator = torch.Generator().manual_seed(seed or 0)

    def blurred(features: Tensor) -> Tensor:
        if seed is not None:
            features = features * (torch.rand(features.shape, generator=generator) > _DROPOUT) / (1 - _DROPOUT)
        return features.to(device, torch.float32)

    sources, spread = np.unique(np.concatenate([each.sources for each in exercises]), return_inverse=True)
    words, neighbours = np.unique(lesson.neighbours[sources], return_inverse=True)  # the first is −1
    features = blurred(torch.cat(list(lesson.features))[words[1:]].float())
    profiles = head.profiles(features, torch.from_numpy(neighbours.reshape(len(sources), -1) - 1).to(device))
    if seed is not None:
        level = _NOISE * torch.rand(1, generator=generator)
        profiles = profiles + (level * torch.randn(profiles.shape, generator=generator)).to(device)
    profiles_of = profiles[torch.from_numpy(spread).to(device)].split([len(each.sources) for each in exercises])
    asked = blurred(torch.cat([each.question for each in exercises]).float())
    questions = asked.split([len(each.question) for each in exercises])
    replies, starts, candidates = head(questions, [each.evidence for each in exercises], profiles_of)

    loss = F.nll_loss(replies, torch.tensor([each.reply for each in exercises], device=device), reduction="sum")
    answers = [(row, quote, end) for row, each in enumerate(exercises) for quote, end in each.answers]
    if not answers:
        return loss
    quotes = [[word if word < 0 else row * starts.shape[1] + word for word in quote] for row, quote, _ in answers]
    ends = head.ends(candidates.flatten(0, 1), quotes)[range(len(answers)), [end for _, _, end in answers]]
    spans = starts.flatten()[[quote[0] for quote in quotes]] + ends
    by_exercise = spans.split([len(each.answers) for each in exercises if each.answers])
    return loss - pad_sequence(list(by_exercise), True, -torch.inf).logsumexp(-1).sum()
