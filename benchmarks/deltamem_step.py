"""A δ-mem training step against the same two passes, forward and backward, with a rank-8 PEFT LoRA on q and o."""

from functools import partial

import peft
import torch
from common import deltamem, parser, peak_bytes, race, random_backbone, random_ids, twin
from torch.nn import functional as F

from memtool.deltamem.objective import Dialogue, Example
from memtool.deltamem.windows import token_windows

options = parser(__doc__)
options.add_argument("--written", type=int, default=4096)
options.add_argument("--read", type=int, default=256)
options.add_argument("--only-default", action="store_true", help="just take a step with the default adapter")
arguments = options.parse_args()
backbone = random_backbone(arguments)


def with_optimiser(parameters, loss):
    optimiser = torch.optim.AdamW([each for each in parameters if each.requires_grad], lr=1e-5)

    def step(written=arguments.written):
        optimiser.zero_grad()
        loss(random_ids(backbone, written), random_ids(backbone, arguments.read + 1)).backward()
        optimiser.step()

    return step


def lora_loss(model, context, dialogue):
    first = model.model(context, use_cache=False).last_hidden_state.float().mean()  # makes this pass run backward too
    return first + F.cross_entropy(model(dialogue[:, :-1], use_cache=False).logits[0].float(), dialogue[0, 1:])


def deltamem_step(checkpointing=False, **settings):
    model = deltamem(backbone, **settings)

    def loss(context, dialogue):
        windows, ids = (
            token_windows(backbone.chat, context[0].tolist(), model.config.write_window),
            dialogue[0].tolist(),
        )
        return model.loss([Example(list(windows), [Dialogue(ids[:-1], ids[1:])], False)], [0], checkpointing).total

    return with_optimiser(model.network.parameters(), loss)


steps = {"default": deltamem_step()}
if not arguments.only_default:
    lora = peft.get_peft_model(twin(backbone).model, peft.LoraConfig(r=8, target_modules=["q_proj", "o_proj"]))
    steps |= {
        "LoRA": with_optimiser(lora.parameters(), partial(lora_loss, lora.base_model.model)),
        "paper": deltamem_step(recall_head=False),
    }
    for step in steps.values():
        step(arguments.written if backbone.device.type == "cuda" else 64)
times = race(steps, arguments.repeats)
print(f"{arguments.written} tokens written, {arguments.read} read")
for name, taken in times.items():
    print(f"{name:>8}: {taken:.3f} s" + (f", {taken / times['LoRA']:.2f}× LoRA" if "LoRA" in times else ""), flush=True)
if not arguments.only_default:
    plain, saved = peak_bytes(steps["paper"]), peak_bytes(deltamem_step(checkpointing=True, recall_head=False))
    print(f"paper, activations: {plain / 1e9:.2f} GB, checkpointed {saved / 1e9:.2f} GB ({plain / saved:.1f}× less)")
