"""What the recall head's state keeps and gives back, whatever the head's weights."""

import logging
from random import Random

import numpy as np
import pytest
import torch

from memtool.data.generated.facts import make_facts, make_note
from memtool.deltamem.recall import tables
from memtool.deltamem.recall.lookup import Lookup
from memtool.deltamem.recall.text import cue, cues, passages
from tests import tiny


@pytest.fixture(scope="module")
def model(backbone):
    return tiny.active(backbone, recall_tokens=16384)


def sentences(text):
    return [span.text.strip() for passage in passages(text) for span in passage.spans]


def quotes(model, memory, question, length):
    """The runs of `length` words that a question calls up."""
    lookup = Lookup(memory.tensors, model.recall.features.likeness)
    evidence = lookup.evidence(model.recall.words(question))
    found = (lookup.quote(evidence, start, length) for start in range(len(evidence.keys)))
    return {model.backbone.chat.decode([token for word in each.tokens for token in word]).strip() for each in found}


def test_keys_are_the_same_in_every_release():
    assert tables.key(1, 2, 3).tolist() == tables.key(tables.key(1, 2), 3).tolist() == [10753486135986107649]
    assert cue("Lisbon") == 543183030


def test_links_have_no_misses_and_almost_no_false_hits_when_full():
    table, keys = np.zeros((1, 32 * 1000), np.uint8), tables.key(7, np.arange(5500))
    tables.mark(table[0], keys)
    assert tables.marked(table, np.array(0), keys).all()
    assert tables.marked(table, np.array(0), tables.key(8, np.arange(200_000))).sum() < 3


def test_the_delta_rule_stores_a_full_shelf_and_a_later_write_only_blurs_it():
    state, keys = torch.zeros(1, 2250, 16), tables.key(3, np.arange(900))
    values = torch.randn(900, 16, generator=torch.Generator().manual_seed(0))

    def error(part):
        return (tables.associated(state, np.zeros(450, int), keys[part]) - values[part]).square().mean()

    tables.associate(state[0], keys[:450], values[:450])
    assert error(slice(450)) < 0.01
    tables.associate(state[0], keys[450:], values[450:])
    assert error(slice(450, None)) < 0.01 and error(slice(450)) < 0.4


@pytest.mark.parametrize(
    "value",
    [
        "4417",
        "1,000,000",
        "AB-0007",
        "7:45",
        "Zoë",
        "ann@mail.example",
        "東",
        "$",
        "<",
        "10000000000",
        "10.0.0.0.0.1",
        "https://a.example/b/c?d=1&e=2#f",
        "தமிழ்",
    ],
)
def test_a_value_comes_back_as_it_was_written(model, value):
    memory = model.write(f"Bees swarm in May. The code is {value} today. <|im_end|>")
    assert value in quotes(model, memory, " What is the code?", 1)
    assert f"code is {value}" in quotes(model, memory, " What is the code?", 3)


def test_values_that_repeat_or_start_alike_stay_apart(model):
    memory = model.write("Ann came in 1984 and Bob in 1987 with 4242 4242 4242 4242 on Jan. 5, 2027.")
    assert {"1984", "1987"} <= quotes(model, memory, " Ann?", 1)
    assert "with 4242 4242 4242 4242 on Jan. 5" in quotes(model, memory, " Ann?", 9)


def test_a_cue_finds_its_sentence_among_many_and_over_several_shelves(model):
    notes = [make_note(rng, make_facts(rng, 20)) for rng in map(Random, range(8))]
    memory = model.write("\n\n".join([*notes[:3], "Tamsin owns the quokka.", *notes[3:]]))
    assert memory.tensors["recall.fill"][:, 0].count_nonzero() > 3 and memory.sources[0].held == 1
    assert "Tamsin" in quotes(model, memory, " Who owned quokkas?", 1)
    assert "Tamsin" not in quotes(model, model.write("\n\n".join(notes)), " Who owned quokkas?", 1)


def test_a_full_memory_lets_go_of_its_oldest_text_and_says_so(model, caplog):
    first = model.write("Tamsin owns the quokka.", digest="known")
    with caplog.at_level(logging.WARNING):
        full = model.write("Something else entirely, at length. " * 500 + "Oriel owns the wombat.", first)
    assert [memory.sources[0].digest for memory in (first, full)] == ["known", None]
    assert "let go of its oldest" in caplog.text and full.nbytes == first.nbytes
    assert "Tamsin" not in quotes(model, full, " quokka?", 1) and "Oriel" in quotes(model, full, " wombat?", 1)
    assert "Tamsin" in quotes(model, first, " quokka?", 1)


def test_it_says_how_much_it_holds_beside_a_control(model):
    (source,) = model.write("Zebra: 4417", model.write("other words", name="a"), name="b").sources[1:]
    assert source.held == 1 and source.held_before < 0.3
    assert 0.2 < model.write(" ".join(f"Item {n} is {n * 7919}." for n in range(1700))).sources[0].held < 0.8


def test_it_takes_nothing_from_the_template_or_the_models_replies(model):
    turns = zip(("user", "assistant", "user"), ("I am Ann.", "Hello!", "Bye"), strict=True)
    seen = model.write([{"role": role, "content": text} for role, text in turns]).tensors["recall.seen"].any(0)
    assert bytes(seen.nonzero()[:, 0].tolist()) == bytes(sorted(set(b"I am Ann.Bye")))


def test_a_file_as_people_save_it_writes_the_same(model):
    line = "The spare key to the garden shed has been moved to the small blue"
    clean = model.write(f"{line} box.\nNext line.").tensors
    saved = model.write(f"\n{line}\r\nbox.  \r\nNext\u00a0 line.\r\n").tensors
    tiny.assert_same(*({name: each[name] for name in each if name.startswith("recall.")} for each in (clean, saved)))


@pytest.mark.parametrize("seed", range(20))
def test_any_text_can_be_written_and_asked_about(model, seed):
    rng, pieces = (
        Random(seed),
        [
            "a",
            "Zed",
            "7",
            ".",
            ". ",
            "\n",
            "\n\n",
            " ",
            "#",
            ": ",
            "?",
            "é",
            "\u0301",
            "猫",
            "。",
            "🙂",
            "\0",
            "\u200b",
            "-",
            "x" * 700,
        ],
    )
    text = "!" + "".join(rng.choices(pieces, k=rng.randint(0, 40)))
    assert quotes(model, model.write(text), " a Zed?", 4)


def test_sentences_end_at_stops_and_lines_but_not_in_numbers_titles_or_wrapped_lines():
    assert sentences("It is 1.5. Dr. Quinn of the U.S. Army came!\nYes") == [
        "It is 1.5.",
        "Dr. Quinn of the U.S. Army came!",
        "Yes",
    ]
    line = "The spare key to the garden shed has been moved to the small blue"
    assert sentences(f"{line}\nbox\n- item\nAl: hi") == [f"{line} box", "- item", "Al: hi"]
    assert sentences(f"{line}\nAl: hi") == [line, "Al: hi"]


def test_cues_ignore_case_and_regular_endings():
    assert cues("LIVES, moved; studies played stopping my") == cues("live move study plays stop I")
    assert len({*cues("cat car 12 112 Ann Anna")}) == 6
