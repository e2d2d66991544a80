import gc
import weakref

import pytest
import torch
from torch.nn import functional as F

from memtool.data.episodes import Episode, Message, exchange
from tests import tiny

EPISODES = [
    Episode((Message("user", "Ann has 3 cats. " * 4),), (exchange("How many?", "3!"), exchange("How so?", "Ann") * 2)),
    Episode(
        (Message("user", "Bo"), Message("assistant", "Hi")),
        (exchange("Who is it, then?", "It is Bo."), exchange("Who?", "Bo")),
    ),
]
KINDS = [{}, {"steer_writes": True}, tiny.PAPER, tiny.PAPER | {"writes": "ssw"}, tiny.PAPER | {"writes": "msw"}]


def gradients(model, batches, checkpointing=False):
    model.network.zero_grad()
    for batch in batches:
        model.loss([model.encode(episode) for episode in batch], [0] * len(batch), checkpointing).total.backward()
    return {name: tensor.grad.clone() for name, tensor in model.network.named_parameters() if tensor.grad is not None}


@pytest.mark.parametrize("settings", KINDS)
def test_gradients_depend_neither_on_checkpointing_nor_on_batch_mates(backbone, settings):
    model = tiny.active(backbone, **settings, write_window=40)
    together = gradients(model, [EPISODES])
    tiny.assert_same(gradients(model, [EPISODES], checkpointing=True), together, 1e-6)
    tiny.assert_same(gradients(model, [EPISODES[:1], EPISODES[1:]]), together, 2e-4)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize("settings", [{}, tiny.PAPER])
def test_the_loss_is_that_of_writing_and_then_reading_each_dialogue_alone(settings, family, tmp_path):
    model, episode = tiny.active(tiny.build_backbone(tmp_path, family), **settings, gate_penalty=0), EPISODES[0]
    memory, expected = model.write(episode.context), 0
    for dialogue in episode.dialogues:
        ids, labels = map(torch.tensor, model.backbone.chat.dialogue(dialogue))
        expected += F.cross_entropy(model.logits(ids, memory)[0, :-1], labels[1:], reduction="sum")
    torch.testing.assert_close(model.loss([model.encode(episode)], [0], False).total, expected)


def test_the_gate_penalty_is_the_papers(backbone):
    losses = []
    for weight in 0, 10:
        model = tiny.active(backbone, **tiny.PAPER, gate_penalty=weight)
        for layer in model.network.layers.values():
            layer.qkvb.data[24:], layer.beta_bias.data[:] = 0, 0
        example = model.encode(EPISODES[1])
        losses.append(model.loss([example], [0], False).total.item() / example.label_count)
    assert losses[1] - losses[0] == pytest.approx(10 * (0.5 - 0.05) ** 2, abs=1e-4)


def test_an_unsteered_write_needs_no_backward_pass_through_the_backbone(backbone):
    model, tracked = tiny.active(backbone), []
    model.network.decoder.trunk.norm.register_forward_hook(lambda *call: tracked.append(call[2].requires_grad))
    model.loss([model.encode(EPISODES[1])], [0], False)
    assert tracked == [False, True]


def test_a_checkpointed_step_frees_its_activations(backbone):
    model, outputs = tiny.active(backbone, **tiny.PAPER), []
    model.network.decoder.blocks[1].register_forward_hook(lambda *call: outputs.append(weakref.ref(call[2])))
    gradients(model, [EPISODES], checkpointing=True)
    gc.collect()
    assert outputs and not any(output() is not None for output in outputs)


def test_long_episodes_are_clipped_and_say_so(backbone):
    model = tiny.active(backbone, max_context_tokens=30, max_dialogue_tokens=36, write_window=30)
    example = model.encode(EPISODES[0])
    assert example.clipped and [len(window) for window in example.passes.windows] == [30]
    assert model.encode(Episode(EPISODES[0].context, (exchange("x" * 40, "y"),))) == "no answer within 36 tokens"
