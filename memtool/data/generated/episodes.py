"""Episodes that teach a model to answer from memory, and to leave other prompts alone."""

from collections.abc import Sequence
from random import Random

from memtool.data.episodes import Episode, Message, Messages, exchange
from memtool.data.generated.facts import Fact, ask, make_facts, make_note, tell
from memtool.data.generated.values import capitalised

ACKNOWLEDGEMENT = "Got it."
UNKNOWN = "... I don't know."
_FACT_COUNTS = (1, 1, 2, 3, 4, 5, 6, 6, 7, 7, 8, 8, 9, 9, 10, 10, 11, 12, 14, 22)
_QUESTIONS = 5


def _question(rng: Random, fact: Fact) -> Messages:
    question = rng.choice(fact.questions)
    return exchange(ask(rng, question), question.answer)


def _statement(rng: Random, fact: Fact) -> str:
    return capitalised(tell(rng, fact)) + rng.choice((".", ".", ".", "", "!"))


def make_episode(rng: Random, unrelated: Sequence[Messages], cut_short: frozenset[str] = frozenset()) -> Episode:
    """`unrelated` holds exchanges that no memory bears on."""
    *facts, untold = make_facts(rng, rng.choice(_FACT_COUNTS) + 1)
    texts = (
        [_statement(rng, fact) for fact in facts] if len(facts) < 5 and rng.random() < 0.6 else [make_note(rng, facts)]
    )
    turns = [_question(rng, fact) for fact in rng.sample(facts, min(len(facts), _QUESTIONS))]
    if rng.random() < 0.5:
        # The answer starts as any other does. Only where its value is due can the head tell that there is none.
        question = rng.choice(untold.questions)
        turns.append(exchange(ask(rng, question), question.lead + UNKNOWN))
    if unrelated:
        turns.append(rng.choice(unrelated))
    rng.shuffle(turns)
    if rng.random() < 0.35:
        fact, is_new = (make_facts(rng, 1)[0], True) if rng.random() < 0.6 else (rng.choice(facts), False)
        told = exchange(_statement(rng, fact), ACKNOWLEDGEMENT)
        turns.insert(rng.randrange(len(turns)), told if is_new else told + _question(rng, fact))
    # Some turns follow each other, as in a chat; the others open a conversation, as a single prompt does.
    chained = rng.choice((1, 2, 3, 3, 4, 6))
    dialogues = (sum(turns[:chained], ()), *turns[chained:])
    return Episode(tuple(Message("user", text) for text in texts), dialogues, cut_short)
