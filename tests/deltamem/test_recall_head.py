"""A head that is really trained, on a tiny random backbone, and a world small enough for it to learn in seconds."""

import json

import pytest
import torch

import memtool
from memtool.data.episodes import UNKNOWN, Episode, Message, exchange
from memtool.deltamem.recall.questions import questions_in
from memtool.deltamem.recall.teacher import split_off_quiz
from memtool.reading import Reading
from tests import tiny

THINGS = ["gate", "safe", "shed", "bike", "door", "desk", "vault", "attic"]
NOTE = "The gate code is 4417. The safe code is 90. The shed code is 265."
SHORT = {"max_new_tokens": 14}


def episode(rng):
    *told, untold = rng.sample(THINGS, rng.randint(2, 5))
    facts = [(thing, str(rng.randint(10, 9999))) for thing in [*told, told[0]]]
    *first, change = (f"The {thing} code is {code}." for thing, code in facts)
    changes = rng.random() < 0.5
    answers = dict(facts if changes else facts[:-1]) | {untold: UNKNOWN}
    turns = [*(exchange(f"What is the {thing} code?", code) for thing, code in answers.items()), exchange("Sing!", "")]
    return Episode(tuple(Message("user", text) for text in [" ".join(first), change][: 1 + changes]), tuple(turns))


@pytest.fixture(scope="module")
def model(backbone, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("memtool.deltamem.learning.make_quiz", lambda rng, given: episode(rng))
        settings = tiny.RECALL | {"generated": 60, "steps": 150, "batch_size": 2, "validation_episodes": 4}
        return memtool.train("deltamem", backbone, output=tmp_path_factory.mktemp("head"), dtype="float32", **settings)


@pytest.fixture(scope="module")
def memory(model):
    return model.write(NOTE)


def prompt_ids(model, text):
    return model.backbone.chat.prompt([Message("user", text)])


def test_it_answers_from_its_memory_and_not_from_another(model, memory):
    questions = [f"What is the {thing} code?" for thing in THINGS[:4]]
    assert model.generate_batch(questions, memory) == ["4417", "90", "265", UNKNOWN]
    assert model.generate_batch(questions, model.write("The bike code is 31.")) == [UNKNOWN] * 3 + ["31"]
    assert model.generate(" ".join(questions[2:]), memory) == f"265\n{UNKNOWN}"
    losses = model.adapter.training["validation"]
    assert losses["right memory"] < 0.1 * losses["wrong memory"]


def test_a_later_write_changes_one_fact_and_keeps_the_others(model, memory):
    changed = model.write("The gate code is 8080.", memory)
    assert model.generate_batch([f"What is the {thing} code?" for thing in THINGS[:3]], changed) == [
        "8080",
        "90",
        "265",
    ]


def test_other_prompts_get_exactly_the_backbones_logits_and_no_layer_runs(model, memory):
    ids = torch.tensor([prompt_ids(model, "Sing!") + model.backbone.chat.plain("La la")], device=model.backbone.device)
    assert torch.equal(model.logits(ids, memory), model.backbone.model(ids).logits)
    assert model.generate("Sing!", memory, **SHORT) == model.generate("Sing!", **SHORT)
    assert not memory.tensors["gates"].any()


def test_every_way_to_ask_gives_the_same_reply(model, memory):
    question, chat, streamed = "What is the gate code?", model.backbone.chat, []
    ids = prompt_ids(model, question)
    for _ in range(5):
        padding = torch.tensor([[0, 0] + [1] * len(ids)])
        ids.append(int(model.logits(torch.tensor([[0, 0, *ids]]), memory, padding)[0, -1].argmax()))
    assert ids[-5:] == [*b"4417", chat.end_id]
    rows = [prompt_ids(model, "Sing!"), prompt_ids(model, question)]
    replies = model.reader(Reading()).complete(rows, [memory] * 2, model.config.decoding(**SHORT), shared=3)
    assert [*map(chat.decode, replies)] == [model.generate("Sing!", **SHORT), "4417"]
    for options in {"beams": 3}, {"temperature": 1.0}, {"regime": "paper"}, {"on_text": streamed.append}:
        assert model.generate(question, memory, **options) == "4417"
    assert streamed == ["4417"] and model.generate(question, memory, max_new_tokens=2) == "44"


def test_a_chat_is_told_and_asked_and_the_backbone_sees_an_answer_only_if_the_next_turn_points_to_it(model):
    conversation, asked = memtool.Conversation(model, **SHORT), exchange("What is the desk code?", "512")
    conversation.say("The desk code is 512.")
    assert conversation.say(asked[0].content) == "512" and conversation.history[-2:] == asked
    for text, earlier in ("Sing!", ()), ("Sing it!", asked):
        fresh = memtool.Conversation(model, conversation.memory, read_only=True, **SHORT)
        fresh.say(asked[0].content)
        assert fresh.say(text) == model.generate([*earlier, Message("user", text)], conversation.memory, **SHORT)
        assert fresh.history[:-2] == earlier
    assert [fresh.say("What is the bike code?") for _ in range(2)] == [UNKNOWN] * 2


@pytest.mark.parametrize(
    ("told", "asked", "is_refused"),
    [
        ("My gate", "my gate", False),
        ("The gate", "my gate", False),
        ("Ann's gate", "my gate", True),
        ("Ann’s gate", "my gate", True),
        ("Ann's gate", "Ann's gate", False),
        ("My favourite gate", "my favourite safe", True),
        ("My favourite film", "my favorite movie", False),
    ],
)
def test_a_fact_about_another_person_or_thing_is_not_given(model, monkeypatch, told, asked, is_refused):
    always = model.recall.head.found[-1].bias
    monkeypatch.setattr(always, "data", torch.full_like(always, 50))
    assert (model.generate(f"What is {asked} code?", model.write(f"{told} code is 4417.")) == UNKNOWN) == is_refused


def test_it_does_not_plead_ignorance_of_what_the_prompt_says(model, memory):
    prompt = "The bike code is 31. What is the bike code?"
    assert model.generate(prompt, memory, **SHORT) == model.generate(prompt, **SHORT)


def test_worded_replies_train_the_layers_and_quotations_the_head(backbone, tmp_path):
    def layers_speak(answer):
        (rows := tmp_path / "rows.json").write_text(
            json.dumps([{"context": NOTE, "question": "Gate?", "answer": answer}])
        )
        settings = tiny.RECALL | {"data": rows, "steps": 2, "generated": 3, "force": True}
        return not memtool.train("deltamem", backbone, output=tmp_path / "run", **settings).network.is_silent()

    assert layers_speak("It is 4417, I believe.") and not layers_speak("4417")
    quiz, worded = split_off_quiz(Episode((Message("user", NOTE),), (exchange("A?", "the GATE"), exchange("B?", "No"))))
    assert (quiz.turns, worded) == ([(" A?", "the GATE")], [exchange("B?", "No")])


@pytest.mark.parametrize(
    ("said", "asked"),
    [
        ("Answer in a few words.\n\nWho is  Dr. Quinn?", [" Who is Dr. Quinn?"]),
        ("Who is she? Be brief.", [" Who is she?"]),
        ("Why? Fine. Who? When?", [" Who?", " When?"]),
        ("my cat's name", [" my cat's name"]),
        ("?!", []),
        ("Translate: " + "word " * 100, []),
    ],
)
def test_what_is_put_to_the_memory(said, asked):
    assert questions_in(said) == asked
