"""Random facts, and the notes that tell them."""

import re
from dataclasses import dataclass
from random import Random

from memtool.data.generated.values import SLOT, capitalised, choose, draw, fill, table

_SINGULAR = {"s": "s", "es": "es", "do": "does", "is": "is", "has": "has", "was": "was"}
_PLURAL = {"s": "", "es": "", "do": "do", "is": "are", "has": "have", "was": "were"}
_TO_LISTENER = {"I am": "you are", "I was": "you were", "I": "you", "we": "you", "me": "you", "us": "you"}
_TO_LISTENER |= {"my": "your", "our": "your"}
_SPEAKER = re.compile(rf"\b({'|'.join(_TO_LISTENER)})\b(?!-)")


@dataclass(frozen=True)
class Question:
    text: str
    answer: str
    value: str
    lead: str  # the answer up to its value


@dataclass(frozen=True)
class Fact:
    statement: str  # without a capital or a full stop, so that it can be joined to others
    questions: tuple[Question, ...]


def _subject(rng: Random) -> dict[str, str]:
    kind = rng.random()
    if kind < 0.5:
        return {"S": "I", "P": "my", "O": "me", **_PLURAL, "is": "am", "was": "was"}
    if kind < 0.62:
        return {"S": "we", "P": "our", "O": "us", **_PLURAL}
    name = draw(rng, "first") if kind < 0.88 else f"my {draw(rng, 'relative')}"
    return {"S": name, "P": f"{name}'s", "O": name, **_SINGULAR}


def _fact(rng: Random, relation: dict[str, str]) -> Fact:
    slots = _subject(rng)
    statement = fill(rng, choose(rng, relation["say"]), slots)
    questions = []
    for pair in relation["ask"].split("|"):
        question, answer = (side.strip() for side in pair.split("="))
        last = list(SLOT.finditer(answer))[-1]
        lead, value, rest = (fill(rng, part, slots) for part in (answer[: last.start()], last[0], answer[last.end() :]))
        lead = capitalised(_SPEAKER.sub(lambda match: _TO_LISTENER[match[0]], lead))
        questions.append(Question(fill(rng, question, slots), f"{lead}{value}{rest}.", value, lead.strip()))
    return Fact(statement, tuple(questions))


def make_facts(rng: Random, count: int) -> list[Fact]:
    """Facts that no question confuses. Some share a relation, so that the kind of value alone does not answer."""
    relations = table("facts")
    weights = [relation.get("weight", 1) for relation in relations]
    facts: list[Fact] = []
    used: list[dict[str, str]] = []
    asked: set[str] = set()
    while len(facts) < count:
        relation = rng.choice(used) if used and rng.random() < 0.2 else rng.choices(relations, weights)[0]
        fact = _fact(rng, relation)
        texts = {question.text for question in fact.questions}
        if not texts & asked:
            asked |= texts
            used.append(relation)
            facts.append(fact)
    return facts


def _phrase(rng: Random, kind: str) -> str:
    return fill(rng, choose(rng, table("prompts")[kind]))


def tell(rng: Random, fact: Fact) -> str:
    """A fact as a sentence without its full stop, now and then with words around it."""
    text = fact.statement
    if rng.random() < 0.12:
        closer = _phrase(rng, "closer")
        text += closer if closer.startswith(",") else f" {closer}"
    if rng.random() < 0.08:
        text = f"{_phrase(rng, 'opener')} {text}"
    return re.sub(r"\bI am\b", "I'm", text) if rng.random() < 0.5 else text


def make_note(rng: Random, facts: list[Fact]) -> str:
    """The facts as prose, lines or a list, among sentences that say nothing."""
    sentences: list[str] = []
    for fact in facts:
        if sentences and rng.random() < 0.15:
            sentences[-1] += rng.choice((", and ", " and ", "; ", ", but ")) + tell(rng, fact)
        else:
            sentences.append(capitalised(tell(rng, fact)))
        if rng.random() < 0.12:
            sentences.append(capitalised(_phrase(rng, "aside")))
    bullet, stop, gap = rng.choice([("", ".", " ")] * 4 + [("", ".", "\n"), ("- ", ".", "\n"), ("- ", "", "\n")])
    note = gap.join(bullet + sentence + stop for sentence in sentences)
    return f"{_phrase(rng, 'heading')}\n\n{note}" if len(facts) > 2 and rng.random() < 0.3 else note


def ask(rng: Random, question: Question) -> str:
    """A question as people type it."""
    text = question.text
    if rng.random() < 0.2:
        text = re.sub(r"^(What|Who|Where|When) is\b", r"\1's", text)
    style = rng.random()
    if style < 0.06:
        return f"{_phrase(rng, 'request')} {text[0].lower()}{text[1:]}"
    if style < 0.14:
        return text[0].lower() + text[1:].rstrip(rng.choice(("?", "")))
    if style < 0.22:
        return re.sub(r"^(?:What|Who) is ((?:my|the|our) .*)\?$", r"Tell me \1.", text)
    return text


def unrelated_prompt(rng: Random) -> str:
    return _phrase(rng, "unrelated")
