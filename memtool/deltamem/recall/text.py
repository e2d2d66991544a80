"""Text as the recall head sees it: passages for the backbone to read, their sentences, and words that are cues."""

import re
import unicodedata
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

TITLES = ("Dr", "Mr", "Mrs", "Ms", "Prof", "St")
PASSAGE_CHARS = 1000
SENTENCE_WORDS = 64
_UNSPACED = r"\u0e00-\u0e7f\u2e80-\u9fff"  # in these scripts each character is a word
_RUN = rf"(?:[^\W{_UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0966-\u0dff]){{1,40}}"
_URL = r"https?://\S{0,500}[\w/=]"
_WORD = re.compile(rf"{_URL}|['’]s\b|{_RUN}(?:(?:[.@]|(?<=\d)[-,:/](?=\d)|(?<=\d)-|-(?=\d)){_RUN}){{0,6}}|\S")
_WRAPPED_LINE = re.compile(r"(?<=[^\n]{59}[^\n.!?:|])\n(?=[^\W\d]|\d++[^.)])(?![^\n:]{1,24}: )")
_SHORTENED = "[A-Z] Jan Feb Aug Sep Sept Oct Nov Dec Mar Apr Jun Jul No Jr Inc Mt vs approx ca tel ext e.g i.e"
_NO_STOP = "".join(rf"(?<!\b{word}\.)" for word in (*TITLES, *_SHORTENED.split()))
_SENTENCE_END = re.compile(
    rf"(?<=[.!?]){_NO_STOP}(?= [^a-z])|(?<=[a-z]{{4}}[.!?]){_NO_STOP}(?= )|(?<=[.!?][\"”)])(?= [A-Z])|(?<=[。！？।؟\n])"
)
_LABEL = re.compile(r"\W*([^\W\d][^:.!?\n]{0,24}): ")
_ENDING = re.compile(r"(?<=\w{3})(?:(?<![su])s|ies|ied|ed|ings?|es|e|(?<![aeou])y)$")
_DOUBLED = re.compile(r"([^\W\d])\1$")
_SAME = {"my": "i", "me": "i", "mine": "i", "our": "we", "us": "we", "ours": "we", "’s": "'s"}


@lru_cache(maxsize=1 << 16)
def cue(word: str) -> int:
    """A number for a word, the same in any letter case and with any regular English ending. 0 for punctuation."""
    word = unicodedata.normalize("NFKC", word).strip().casefold()
    word = _SAME.get(word) or _DOUBLED.sub(r"\1", _ENDING.sub("", word))
    return zlib.crc32(word.encode()) + 1 if any(map(str.isalnum, word)) else 0


def cues(text: str) -> list[int]:
    return [number for number in map(cue, _WORD.findall(text)) if number]


class Span(NamedTuple):
    """A sentence, before it is tokenised."""

    text: str
    label: str = ""  # what opens its line, such as a speaker's name
    is_heading: bool = False


class Passage(NamedTuple):
    """What the backbone reads at once. Nothing attends beyond it, so time is linear in a text's length."""

    spans: tuple[Span, ...]
    opens_message: bool = False

    @property
    def text(self) -> str:
        return "".join(span.text for span in self.spans)


def _sentences(line: str) -> Iterator[str]:
    """Each starts with a space, so that a word has the same tokens wherever it stands."""
    for sentence in _SENTENCE_END.split(line):
        starts = [word.start() for word in _WORD.finditer(sentence)][::SENTENCE_WORDS]
        for start, stop in zip(starts, [*starts[1:], None], strict=False):
            yield f" {sentence[start:stop].strip()}"


