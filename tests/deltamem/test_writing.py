import pytest
import torch

import memtool
from memtool.data.episodes import Message
from memtool.deltamem.layer import DeltaLayer
from memtool.deltamem.recall import state
from memtool.deltamem.recall.state import CODE_WIDTH, Writer, codes, readout, state_shapes
from memtool.deltamem.statements import statements
from memtool.deltamem.windows import for_recall, sentence_numbers
from tests import tiny

MESSAGES = [
    {"role": "user", "content": "I am Ann."},
    {"role": "assistant", "content": "Hello!"},
    {"role": "user", "content": "Bye"},
]


def test_three_messages_make_three_writes_however_the_calls_are_split(backbone):
    model = tiny.active(backbone, **tiny.PAPER, writes="ssw")
    whole, split = model.write(MESSAGES), model.write(MESSAGES[1:], model.write(MESSAGES[:1]))
    assert whole.tensors["gates"][:, 1].tolist() == split.tensors["gates"][:, 1].tolist() == [3, 3, 3]
    # The first layer's input does not depend on earlier calls, so there the states agree too.
    torch.testing.assert_close(whole.tensors["states"][0], split.tensors["states"][0])
    assert torch.linalg.matrix_rank(model.write(MESSAGES[:1]).tensors["states"][0, 0]) == 1


def test_a_message_longer_than_a_window_is_still_one_write(backbone):
    model = tiny.active(backbone, **tiny.PAPER, writes="ssw", write_window=16)
    assert model.write("word " * 30).tensors["gates"][0, 1] == 1


