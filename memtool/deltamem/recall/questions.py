"""Which part of a prompt is put to the memory."""

import re

from memtool.data.chat_format import LastTurn
from memtool.deltamem.recall.text import cues
from memtool.deltamem.statements import asking, statements

_LONGEST = 320  # characters; a longer prompt is a task for the backbone
_FUNCTION_WORDS = {
    *cues("what who whom whose where when which why how many much is are was were be do does did has have had 's")
    + cues("i we you a an the of in on at to for from by with about and call name tell")
}
_POINTS_BACK = re.compile(r"\b(?:he|she|it|they|him|her|them|his|its|their|that|this|those|these)\b", re.IGNORECASE)


def question_in(said: str) -> str:
    """The last sentence that asks, else the whole turn; in the form in which the head reads it. Empty if too long."""
    text = " ".join((asking(said) or [said])[-1].split())
    return f" {text}" if len(text) <= _LONGEST and cues(text) else ""


def may_answer(turn: LastTurn, question: str) -> bool:
    """Whether the prompt itself may hold the answer, so that "I don't know" is not the memory's to say."""
    told = set(cues(statements(f"{turn.earlier}\n{turn.said}" if asking(turn.said) else turn.earlier)))
    topics = set(cues(question)) - _FUNCTION_WORDS
    return 2 * len(topics & told) > len(topics) or (turn.follows_reply and bool(_POINTS_BACK.search(question)))
