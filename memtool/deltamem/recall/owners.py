"""Catches an answer that is about someone or something else, where the question differs from a sentence in one word.

The head sees that "dog" is close to "cat", as a paraphrase would be, and cannot tell the two cases apart.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from memtool.data.chat_format import ChatFormat
from memtool.deltamem.recall.lookup import PRESENT, Evidence, Lookup, Quote
from memtool.deltamem.recall.state import AGAIN
from memtool.deltamem.recall.text import Words, cue, cues

_OPENERS = ("my", "our", "'s", "a", "an")
_MODIFIERS = {*cues("favourite favorite new old best")}
_SYNONYMS = [
    {*cues(words)}
    for words in (
        "boss manager supervisor",
        "car vehicle",
        "child kid son",
        "child kid daughter",
        "color colour",
        "dad father",
        "dish food meal",
        "doctor gp physician",
        "film movie",
        "flat apartment home house",
        "job occupation profession work",
        "mom mum mother",
        "neighbor neighbour",
        "partner spouse husband",
        "partner spouse wife",
        "pet cat kitten",
        "pet dog puppy",
        "phone mobile telephone",
        "bike bicycle",
        "book novel",
    )
]
_ONE_KIND = 0.2  # the cosine from which two things are of one kind


class _Phrase(NamedTuple):
    """Such as "my cat", "Ann's cat" and "my favourite film"."""

    opener: str
    is_modified: bool
    place: int  # of its noun
    noun: int  # a cue


def _plain(word: str) -> str:
    return word.strip().casefold().replace("’", "'")


def _phrases(words: Sequence[str]) -> Iterator[_Phrase]:
    for place, opener in enumerate(map(_plain, words[:-1])):
        is_modified = cue(words[place + 1]) in _MODIFIERS and place + 2 < len(words)
        if opener in _OPENERS:
            yield _Phrase(opener, is_modified, place + 1 + is_modified, cue(words[place + 1 + is_modified]))


def _told(
    lookup: Lookup, evidence: Evidence, answer: Sequence[int], chat: ChatFormat
) -> Iterator[tuple[_Phrase, Quote]]:
    """The phrases of the answer's sentence, but for those in the answer."""
    for word in np.flatnonzero(evidence.owners == evidence.owners[answer[0]]).tolist():
        start = _plain(chat.decode([evidence.openings[word] % AGAIN])).strip("\ufffd")
        if any(opener.startswith(start) for opener in _OPENERS):
            quote = lookup.quote(evidence, word, 3)
            phrase = next(_phrases([chat.decode(tokens) for tokens in quote.tokens]), None)
            if phrase and quote.words[phrase.place] not in answer:
                yield phrase, quote


def is_about_another(
    lookup: Lookup, evidence: Evidence, question: Words, answer: Sequence[int], chat: ChatFormat
) -> bool:
    """Whether "my cat" would be answered from "Ann's cat", or "my dog" from "my cat". `answer` holds candidates."""
    asked = [phrase for phrase in _phrases(question.texts) if phrase.opener not in ("a", "an")]
    told = list(_told(lookup, evidence, answer, chat)) if asked else []
    present = evidence.matches[evidence.owners[answer[0]], :, PRESENT]
    for own in asked:
        openers = {other.opener for other, _ in told if other.noun == own.noun}
        if own.opener == "my" and openers == {"'s"}:
            return True
        for other, quote in [] if present[own.place].any() else told:
            if other.noun in map(cue, question.texts) or any({own.noun, other.noun} <= group for group in _SYNONYMS):
                continue
            tokens = np.array(quote.tokens[other.place])
            alike = len(tokens) == 1 and lookup.likeness(question, tokens)[0][own.place, 0] > _ONE_KIND
            if alike or (own.is_modified and other.is_modified):
                return True
    return False
