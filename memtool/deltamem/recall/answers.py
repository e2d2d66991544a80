"""From the head's judgement of a question to one reply."""

from torch import Tensor

from memtool.data.chat_format import ChatFormat
from memtool.deltamem.recall.head import ANSWER_WORDS, RecallHead, Reply
from memtool.deltamem.recall.lookup import Lookup
from memtool.deltamem.recall.owners import is_about_another
from memtool.deltamem.recall.text import Words

_STARTS, _SPANS = 5, 16
_OMISSION = 2.0  # leaving out a word of the answer is so many times worse than giving one too many


def choose(head: RecallHead, lookup: Lookup, question: Words, features: Tensor, chat: ChatFormat) -> Reply | list[int]:
    """The tokens to quote, else the kind of reply."""
    evidence = lookup.evidence(question)
    (replies,), (starts,), (candidates,) = head([features], [evidence], [lookup.played(evidence).to(features.device)])
    if (reply := Reply(int(replies.argmax()))) != Reply.QUOTE:
        return reply
    best = starts.topk(min(_STARTS, len(starts)))
    quotes = [lookup.quote(evidence, start, ANSWER_WORDS) for start in best.indices.tolist()]
    chances = (best.values[:, None] + head.ends(candidates, [[*each.words, each.following] for each in quotes])).exp()
    likeliest = chances.flatten().topk(_SPANS)
    spans = [(quotes[place // ANSWER_WORDS], place % ANSWER_WORDS + 1) for place in likeliest.indices.tolist()]
    bags = [set(quote.words[:length]) for quote, length in spans]

    def agreement(bag: set[int]) -> float:
        """Its expected F-score against the answer."""
        weighted = zip(likeliest.values.tolist(), bags, strict=True)
        return sum(chance * len(bag & other) / (len(bag) + _OMISSION * len(other)) for chance, other in weighted)

    quote, length = spans[bags.index(max(bags, key=agreement))]
    if is_about_another(lookup, evidence, question, quote.words[:length], chat):
        return Reply.UNKNOWN
    return [token for word in quote.tokens[:length] for token in word]
