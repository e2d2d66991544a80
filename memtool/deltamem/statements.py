"""Picks what to remember from a chat turn. A question is not a fact, and would blur the fact that it asks for."""

import re
from itertools import groupby

from memtool.deltamem.recall.text import TITLES

_TITLE = "|".join(rf"(?<=\b{title})\." for title in TITLES)
_SENTENCE = re.compile(rf"(?:[^\n.!?。？！।؟]|[.!?](?![\s.!?]|$)|{_TITLE})*+[.!?。？！।؟]*+\s*+")
_CLAUSE_END = re.compile(r"[,;:] | [-–—] | so ")
_SETTING = re.compile(r"\W*(?:if|when|while|since|as|in|on|at|for|by|of|to|from|with|about|after|before)\b", re.I)
_LEAD = r"^\W*(?:(?:and|so|hey|hi|ok|okay|please|sorry|now)\b\W*)*"
_SUBJECT = r"(?:i|you|we|they|he|she|it|my|our|your|his|her|their|the|there|this|that)\b"
_REQUEST = re.compile(
    _LEAD + r"(?:tell me|show me|give me|explain|describe|remind me (?:of|about|wh\w+|how)"
    r"|(?:what|who|where|when|which|why|how)(?:'?s| is| are| was| were| do| does| did| many| much))\b",
    re.IGNORECASE,
)
_UNMARKED_QUESTION = re.compile(
    _LEAD + rf"(?:(?:what|who|whose|where|when|which|why|how)\b(?! {_SUBJECT}| \w+ing\b)"
    rf"|(?:do|does|did|is|are|am|was|were|can|could|would|will|should|have|has) {_SUBJECT})",
    re.IGNORECASE,
)
_TELLS = re.compile(
    r"(?<!do you )\b(?:remember|note|know|forget) (?:that\b|(?:my|our|the|i|we)\b.{0,80}\b(?:is|are|am) \w)",
    re.IGNORECASE,
)


def _asks(text: str) -> bool:
    text = text.strip()
    if text.rstrip("!\"')").endswith(("?", "？", "؟")) or _REQUEST.match(text):
        return True
    return not text.endswith((".", "!")) and bool(_UNMARKED_QUESTION.match(text))


def _stated(sentence: str) -> str:
    """Of a question, the clauses that lead up to it may still state something: "I moved to Lisbon, any tips?" """
    if not _asks(sentence) or _TELLS.search(sentence):
        return sentence
    kept = ""
    for end in _CLAUSE_END.finditer(sentence):
        if _asks(sentence[len(kept) : end.start()]):
            break
        kept = sentence[: end.start()]
    return f"{kept}. " if len(kept.split()) > 2 and not _SETTING.match(kept) else ""


def statements(text: str) -> str:
    """`text` without its questions and requests."""
    return "".join(map(_stated, _SENTENCE.findall(text))).strip()


def asking(text: str) -> list[str]:
    """The last questions and requests in `text` that follow each other."""
    runs = groupby(_SENTENCE.findall(text), key=lambda sentence: _asks(sentence) and not _TELLS.search(sentence))
    return [[], *(list(run) for asks, run in runs if asks)][-1]
