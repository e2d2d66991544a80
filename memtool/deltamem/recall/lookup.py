"""What a question's words call up from a state. Nothing here is learned."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from memtool.deltamem.recall import tables
from memtool.deltamem.recall.state import AGAIN, FILL, LINKS, NEARNESS, PROFILES, REACH, SEEN, Kind, symbols
from memtool.deltamem.recall.tables import key
from memtool.deltamem.recall.text import Words, cue
from memtool.tensors import Tensors

MATCHES, STATISTICS = 9, 4
PRESENT = slice(3)  # of the matches: in the sentence itself, in its label, in its heading
_SENTENCES, _HEADINGS = 10, 2  # so many are looked at closely
_OPENING, _MOST_REPEATS = 16, 4096
_ALIKE = 0.14  # from this cosine on, a token stands in for a word of the question

# Of some tokens, the cosine [words, tokens] with each word of a question, and their cues.
Likeness = Callable[[Words, np.ndarray], tuple[np.ndarray, np.ndarray]]


class Evidence(NamedTuple):
    """For a question of J words, the K sentences that it calls up, and their C words: the candidates."""

    statistics: np.ndarray  # [J, STATISTICS], on how common each word is in the memory
    matches: np.ndarray  # [K, J, MATCHES], where a word is found in or around a sentence
    sentences: np.ndarray  # [K], numbered through all shelves, oldest first
    messages: np.ndarray  # [K]
    owners: np.ndarray  # [C], which of the K
    keys: np.ndarray  # [C]
    openings: np.ndarray  # [C], the symbol of its first token
    nearness: np.ndarray  # [C, J, 2], before and after it: 0 where the sentence lacks the word, 1 where it is far


class Quote(NamedTuple):
    """What follows a candidate in its sentence."""

    words: list[int]  # candidates, the first being that one
    tokens: list[list[int]]  # of each word
    following: int  # the candidate after the last, or -1 at the sentence's end


class Lookup:
    def __init__(self, tensors: Tensors, likeness: Likeness) -> None:
        self.links, self.nearness, self.likeness = tensors[LINKS].numpy(), tensors[NEARNESS].numpy(), likeness
        self.profiles, counts = tensors[PROFILES], tensors[FILL].numpy()[:, 0]
        self.shelves = np.repeat(np.arange(len(counts)), counts)
        self.tags = np.arange(counts.sum()) - (counts.cumsum() - counts)[self.shelves]
        self.vocabulary = np.flatnonzero(tensors[SEEN].numpy().any(0))
        is_heading, opens = self._linked(Kind.MARK, np.arange(2))
        self.messages = opens.cumsum()
        latest = np.maximum.accumulate(np.where(is_heading, np.arange(len(opens)), -1))
        self.headings = np.where(self.messages[latest] == self.messages, latest, -1)

    def _marked(self, sentences: np.ndarray | slice, keys: np.ndarray) -> np.ndarray:
        return tables.marked(self.links, self.shelves[sentences], keys)

    def _linked(self, kind: Kind, *parts: np.ndarray, among: np.ndarray | slice = slice(None)) -> np.ndarray:
        """[parts, sentences]"""
        return self._marked(among, key(kind, self.tags[among], *(part[:, None] for part in parts)))

    def evidence(self, question: Words) -> Evidence:
        cues = np.array([*map(cue, question.texts)])
        here, labelled = self._linked(Kind.CUE, cues), self._linked(Kind.LABEL, cues)
        counts, total = here.sum(1), len(self.tags)
        rarity = np.log((total + 1) / (counts + 0.5))
        headed = here[:, self.headings] & (self.headings >= 0)
        goes_on = np.diff(self.messages) == 0
        before, after = (
            np.pad(here[:, :-1] & goes_on, ((0, 0), (1, 0))),
            np.pad(here[:, 1:] & goes_on, ((0, 0), (0, 1))),
        )

        overlap = rarity @ np.maximum(here, np.maximum(0.8 * labelled, 0.3 * (before | headed)))
        best = np.argsort(overlap, kind="stable")[::-1][:_SENTENCES]  # of equals, the latest
        above = {self.headings[each]: each for each in best[:_HEADINGS][::-1] if self.headings[each] >= 0}
        chosen = np.unique([*best, *above])
        below = np.stack([(here | labelled)[:, above.get(each, 0)] & (each in above) for each in chosen], axis=1)

        words = cues.nonzero()[0]
        pairs = np.zeros((2, len(cues), len(chosen)))
        pairs[0, words[:-1]] = pairs[1, words[1:]] = self._linked(
            Kind.PAIR, cues[words[:-1]], cues[words[1:]], among=chosen
        )
        bags = self._linked(Kind.TOKEN, self.vocabulary, among=chosen).T
        alike, found = self._stand_ins(question, bags)
        found = np.where(here[:, chosen], cues[:, None], found)
        around = (each[:, chosen] for each in (here, labelled, headed, before, after))
        matches = np.stack([*around, below, *pairs, np.where(here[:, chosen], 0, 3 * alike)]).T

        owners, keys, openings = self._candidates(chosen, bags)
        nearness = np.zeros((len(keys), len(cues), 2), np.uint8)
        candidate, word = found.T[owners].nonzero()
        near = key(keys[candidate, None], [Kind.BEFORE, Kind.AFTER], found[word, owners[candidate], None])
        shelves = self.shelves[chosen[owners[candidate]], None]
        nearness[candidate, word] = 1 + tables.strength(self.nearness, shelves, near).clip(max=REACH + 1)
        statistics = np.stack([cues > 0, counts == 0, np.log1p(counts).clip(max=4) / 2, counts / (total + 4)], axis=1)
        return Evidence(
            statistics.astype(np.float32),
            matches.astype(np.float16),
            chosen,
            self.messages[chosen],
            owners,
            keys,
            openings,
            nearness,
        )

    def _stand_ins(self, question: Words, bags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each word and sentence, the cosine of the likest token, and its cue or 0; both [J, K]."""
        present = bags.any(0)
        cosines, cues = self.likeness(question, self.vocabulary[present])
        within = cosines[:, None] * bags[:, present]
        alike = within.max(-1)
        return alike, cues[within.argmax(-1)] * (alike > _ALIKE)

    def _symbols(self, chosen: np.ndarray, bags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of some sentences, with their repeats: for each, which of those sentences, and its symbol."""
        owners, members = bags.nonzero()
        found = [(owners, self.vocabulary[members])]
        while len(found[-1][0]) and len(found) < _MOST_REPEATS:
            owners, again = found[-1][0], found[-1][1] + AGAIN
            there = self._marked(chosen[owners], key(Kind.TOKEN, self.tags[chosen[owners]], again))
            found.append((owners[there], again[there]))
        owners, own = map(np.concatenate, zip(*found, strict=True))
        return owners, own

    def _candidates(self, chosen: np.ndarray, bags: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        owners, own = self._symbols(chosen, bags)
        keys = key(Kind.WORD, self.tags[chosen[owners]], own)
        starts = self._marked(chosen[owners], keys)
        return owners[starts], keys[starts], own[starts]

    def played(self, evidence: Evidence) -> Tensor:
        """The candidates' profiles."""
        return tables.associated(self.profiles, self.shelves[evidence.sentences[evidence.owners]], evidence.keys)

    def held(self, text: Words) -> int:
        """How many tokens of a sentence follow from the one before, under the tag that its opening calls up."""
        own = symbols(np.array(text.ids))

        def links(count: int, among: np.ndarray | slice) -> np.ndarray:
            later = self._linked(Kind.TOKEN, own[:count][:-1], own[1:count], among=among)
            return self._linked(Kind.TOKEN, own[:1], among=among)[0] + later.sum(0)

        return int(links(len(own), np.argsort(links(_OPENING, slice(None)))[-_SENTENCES:]).max())

    def quote(self, evidence: Evidence, start: int, length: int) -> Quote:
        """Up to `length` words."""
        own = (evidence.owners == evidence.owners[start]).nonzero()[0]
        words = dict(zip(evidence.openings[own].tolist(), own.tolist(), strict=True))
        sentence = evidence.sentences[evidence.owners[start : start + 1]]
        _, unused = self._symbols(sentence, self._linked(Kind.TOKEN, self.vocabulary, among=sentence).T)
        options, quote = evidence.openings[start : start + 1], Quote([], [], -1)
        while len(options):
            if (symbol := int(options[0])) in words:
                if len(quote.words) == length:
                    return quote._replace(following=words[symbol])
                quote.words.append(words[symbol])
                quote.tokens.append([])
            quote.tokens[-1].append(symbol % AGAIN)
            unused = unused[unused != symbol]
            options = unused[self._marked(sentence, key(Kind.TOKEN, self.tags[sentence], symbol, unused))]
        return quote