@pytest.mark.parametrize("repeated", [False, True])
def test_a_bf16_backbone_does_not_make_the_state_drift(repeated):
    torch.manual_seed(0)
    layer = DeltaLayer(64, {"o": 64}, 1, 8, 16.0)
    layer.start_as_in_paper({"o": torch.randn(64, 64)}, gate_bias=-8.0)  # 1 − β rounds to 1 in bf16
    x = torch.randn(1, 1 if repeated else 4096, 64).expand(1, 4096, 64) + 1
    exact, rough = (
        layer.write_tokens(x.to(dtype), torch.zeros(1, 1, 8, 8), torch.ones(1, 4096, dtype=torch.bool)).state
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert rough.dtype == torch.float32 and (rough - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("settings", [tiny.PAPER, {}])
def test_peak_memory_is_flat_from_8k_to_80k_tokens(backbone, settings):
    model = tiny.active(backbone, **settings, layers="2")

    def peak(tokens):
        ids = tiny.random_ids(tokens)
        with torch.profiler.profile(profile_memory=True) as profile:
            model.write(ids)
        changes = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        return torch.tensor([e.nbytes() for e in sorted(changes, key=lambda e: e.start_ns())]).cumsum(0).max()

    assert 0 < peak(80_000) < 1.1 * peak(8_000)


def test_a_long_text_is_written_whole_in_bounded_windows(backbone):
    model, lengths = tiny.active(backbone, write_window=100), []
    model.network.decoder.blocks[0].register_forward_pre_hook(lambda block, args: lengths.append(args[0].shape[1]))
    memory = model.write("The quick brown fox jumps. " * 100)
    assert max(lengths) <= 100 and sum(lengths) == memory.tokens > 2700
    assert memory.tensors["recall.counts"][ord("q")] == 100


def test_every_window_opens_with_the_templates_bos(tmp_path):
    backbone, tokenizer, firsts = tiny.build_backbone(tmp_path), tiny.tokenizer(bos_token="<|endoftext|>"), []
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    tokenizer.save_pretrained(backbone)
    model = tiny.active(backbone, write_window=50)
    model.network.decoder.trunk.embed_tokens.register_forward_pre_hook(
        lambda _, args: firsts.append(int(args[0][0, 0]))
    )
    assert model.write("word " * 50).tensors["recall.counts"][ord("w")] == 50
    assert len(firsts) > 4 and set(firsts) == {tokenizer.bos_token_id}


def test_an_overflow_is_named(backbone):
    model = tiny.active(backbone)
    model.backbone.model.model.layers[0].mlp.down_proj.weight.fill_(float("inf"))
    for overflow in lambda: model.write("Hello"), lambda: model.calibrate(0, lambda *_: None):
        with pytest.raises(memtool.MemtoolError, match="--dtype"):
            overflow()


def test_the_recall_state_takes_nothing_from_the_template_or_the_models_replies(backbone):
    counts = tiny.active(backbone).write(MESSAGES).tensors["recall.counts"]
    assert bytes(counts.nonzero()[:, 0].tolist()) == bytes(sorted(set(b"I am Ann.Bye")))


def test_it_says_how_much_it_holds_beside_a_control(backbone):
    model = tiny.active(backbone, recall_width=96)
    model.calibrate(0, lambda *_: None)
    (source,) = model.write("Zebra: 4417", model.write("other words", name="a"), name="b").sources[1:]
    assert source.held > 0.9 and source.held_before < 0.3


def written(tensors, ids, keys):
    writer, length = Writer(tensors), len(ids)
    writer.add(
        torch.tensor(ids), keys, torch.zeros(length, 1), torch.ones(length, dtype=torch.bool), torch.zeros(length)
    )
    return writer.finish()


def test_the_recall_state_reads_both_ways_and_prefers_the_newer_value():
    keys = torch.nn.functional.normalize(torch.randn(5, 256, generator=torch.Generator().manual_seed(0)), dim=-1)
    first = written({n: torch.zeros(s) for n, s in state_shapes(256, 50, 1).items()}, [10, 11, 12, 13], keys[:4])
    memory = readout(first)
    following, after, before = (memory.tokens[value > 0.3].tolist() for value in memory.scores(keys[1]))
    assert (following, after, before) == ([12], [12, 13], [10])
    memory = readout(written(first, [11, 40], keys[[1, 4]]))
    assert memory.tokens[memory.scores(keys[:3])[:, 0].argmax(-1)].tolist() == [11, 40, 13]


def test_a_full_state_does_not_shout_its_common_tokens():
    keys = torch.nn.functional.normalize(torch.randn(2, 64, generator=torch.Generator().manual_seed(0)), dim=-1)
    tensors = written(
        {n: torch.zeros(s) for n, s in state_shapes(64, 50, 1).items()}, [3, 4] * 2000, keys.repeat(2000, 1)
    )
    assert 0.9 < readout(tensors).scores(keys[0])[0, 1] < 1.6


def test_candidates_in_blocks_read_as_they_do_at_once(monkeypatch):
    keys = torch.nn.functional.normalize(torch.randn(30, 256, generator=torch.Generator().manual_seed(0)), dim=-1)
    tensors = written({n: torch.zeros(s) for n, s in state_shapes(256, 50, 1).items()}, [*range(30)], keys)
    whole = readout(tensors).decoder
    monkeypatch.setattr(state, "_CANDIDATE_BLOCK", 7)
    torch.testing.assert_close(readout(tensors).decoder, whole)
    assert state.Probes(keys[:-1], torch.arange(1, 30)).held_by(tensors) == 1


def test_token_codes_are_nearly_orthogonal():
    table = codes(torch.arange(0, 260_000, 131))
    assert (table @ table.T - torch.eye(len(table))).abs().max() < 6 / CODE_WIDTH**0.5


def test_a_file_as_people_save_it_writes_the_same(adapter):
    model = memtool.load(adapter)
    line = "The spare key to the garden shed has been moved to the small blue"
    clean = model.write(f"{line} box.\nNext line.")
    tiny.assert_same(model.write(f"\n{line}\r\nbox.\r\nNext line.\r\n").tensors, clean.tensors)
    assert for_recall(Message("user", f"{line}\n- item\n2. step")).content == f" {line}\n - item\n 2. step"


def test_sentences_end_at_stops_and_lines_but_not_in_numbers(adapter):
    chat = memtool.load(adapter).backbone.chat
    assert "".join(map(str, sentence_numbers(chat, chat.plain("a 1.5. b\nc")))) == "0000001112"


@pytest.mark.parametrize(
    ("said", "kept"),
    [
        ("My cat is called Mivo.", None),
        ("When I was young I lived in Lisbon", None),
        ("Will is my brother", None),
        ("What a day. Version 3.5 is out!", None),
        ("Can you remember that my PIN is 1234?", None),
        ("See https://example.org/?q=1 for more", None),
        ("My cat is Mivo. What is a good toy?", "My cat is Mivo."),
        ("My cat is called Mivo, what should I feed her?", "My cat is called Mivo."),
        ("I just moved to Lisbon, any tips?", "I just moved to Lisbon."),
        ("Remember my PIN is 4417, ok?", None),
        ("Can you remember my PIN is 4417?", None),
        ("When leaving the gate code is 4417", None),
        ("Is Dr. Quinn my dentist?", ""),
        ("Do you remember my PIN?", ""),
        ("If the heating fails, what do I press?", ""),
        ("Quick question: who is Ann, again?", ""),
        ("What is my cat called?!", ""),
        ("what is my cat called", ""),
        ("do I have a cat", ""),
        ("Please tell me my cat's name.", ""),
        ("我的猫叫什么？", ""),
    ],
)
def test_questions_are_not_facts(said, kept):
    assert statements(said) == (said if kept is None else kept)
