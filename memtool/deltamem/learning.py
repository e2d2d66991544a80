"""What δ-mem makes of an episode in training: a quiz for the recall head, dialogues for the layers, or both."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from memtool.data.chat_format import IGNORE
from memtool.data.episodes import Episode
from memtool.data.generated.episodes import make_episode
from memtool.data.generated.quizzes import make_quiz
from memtool.deltamem import objective, windows
from memtool.deltamem.network import Network
from memtool.deltamem.objective import Dialogue, Passes
from memtool.deltamem.recall.head import ANSWER_WORDS
from memtool.deltamem.recall.teacher import Quiz, Teacher, split_off_quiz
from memtool.model import Loss


@dataclass(frozen=True)
class Example:
    passes: Passes
    quiz: Quiz
    clipped: bool

    @property
    def label_count(self) -> int:
        return self.passes.label_count + len(self.quiz.turns)


class Learning:
    def __init__(self, network: Network, context_window: int) -> None:
        self.network, self.config, self.context_window = network, network.config, context_window
        self.teacher = Teacher(network.recall) if network.recall else None

    def builtin_episodes(self, count: int, seed: int, given: Sequence[Episode]) -> list[Episode]:
        rng = Random(seed)
        if not self.teacher:
            return [make_episode(rng) for _ in range(count)]
        quotable = [episode for episode in given if episode.dialogues and not split_off_quiz(episode)[1]]
        return [make_quiz(rng, quotable) for _ in range(count)]

    def encode(self, episode: Episode) -> Example | str:
        chat, context = self.network.chat, tuple(message for message in episode.context if message.content.strip())
        if not context:
            return "nothing to write"
        quiz, worded = split_off_quiz(episode) if self.teacher else (Quiz([], []), list(episode.dialogues))
        if self.teacher and not worded:
            unusable = f"a long question, or no answer of at most {ANSWER_WORDS} whole words"
            return Example(Passes([], []), quiz, quiz.dropped > 0) if quiz.turns else unusable

        whole, room = windows.message_tokens(chat, windows.as_turns(context)), self.config.max_context_tokens
        clipped = len(whole) > room
        if clipped and chat.bos_id is not None:
            room = max(room - 1, 1)  # the first window gets it back
        limit, dialogues = min(self.config.max_dialogue_tokens, self.context_window), []
        for ids, labels in map(chat.dialogue, worded):
            clipped |= len(ids) > limit
            if any(label != IGNORE for label in labels[:limit]):
                dialogues.append(Dialogue(ids[:limit][:-1], labels[1:limit]))
        if not dialogues and not quiz.turns:
            return f"no answer within {limit} tokens"
        cut = windows.cut(whole[-room:], self.network.window, chat.bos_id)
        return Example(Passes(list(cut), dialogues), quiz, clipped or quiz.dropped > 0)

    def _quiz_loss(self, quizzes: Sequence[Quiz], seeds: Sequence[int | None]) -> Tensor:
        pairs = zip(quizzes, seeds, strict=True)
        losses = (self.teacher.loss(quiz, seed) for quiz, seed in pairs if self.teacher and quiz.turns)
        return sum(losses, torch.zeros((), device=self.network.device))

    def loss(self, examples: Sequence[Example], seeds: Sequence[int], checkpointing: bool) -> Loss:
        total = self._quiz_loss([example.quiz for example in examples], seeds)
        if not (worded := [example.passes for example in examples if example.passes.dialogues]):
            return Loss(total)
        layers = objective.loss(self.network, worded, checkpointing)
        return Loss(total + layers.total, layers.figures)

    def control_loss(self, examples: Sequence[Example], written: Sequence[Example]) -> Tensor:
        """Each example's questions, on the memory of its counterpart in `written`."""
        pairs = list(zip(examples, written, strict=True))
        quizzes = [own.quiz if own is other else Quiz(other.quiz.passages, own.quiz.turns) for own, other in pairs]
        total = self._quiz_loss(quizzes, [None] * len(quizzes))
        if worded := [
            Passes(other.passes.windows, own.passes.dialogues) for own, other in pairs if own.passes.dialogues
        ]:
            memories = objective.write_contexts(self.network, worded, False).memories
            total = total + objective.answer_loss(self.network, worded, memories, False)
        return total
