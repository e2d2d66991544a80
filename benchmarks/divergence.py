"""How far a memory moves the backbone on prompts that have nothing to do with it.

    python -m benchmarks.divergence ADAPTER NOTES PROMPTS [--limit N]

NOTES and PROMPTS are data files. The contexts of the first make one memory; of the second, each row's first exchange
is used. The figure is KL(backbone ‖ with the memory), in nats a token, along the first tokens of its reply.
"""

import argparse

import torch
from torch.nn import functional as F

import memtool
from memtool.data.episodes import Message
from memtool.data.reader import read_episodes

REPLY_TOKENS, LONGEST_PROMPT = 16, 400


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "adapter", "notes", "prompts":
        parser.add_argument(name)
    parser.add_argument("--limit", type=int, default=100)
    arguments = parser.parse_args()
    model = memtool.load(arguments.adapter)
    chat, divergences = model.backbone.chat, []
    memory = model.write([message for episode in read_episodes([arguments.notes])[0] for message in episode.context])
    turns = (episode.dialogues[0] for episode in read_episodes([arguments.prompts])[0])
    for asked, reply in [turn for turn in turns if len(turn) == 2 and len(turn[0].content) <= LONGEST_PROMPT][
        : arguments.limit
    ]:
        prompt = chat.prompt([Message("user", asked.content)])
        ids = torch.tensor([prompt + chat.plain(reply.content)[: REPLY_TOKENS - 1]], device=model.backbone.device)
        bare, ours = (
            each[0, len(prompt) - 1 :].log_softmax(-1)
            for each in (model.backbone.model(ids).logits.float(), model.logits(ids, memory))
        )
        divergences.append(float(F.kl_div(ours, bare, reduction="batchmean", log_target=True)))
    same = sum(each < 1e-6 for each in divergences)
    print(f"{len(divergences)} prompts: mean KL {sum(divergences) / len(divergences):.4f}; zero for {same}")


if __name__ == "__main__":
    main()
