from random import Random

from memtool.data.generated.episodes import make_episode
from memtool.data.generated.facts import make_facts, unrelated_prompt


def test_every_answer_is_in_its_statement_and_not_in_its_question():
    questions = [(fact, q) for seed in range(300) for fact in make_facts(Random(seed), 8) for q in fact.questions]
    assert [(fact.statement, q.value) for fact, q in questions if q.value not in fact.statement] == []
    assert sum(q.value in q.text for _, q in questions) < 0.01 * len(questions)


def test_episodes_follow_their_seed_and_have_no_open_slot():
    assert make_episode(Random(1), []) == make_episode(Random(1), []) != make_episode(Random(2), [])
    for seed in range(300):
        episode = make_episode(Random(seed), [])
        texts = [message.content for messages in (episode.context, *episode.dialogues) for message in messages]
        assert not any("{" in text or not text for text in [*texts, unrelated_prompt(Random(seed))])
