import pytest
import torch

import memtool
from memtool import Conversation
from memtool.deltamem.stream import Stream
from tests import tiny

SHORT = {"max_new_tokens": 6}
TURNS = ["My cat is Mivo.", "What is my cat called?", "I live in Lisbon."]


@pytest.fixture(scope="module")
def model(adapter):
    return memtool.load(adapter, device="cpu", dtype="float32")


def test_a_fact_is_saved_and_fifty_questions_change_nothing(model, tmp_path):
    path = tmp_path / "new.pt"
    Conversation(model, path, **SHORT).say("My cat is Mivo.")
    tiny.assert_same(model.load_memory(path).tensors, model.write("My cat is Mivo.").tensors)
    saved, later = path.read_bytes(), Conversation(model, path, **SHORT)
    for number in range(50):
        later.say(f"What is {number} plus 2?")
    assert path.read_bytes() == saved
    assert 0 < len(later.history) < 100  # it went on past the window


def test_the_first_fact_is_written_before_it_is_answered(model):
    assert Conversation(model, **SHORT).say(TURNS[0]) == model.generate(TURNS[0], model.write(TURNS[0]), **SHORT)
    assert Conversation(model, **SHORT).say(TURNS[0]) != model.generate(TURNS[0], **SHORT)


@pytest.mark.parametrize("regime", ["state", "paper"])
def test_interleaved_conversations_equal_separate_ones(model, regime):
    def new():
        return Conversation(model, regime=regime, **SHORT)

    alone, first, second = new(), new(), new()
    replies = [alone.say(turn) for turn in TURNS]
    assert [(first.say(turn), second.say(turn[::-1]))[0] for turn in TURNS] == replies
    tiny.assert_same(first.memory.tensors, alone.memory.tensors)


@pytest.mark.parametrize("writes", ["tsw", "ssw"])
@pytest.mark.parametrize("rewrites_history", [False, True])
def test_the_papers_regime_writes_every_token_once(writes, rewrites_history, tmp_path, monkeypatch):
    backbone = tiny.build_backbone(tmp_path)
    if rewrites_history:  # as Qwen3's template does: only the last reply gets a thinking block
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template = tokenizer.chat_template.replace("assistant\\n", "assistant\\n<think></think>")
        tokenizer.save_pretrained(backbone)
    model, fed, feed = tiny.active(backbone, **tiny.PAPER, writes=writes), [], Stream.feed
    monkeypatch.setattr(Stream, "feed", lambda self, ids, *a, **k: fed.append(ids) or feed(self, ids, *a, **k))
    conversation = Conversation(model, regime="paper", **SHORT)
    replies = [conversation.say(turn) for turn in TURNS]
    ids, header = torch.cat(fed, dim=1), "<|im_start|>assistant\n" + "<think></think>" * rewrites_history
    expected = [
        f"<|im_start|>user\n{t}<|im_end|>\n{header}{r}<|im_end|>\n" for t, r in zip(TURNS, replies, strict=True)
    ]
    chat = model.backbone.chat
    assert chat.decode(ids[0]) == chat.decode(chat.tokenizer.encode("".join(expected)))
    assert conversation.memory.tokens == ids.shape[1]
    torch.testing.assert_close(conversation.memory.tensors["states"], model.write(ids).tensors["states"])


def test_the_models_replies_stay_out_of_the_recall_state_in_the_papers_regime(model):
    conversation = Conversation(model, regime="paper", **SHORT)
    conversation.say(TURNS[0])
    assert torch.equal(conversation.memory.tensors["recall.links"], model.write(TURNS[0]).tensors["recall.links"])


@pytest.mark.parametrize("regime", ["state", "paper"])
def test_an_interrupted_turn_is_dropped(model, regime, tmp_path):
    def interrupt(text):
        raise KeyboardInterrupt

    conversation = Conversation(model, path := tmp_path / "state.pt", regime=regime, **SHORT)
    conversation.say(TURNS[0])
    saved, history, memory = path.read_bytes(), conversation.history, conversation.memory
    with pytest.raises(KeyboardInterrupt):
        conversation.say(TURNS[2], interrupt)
    assert (path.read_bytes(), conversation.history, conversation.memory) == (saved, history, memory)
    conversation.say(TURNS[2])
    assert conversation.memory.tensors["recall.fill"][0, 0] == 2


@pytest.mark.parametrize("regime", ["state", "paper"])
def test_read_only_changes_nothing_and_clear_keeps_the_memory(model, regime, tmp_path):
    model.write(TURNS[0]).save(path := tmp_path / "state.pt")
    saved, conversation = path.read_bytes(), Conversation(model, path, read_only=True, regime=regime, **SHORT)
    first = conversation.say(TURNS[2])
    conversation.say(TURNS[1])
    conversation.clear()
    assert (
        conversation.say(TURNS[2]) == first == model.generate(TURNS[2], model.load_memory(path), regime=regime, **SHORT)
    )
    assert path.read_bytes() == saved


def test_a_turn_longer_than_the_window_is_an_error_that_loses_nothing(model):
    conversation = Conversation(model, **SHORT)
    conversation.say(TURNS[0])
    with pytest.raises(memtool.MemtoolError, match="window"):
        conversation.say("x" * 600)
    assert len(conversation.history) == 2
