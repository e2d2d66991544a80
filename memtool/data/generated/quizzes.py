"""Episodes for the recall head: what to quote, when to say "I don't know", and which prompts to leave alone."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from random import Random

from memtool.data.episodes import UNKNOWN, Episode, Message, Messages, exchange
from memtool.data.generated.episodes import FACT_COUNTS
from memtool.data.generated.facts import (
    ME,
    Fact,
    Question,
    any_relation,
    any_subject,
    ask,
    has_subject,
    is_new,
    make_fact,
    make_facts,
    make_note,
    named,
    phrase,
    questions,
    relations,
    statement,
)
from memtool.data.generated.values import capitalised, choose, draw, fill, table

_QUESTIONS = 10
_PERSONAL = re.compile(r"\b(?:I|[Mm]y|[Ww]e|[Oo]ur)\b(?! *\?)")
_OWNED = r"(?:\bmy|\bour|\bthe|'s)"
_TOPIC = re.compile(rf"(?:{_OWNED}|^Which) ([a-z-]{{3,}})")
_COMPOUND = re.compile(
    rf"^(?:What|Who|When|Where) is .*{_OWNED} ([a-z]{{3,}} (?!\w+ed\b|kept|for|from|due)[a-z]{{3,}})\b"
)


def _about(rng: Random, kind: str, it: str) -> str:
    return re.sub(r"\ba (?=[aeio])", "an ", fill(rng, choose(rng, table("prompts")[kind]), {"it": it}))


def _answered(rng: Random, facts: Sequence[Fact], count: int = _QUESTIONS) -> list[Messages]:
    asked = (rng.choice(fact.questions) for fact in rng.sample(facts, min(len(facts), count)))
    return [exchange(ask(rng, question), question.value) for question in asked]


def _subject(fact: Fact) -> dict[str, str]:
    return {name: fact.slots[name] for name in ME}


def _untold(rng: Random, facts: Sequence[Fact]) -> Iterator[Question]:
    """Mostly one step from a fact: about someone else, about another thing, or something else about either."""
    asked = {question.sense for fact in facts for question in fact.questions}
    while True:
        fact, step = rng.choice(facts), rng.random()
        if step < 0.45:
            other = _subject(rng.choice(facts)) if rng.random() < 0.3 else any_subject(rng)
            if " " in fact.slots["S"] and rng.random() < 0.5:  # a namesake
                first, last = fact.slots["S"].split(maxsplit=1)
                other = named(fill(rng, rng.choice((f"{first} {{last}}", f"{{first}} {last}"))))
            if fact.slots["S"] not in ("I", "we") and rng.random() < 0.45:
                other = ME
            same = {fact.slots["S"], other["S"]} <= {"I", "we"}
            near = make_fact(rng, fact.relation, fact.slots | ({} if same else other))
        elif step < 0.77:
            slot = rng.choice([name for name in fact.slots if name not in ME])
            if step < 0.62:
                near = make_fact(rng, fact.relation, {name: fact.slots[name] for name in fact.slots if name != slot})
            else:
                others = [each for each in relations() if f"{{{slot}}}" in each["ask"].partition("=")[0]]
                near = make_fact(rng, rng.choice(others or relations()), fact.slots)
        else:
            near = make_fact(rng, any_relation(rng), _subject(fact) if step < 0.94 else any_subject(rng))
        unanswered = [each for each in near.questions if step < 0.62 or each.value not in fact.statement]
        if unanswered and not asked & {question.sense for question in near.questions}:
            yield rng.choice(unanswered)


def _unrelated(rng: Random, facts: Sequence[Fact]) -> str:
    fact, kind = rng.choice(facts), rng.random()
    question = rng.choice(fact.questions).text
    if kind < 0.38 and (topics := _COMPOUND.findall(question) or _TOPIC.findall(question)):
        return _about(rng, "near", rng.choice(topics))
    if kind < 0.5:
        others = named(draw(rng, "famous")) if rng.random() < 0.4 else named(draw(rng, "everyone"), plural=True)
        if general := [
            each.text for each in questions(rng, fact.relation, fact.slots | others) if others["S"] in each.text
        ]:
            return rng.choice(general)
    return (
        statement(rng, rng.choice([fact, *make_facts(rng, 1)]))
        if kind > 0.92
        else phrase(rng, "unrelated" if kind > 0.72 else "world")
    )


def _quiz(rng: Random, texts: Sequence[str], facts: Sequence[Fact], answered: Sequence[Messages]) -> Episode:
    untold = _untold(rng, facts)
    turns = [*answered, *(exchange(ask(rng, next(untold)), UNKNOWN) for _ in range(1 + len(answered) * 2 // 5))]
    turns += [exchange(_unrelated(rng, facts), "") for _ in range(1 + len(answered) // 3)]
    return Episode(tuple(Message("user", text) for text in texts), tuple(turns))


def _told(rng: Random, facts: list[Fact]) -> list[str]:
    """As one note, as two, or turn by turn."""
    style, half = rng.random(), len(facts) // 2
    if style < 0.25:
        return [statement(rng, fact) for fact in facts]
    return [make_note(rng, part) for part in ((facts[:half], facts[half:]) if half and style < 0.35 else (facts,))]


def _note(rng: Random) -> Episode:
    facts = make_facts(rng, rng.choice(FACT_COUNTS))
    return _quiz(rng, _told(rng, facts), facts, _answered(rng, facts))


def _crowd(rng: Random) -> Episode:
    """Few relations, told of many people, some of whom share a name."""
    count = rng.choice((12, 20, 30, 50))
    few = [each for each in (any_relation(rng) for _ in range(9)) if has_subject(each["ask"])][:4]
    firsts, lasts = ([draw(rng, kind) for _ in range(count // 2)] for kind in ("first", "last"))
    people = [ME, *(named(f"{rng.choice(firsts)} {rng.choice(lasts)}") for _ in range(count))]
    facts = make_facts(rng, 2)
    asked = {question.sense for fact in facts for question in fact.questions}
    for relation in few * (count // max(len(few), 1)):
        like = [fact for fact in facts if fact.relation is relation][-1:]
        shared = {
            name: value
            for fact in like
            for name, value in fact.slots.items()
            if any(value in each.text for each in fact.questions[:1])
        }
        if is_new(fact := make_fact(rng, relation, shared | rng.choice(people)), asked):
            facts.append(fact)
    rng.shuffle(facts)
    return _quiz(rng, [make_note(rng, facts)], facts, _answered(rng, facts, 2 * _QUESTIONS))


def _changed(rng: Random, fact: Fact) -> Fact:
    """The same questions, with another value."""
    old = rng.choice(fact.questions)
    new = make_fact(
        rng, fact.relation, {name: value for name, value in fact.slots.items() if name in ME or value != old.value}
    )
    before = {question.sense: question.value for question in fact.questions}
    return replace(
        new, questions=tuple(each for each in new.questions if before.get(each.sense, each.value) != each.value)
    )


def _update(rng: Random) -> Episode:
    facts = make_facts(rng, rng.randint(2, 10))
    texts, history, current = _told(rng, facts), list(facts), dict(enumerate(facts))
    for _ in range(rng.choice((1, 1, 2))):
        changes = {
            number: _changed(rng, current[number]) for number in rng.sample(range(len(facts)), (len(facts) + 1) // 2)
        }
        if changes := {number: fact for number, fact in changes.items() if fact.questions}:
            first, *rest = _told(rng, list(changes.values()))
            texts += [f"{phrase(rng, 'correction')} {first}" if rng.random() < 0.4 else first, *rest]
            current |= changes
            history += changes.values()
    return _quiz(rng, texts, history, _answered(rng, list(current.values())))


def _log(rng: Random) -> Episode:
    """Two people speak of themselves, under dates, and are asked about by name."""
    names, texts, facts, asked = [draw(rng, "first"), draw(rng, "last")], [], [], set[str]()
    for _ in range(rng.randint(2, 3)):
        date, lines = phrase(rng, "dated"), []
        for turn in range(rng.randint(2, 5)):
            speaker, listener = names[turn % 2], names[1 - turn % 2]
            if rng.random() < 0.4:
                slots: dict[str, str] = {}
                did, do = (
                    fill(rng, side.strip(), slots) for side in choose(rng, table("prompts")["happening"]).split("=")
                )
                when = draw(rng, "lately")
                said = rng.choice((f"I {did} {when}", f"{when} I {did}", f"I just {did}", f"{did} {when}"))
                relation = {"say": said, "ask": f"When did {{S}} {do}? = {{date}}"}
                fact = make_fact(rng, relation | {"say": said + "{date}"}, ME | {"date": ""})
                fact = replace(fact, slots=fact.slots | {"date": date})
            else:
                fact = make_fact(rng, any_relation(rng), ME)
            slots = fact.slots | named(speaker)
            fact = replace(fact, questions=questions(rng, fact.relation, slots), slots=slots)
            parts = [_about(rng, "chatter", listener) for _ in range(rng.randint(1, 2))]
            if is_new(fact, asked):
                facts.append(fact)
                parts.insert(rng.randint(0, len(parts)), capitalised(fact.statement))
            lines.append(f"{speaker}: " + " ".join(part if part[-1] in "!?" else f"{part}." for part in parts))
        texts.append("\n".join([_about(rng, "entry", date), *lines]))
    return (
        _quiz(rng, texts if rng.random() < 0.5 else ["\n\n".join(texts)], facts, _answered(rng, facts))
        if facts
        else _note(rng)
    )


def _text(episode: Episode) -> str:
    return "\n\n".join(message.content for message in episode.context)


def _mixed(rng: Random, given: Sequence[Episode]) -> Episode:
    """Neighbouring contexts as one document, with facts buried in it, and questions about what is not in it."""
    start = rng.randrange(len(given))
    run = given[start : start + rng.choice((1, 1, 2, 4, 8, 16))]
    paragraphs = list(dict.fromkeys(map(_text, run)))
    facts = make_facts(rng, rng.randint(2, 6))
    place = rng.randrange(len(paragraphs))
    sentences = re.split(r"(?<=[a-z]\.) (?=[A-Z])", paragraphs[place])
    for fact in facts:
        sentences.insert(rng.randint(0, len(sentences)), capitalised(fact.statement) + ".")
    paragraphs[place] = " ".join(sentences)
    quiz = _quiz(rng, ["\n\n".join(paragraphs)], facts, _answered(rng, facts))
    whole = _text(quiz).casefold()  # a fact may have fallen into the middle of an answer
    own = [each for episode in run for each in episode.dialogues if each[-1].content.strip().casefold() in whole]
    far = (given[(start + rng.randrange(len(given) // 4, len(given) * 3 // 4 + 1)) % len(given)] for _ in range(3))
    foreign = [rng.choice(episode.dialogues)[-2].content for episode in far if _text(episode) not in map(_text, run)]
    others = [exchange(text, UNKNOWN if _PERSONAL.search(text) else "") for text in foreign]
    return replace(quiz, dialogues=(*quiz.dialogues, *rng.sample(own, min(len(own), 8)), *others))


def make_quiz(rng: Random, given: Sequence[Episode] = ()) -> Episode:
    """`given` holds episodes of real text, if there are any, to make long documents from."""
    if given and rng.random() < 0.35:
        return _mixed(rng, given)
    return rng.choices((_note, _crowd, _update, _log), (12, 2, 4, 3))[0](rng)
