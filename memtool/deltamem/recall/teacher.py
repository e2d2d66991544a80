"""From episodes to the recall head's lessons. Each distinct text goes through the backbone once."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import torch
from torch import Tensor

from memtool.data.episodes import UNKNOWN, Episode, Messages
from memtool.deltamem.recall.head import ANSWER_WORDS
from memtool.deltamem.recall.lessons import Lesson, lesson_loss, make_lesson
from memtool.deltamem.recall.questions import questions_in
from memtool.deltamem.recall.recall import Recall, said
from memtool.deltamem.recall.text import Passage, Words, cues, parse

_MISS = 12.0  # nats counted for an answer that the memory does not call up, and that so has no probability


@dataclass(eq=False)
class Quiz:
    passages: list[Passage]
    turns: list[tuple[str, str]]  # a question, and its reply
    lesson: Lesson | None = None
    dropped: int = 0  # turns past the limits of a question or a quotation

    @property
    def texts(self) -> list[str]:
        return [*(passage.text for passage in self.passages), *(question for question, _ in self.turns)]


def _spelled(text: str) -> str:
    return "".join(f"<{number}>" for number in cues(text))


def _is_quotable(reply: str, spelled_context: str) -> bool:
    return 0 < len(cues(reply)) <= ANSWER_WORDS and _spelled(reply) in spelled_context


def split_off_quiz(episode: Episode) -> tuple[Quiz, list[Messages]]:
    """The head takes single exchanges whose reply is a quotation, a refusal or empty. The other dialogues are left."""
    quiz, others = Quiz(said(episode.context), []), []
    text = "\n".join(content for role, content in episode.context if role != "assistant").casefold()
    spelled = _spelled(text)
    for dialogue in episode.dialogues:
        reply = dialogue[-1].content.strip()
        is_exchange = [role for role, _ in dialogue if role != "system"] == ["user", "assistant"]
        if not (is_exchange and text and (reply == UNKNOWN or reply.casefold() in text)):
            others.append(dialogue)
        elif (questions := questions_in(dialogue[-2].content)) and (
            reply in ("", UNKNOWN) or _is_quotable(reply, spelled)
        ):
            quiz.turns.append((questions[-1], reply))
        else:
            quiz.dropped += 1
    return quiz, others


class Teacher:
    def __init__(self, recall: Recall) -> None:
        self.recall = recall
        self._read: dict[str, tuple[Words, Tensor]] = {}

    def calibrate(self, quizzes: Sequence[Quiz], tokens: int) -> None:
        texts, sample = list(dict.fromkeys(text for quiz in quizzes for text in quiz.texts)), []
        for text in Random(0).sample(texts, len(texts)):
            if tokens > 0:
                sample.append(self.recall.words(text))
                tokens -= len(sample[-1].ids)
        if sample:
            self.recall.features.fit(torch.cat(self.recall.features.hidden(sample)))
        self._read.clear()

    def prepare(self, quizzes: Sequence[Quiz]) -> None:
        quizzes = [quiz for quiz in quizzes if quiz.turns and quiz.passages and quiz.lesson is None]
        new = {text: self.recall.words(text) for quiz in quizzes for text in quiz.texts if text not in self._read}
        for (text, split), features in zip(new.items(), self.recall.features([*new.values()]), strict=True):
            self._read[text] = split, features.to("cpu", torch.float16)
        for quiz in quizzes:
            passages = [(parse(each, self._read[each.text][0]), self._read[each.text][1]) for each in quiz.passages]
            turns = [(*self._read[question], reply) for question, reply in quiz.turns]
            quiz.lesson = make_lesson(passages, turns, self.recall.features.likeness, self.recall.features.vocab)

    def loss(self, quiz: Quiz, seed: int | None) -> Tensor:
        self.prepare([quiz])
        head, exercises = self.recall.head, len(quiz.lesson.exercises) if quiz.lesson else 0
        learned = lesson_loss(head, quiz.lesson, seed) if quiz.lesson and exercises else 0 * head.sentence_end.sum()
        return learned + _MISS * (len(quiz.turns) - exercises)
