"""A MemDLM training step against the direct procedure, and decoding against one token a step with no cache.

    python -m benchmarks.memdlm_step [--shape S] [--tokens N...] [--decode PROMPT REPLY] [--memory]

The step is one example, a fifth of it reply, forward and backward, on the same masks and weights. The direct procedure
is tests/memdlm/direct.py. Ours also computes the loss before adaptation, which that one does not.
"""

from dataclasses import replace

import torch

from benchmarks import common
from memtool.backbones.diffusion import DiffusionBackbone
from memtool.backbones.diffusion_attention import ATTENTION
from memtool.backbones.diffusion_families import Family
from memtool.memdlm.bilevel import InnerLoop, outer_losses
from memtool.memdlm.config import DiffusionDecoding, MemDLMConfig
from memtool.memdlm.model import MemDLM
from memtool.memdlm.noising import draw_anchor, draw_stages
from tests.memdlm.direct import Direct

MASK_ID = 299
_EXPERTS = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 1024, "norm_topk_prob": False}


def contenders(arguments):
    backbone = common.random_backbone(
        arguments, is_causal=False, use_cache=False, **_EXPERTS if arguments.shape == "llada-moe" else {}
    )
    native = common.twin(backbone).model
    backbone.model.set_attn_implementation(ATTENTION)
    family = Family(native.config.model_type, adapts_router=arguments.shape == "llada-moe")
    model = MemDLM(
        DiffusionBackbone(backbone.checkpoint, backbone.model, backbone.chat, family, MASK_ID), MemDLMConfig()
    )
    with torch.no_grad():  # with B at zero, A would have no gradient to compare
        for name, tensor in model.weights.items():
            if name.endswith(".B"):
                tensor.normal_(std=0.002)
    return model, Direct(model, native)


def step(model, direct, tokens, arguments):
    generator, tensors, found = torch.Generator().manual_seed(0), model.adapter_tensors(), {}
    ids, reply = common.random_ids(model.backbone, tokens)[0].cpu(), torch.arange(tokens) >= tokens * 4 // 5
    sample = draw_stages(draw_anchor(ids, reply, 0.5, generator), model.config, generator)
    weights, inner = model.fast.fresh(generator, model.backbone.device), InnerLoop(model.config, model.fast, True)

    def ours():
        loss = outer_losses(model.denoiser, inner, [sample], [weights], [1.0])[0]
        found["ours"] = dict(zip(tensors, torch.autograd.grad(loss, list(tensors.values())), strict=True))

    def theirs():
        found["direct"] = direct.gradients(direct.loss(sample, weights))

    runs = {"direct": theirs, "ours": ours}
    if model.backbone.device.type == "cuda" or tokens < 256:
        common.race(runs, 1)
    if tokens < 256:
        return
    times = common.race(runs, arguments.repeats)
    pair = [torch.cat([found[name][key].flatten() for key in found["direct"]]) for name in runs]
    line = f"step, {tokens} tokens: direct {times['direct']:.2f} s, ours {times['ours']:.2f} s"
    difference = (pair[0] - pair[1]).norm() / pair[0].norm()
    line += f", {times['direct'] / times['ours']:.2f}x; gradients differ by {difference:.1e}"
    if arguments.memory:
        line += "; peak " + ", ".join(f"{name} {common.peak_bytes(run) / 1e9:.1f} GB" for name, run in runs.items())
    print(line, flush=True)


def decoding(model, prompt, reply, repeats):
    """Random weights are never confident, so this is the gain from the cache alone."""
    ids, ours = common.random_ids(model.backbone, prompt).tolist(), DiffusionDecoding(max_new_tokens=reply)
    options = {"plain": replace(ours, prefix_cache="never", threshold=1.0), "ours": ours}
    with torch.no_grad():
        runs = {name: lambda own=own: model._generate(ids, [{}], own, None) for name, own in options.items()}
        times = common.race(runs, repeats)
    ratio = times["plain"] / times["ours"]
    print(f"{reply} tokens after {prompt}: plain {times['plain']:.1f} s, ours {times['ours']:.1f} s, {ratio:.1f}x")


def main():
    parser = common.parser(__doc__)
    parser.set_defaults(shape="llada-moe" if torch.cuda.is_available() else "smollm2-135m")
    parser.add_argument("--tokens", type=int, nargs="*", default=[1024, 4096])
    parser.add_argument("--decode", type=int, nargs=2, metavar=("PROMPT", "REPLY"))
    parser.add_argument("--memory", action="store_true", help="also measure peak memory beside the weights")
    arguments = parser.parse_args()
    model, direct = contenders(arguments)
    for tokens in [64, *arguments.tokens]:  # the first only warms up
        step(model, direct, tokens, arguments)
    if arguments.decode:
        decoding(model, *arguments.decode, repeats=1)


if __name__ == "__main__":
    main()
