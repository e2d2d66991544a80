"""What every method promises, through the public names alone."""

import importlib

import pytest
import torch

import memtool
from memtool.methods import METHODS
from tests import tiny

SHORT = {"max_new_tokens": 8}


@pytest.fixture(scope="module", params=METHODS)
def model(request, tmp_path_factory):
    builder = importlib.import_module(f"tests.{request.param}.tiny")
    backbone, output = tmp_path_factory.mktemp("backbone"), tmp_path_factory.mktemp("adapter")
    builder.build_backbone(backbone)
    quick = {"steps": 3, "batch_size": 2, "validation_episodes": 2, "learning_rate": 0.02, "dtype": "float32"}
    quick["data"] = tiny.write_rows(backbone / "rows.jsonl")
    return memtool.train(request.param, backbone, output=output, **builder.SETTINGS | quick)


@pytest.fixture(scope="module")
def memory(model):
    return model.write("I live in Lisbon.")


def test_a_memory_changes_the_logits_and_reading_changes_nothing(model, memory):
    ids, before = tiny.random_ids(2, 9), {name: tensor.clone() for name, tensor in memory.tensors.items()}
    logits = model.logits(ids, memory=memory)
    assert logits.shape == (2, 9, model.backbone.vocab_size)
    assert not torch.allclose(logits, model.logits(ids))
    assert isinstance(model.generate("Where do I live?", memory=memory, **SHORT), str)
    assert torch.equal(logits, model.logits(ids, memory=memory))
    tiny.assert_same(memory.tensors, before)


def test_a_memory_is_a_value_of_fixed_size(model, memory):
    before = {name: tensor.clone() for name, tensor in memory.tensors.items()}
    more = model.write([{"role": "user", "content": "My cat is Mivo."}], memory=memory, name="more")
    tiny.assert_same(memory.tensors, before)
    assert more.nbytes == memory.nbytes and [source.name for source in more.sources] == ["text", "more"]
    tiny.assert_same(model.write("I live in Lisbon.").tensors, before, 1e-6)


def test_token_ids_are_written_as_given(model):
    assert model.write(tiny.random_ids(1, 11)).tokens == model.write(tiny.random_ids(11)).tokens == 11


def test_a_restart_gives_the_same_logits(model, memory, tmp_path):
    memory.save(tmp_path / "state.pt")
    again, ids = memtool.load(model.adapter.location, dtype="float32"), tiny.random_ids(1, 9)
    torch.testing.assert_close(
        again.logits(ids, memory=again.load_memory(tmp_path / "state.pt")), model.logits(ids, memory)
    )


def test_rows_with_their_own_memories_equal_single_runs(model, memory):
    memories, ids, prompts = [memory, None], tiny.random_ids(2, 9), ["Where?", "And what is the cat called?"]
    singles = torch.cat([model.logits(row, each) for row, each in zip(ids, memories, strict=True)])
    torch.testing.assert_close(model.logits(ids, memories), singles, atol=1e-4, rtol=0)
    replies = [model.generate(prompt, each, **SHORT) for prompt, each in zip(prompts, memories, strict=True)]
    assert model.generate_batch(prompts, memories, **SHORT) == replies


@pytest.mark.parametrize(
    "content", ["", " \n", [], [{"role": "user"}], torch.zeros(0, dtype=torch.long), torch.tensor([10**6]), 3]
)
def test_a_write_of_nothing_or_of_nonsense_is_an_error(model, content):
    with pytest.raises(memtool.MemtoolError):
        model.write(content)


def test_a_prompt_past_the_window_is_an_error(model):
    with pytest.raises(memtool.MemtoolError, match="window"):
        model.generate("x" * model.backbone.context_window)
