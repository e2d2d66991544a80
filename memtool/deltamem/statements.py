"""Picks what to remember from a chat turn. A question is not a fact, and writing one would blur the fact it asks for."""

import re

_SENTENCE = re.compile(r"(?:[^\n.!?。？！]|[.!?](?![\s.!?]|$))*+[.!?。？！]*+\s*+")
_LEAD = r"^\W*(?:(?:and|so|hey|hi|ok|okay|please|sorry|now)\b\W*)*"
_SUBJECT = r"(?:i|you|we|they|he|she|it|my|our|your|his|her|their|the|there|this|that)\b"
_REQUEST = re.compile(
    _LEAD + r"(?:tell me|show me|give me|explain|describe|remind me (?:of|about|wh\w+|how)"
    r"|(?:what|who|where|when|which|why|how)(?:'?s| is| are| was| were| do| does| did| many| much))\b",
    re.IGNORECASE,
)
_UNMARKED_QUESTION = re.compile(
    _LEAD + rf"(?:(?:what|who|whose|where|when|which|why|how)\b(?! {_SUBJECT})"
    rf"|(?:do|does|did|is|are|am|was|were|can|could|would|will|should|have|has) {_SUBJECT})",
    re.IGNORECASE,
)
_TELLS = re.compile(r"\b(?:remember|note|know|forget) that\b", re.IGNORECASE)


def _asks(sentence: str) -> bool:
    sentence = sentence.strip()
    if _TELLS.search(sentence):
        return False
    if sentence.rstrip("!\"')").endswith(("?", "？")) or _REQUEST.match(sentence):
        return True
    return not sentence.endswith((".", "!")) and bool(_UNMARKED_QUESTION.match(sentence))


def statements(text: str) -> str:
    """`text` without its questions and requests."""
    return "".join(sentence for sentence in _SENTENCE.findall(text) if not _asks(sentence)).strip()
