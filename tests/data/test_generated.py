from random import Random

import pytest

from memtool.data.episodes import UNKNOWN, Episode, Message, exchange
from memtool.data.generated.episodes import make_episode
from memtool.data.generated.facts import any_subject, make_fact, relations
from memtool.data.generated.quizzes import make_quiz

GIVEN = [
    Episode((Message("user", f"It is so. Town {n} has a mill. Or so."),), (exchange(f"What has {n}?", "mill. Or"),))
    for n in range(40)
]


def test_every_relation_can_be_asked_and_every_answer_is_in_its_statement_and_not_in_its_question():
    rng = Random(0)
    facts = [[make_fact(rng, relation, any_subject(rng)) for _ in range(12)] for relation in relations()]
    assert all(any(fact.questions for fact in some) for some in facts)
    questions = [(fact, question) for some in facts for fact in some for question in fact.questions]
    assert [(fact.statement, q.value) for fact, q in questions if q.value not in fact.statement] == []
    assert sum(q.value in q.text for _, q in questions) < 0.01 * len(questions)


@pytest.mark.parametrize("make", [make_episode, make_quiz, lambda rng: make_quiz(rng, GIVEN)])
def test_episodes_follow_their_seed_and_have_no_open_slot(make):
    assert make(Random(1)) == make(Random(1)) != make(Random(2))
    for episode in (make(Random(seed)) for seed in range(200)):
        texts = [message.content for message in (*episode.context, *(each[0] for each in episode.dialogues))]
        assert not any("{" in text or "<" in text or not text for text in texts)


def test_a_quiz_is_answered_by_quotations_and_no_question_is_both_told_and_untold():
    kinds = set()
    for episode in (make_quiz(Random(seed), GIVEN) for seed in range(200)):
        text, replies = " ".join(each.content for each in episode.context).casefold(), {}
        for question, reply in episode.dialogues:
            kind = reply.content if reply.content in (UNKNOWN, "") else reply.content.casefold() in text
            assert {replies.setdefault(question.content, kind), kind} != {True, UNKNOWN}
            kinds.add(kind)
    assert kinds == {True, UNKNOWN, ""}