def _spans(paragraph: str, opens: bool) -> Iterator[Span]:
    lines = [" ".join(line.split()) for line in _WRAPPED_LINE.sub(" ", paragraph).split("\n")]
    for number, line in enumerate(lines):
        is_title = not number and (len(lines) > 1 or not opens) and line[-1:] not in ".!?" and line[0] not in "-*•"
        is_heading = line.startswith("#") or (is_title and len(line) < 60)
        label, sentences = _LABEL.match(line), list(_sentences(line))
        for left, sentence in zip(range(len(sentences), 0, -1), sentences, strict=True):
            ends_line = left == 1 and number + 1 < len(lines)
            yield Span(sentence + "\n" * ends_line, label[1] if label else "", is_heading)


def passages(message: str) -> Iterator[Passage]:
    """Whole sentences, within one paragraph."""
    paragraphs = re.split(r"\n\s*\n", "\n".join(message.strip().splitlines()))
    opens = True
    for paragraph in filter(None, map(str.strip, paragraphs)):
        spans, size = list[Span](), 0
        for span in _spans(paragraph, len(paragraphs) == 1):
            if spans and size + len(span.text) > PASSAGE_CHARS:
                yield Passage(tuple(spans), opens)
                spans, size, opens = [], 0, False
            spans.append(span)
            size += len(span.text)
        yield Passage(tuple(spans), opens)
        opens = False


class Words(NamedTuple):
    """A text's tokens, grouped into words. A mark of punctuation is a word too."""

    ids: list[int]
    starts: list[int]  # the first token of each word
    offsets: list[int]  # its first character
    texts: list[str]

    @property
    def lasts(self) -> list[int]:
        return [stop - 1 for stop in [*self.starts[1:], len(self.ids)]]


def words(text: str, ids: list[int], offsets: Sequence[tuple[int, int]]) -> Words:
    found = list(_WORD.finditer(text))
    ends, starts, chosen = [word.end() for word in found], list[int](), list[int]()
    for position, (start, stop) in enumerate(offsets):
        word = bisect_right(ends, start)  # so a lone space goes with the word after it
        if word < len(found) and chosen[-1:] != [word] and not (starts and text[start:stop] == "\n"):
            starts.append(position)
            chosen.append(word)
    return Words(ids, starts, [found[n].start() for n in chosen], [found[n][0] for n in chosen])


class Parsed(NamedTuple):
    """Passages as arrays, with sentences numbered from 0."""

    tokens: np.ndarray  # [tokens]
    starts: np.ndarray  # [words], the first token of each
    cues: np.ndarray  # [words]
    sentences: np.ndarray  # [words]
    marks: np.ndarray  # [sentences, 2]: is a heading, opens a message
    labels: np.ndarray  # [pairs, 2]: a sentence, and a cue of its label


def parse(passage: Passage, split: Words) -> Parsed:
    ends = np.cumsum([len(span.text) for span in passage.spans])
    marks = np.array([(span.is_heading, False) for span in passage.spans])
    marks[0, 1] = passage.opens_message
    labels = [(number, each) for number, span in enumerate(passage.spans) for each in cues(span.label)]
    return Parsed(
        np.array(split.ids, int),
        np.array(split.starts, int),
        np.array([*map(cue, split.texts)], int),
        np.searchsorted(ends, split.offsets, side="right"),
        marks,
        np.array(labels, int).reshape(-1, 2),
    )


def neighbours(sentences: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """[words, offsets]: for the words of these sentences, the word at each offset; -1 beyond its sentence."""
    others = np.arange(len(sentences))[:, None] + offsets
    near = others.clip(0, len(sentences) - 1)
    return np.where((near == others) & (sentences[near] == sentences[:, None]), near, -1)


def joined(parts: Sequence[Parsed]) -> Parsed:
    tokens, sentences, shifted = 0, 0, []
    for part in parts:
        labels = part.labels + np.array([sentences, 0])
        shifted.append(part._replace(starts=part.starts + tokens, sentences=part.sentences + sentences, labels=labels))
        tokens, sentences = tokens + len(part.tokens), sentences + len(part.marks)
    return Parsed(*map(np.concatenate, zip(*shifted, strict=True)))
