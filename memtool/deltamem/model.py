"""δ-mem behind the shared protocol."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor

from memtool.adapter import Adapter
from memtool.backbones.decoders import Decoder, empty_decoder, load_decoder
from memtool.backbones.loading import Backbone, Checkpoint
from memtool.data.chat_format import IGNORE
from memtool.data.episodes import Episode, Message, Messages, exchange
from memtool.data.generated.episodes import make_episode
from memtool.data.generated.facts import unrelated_prompt
from memtool.deltamem import objective, windows
from memtool.deltamem.calibration import calibrate
from memtool.deltamem.config import DeltaMemConfig, DeltaMemDecoding
from memtool.deltamem.decoding import decode
from memtool.deltamem.network import GATES, STATES, Network, padded
from memtool.deltamem.objective import Dialogue, Example
from memtool.deltamem.reader import DeltaMemReader
from memtool.deltamem.released import import_released
from memtool.deltamem.statements import statements
from memtool.deltamem.stream import Stream
from memtool.errors import MemtoolError
from memtool.memory import Memory, Source
from memtool.model import Loss, Memories, MemoryModel, OnText, Tuning, Turn, Written
from memtool.progress import Progress
from memtool.reading import Reading
from memtool.settings import Loading
from memtool.tensors import Tensors

CHAT = "chat"  # the source under which turns are written
_OWN_REPLY_TOKENS, _OWN_REPLY_BATCH = 28, 96


class DeltaMem(MemoryModel):
    stream_is_final = True

    def __init__(self, backbone: Backbone, config: DeltaMemConfig) -> None:
        super().__init__(backbone, config)
        self.network = Network(backbone.model, backbone.chat, config)

    @classmethod
    def load_backbone(cls, checkpoint: Checkpoint, loading: Loading) -> Backbone:
        return load_decoder(checkpoint, loading)

    @classmethod
    def import_released(cls, folder: Path, location: str) -> Adapter:
        return import_released(folder, location)

    @classmethod
    def training_bytes(cls, checkpoint: Checkpoint, config: Any, training: Any, element_size: int) -> tuple[int, int]:
        model = empty_decoder(checkpoint)
        decoder = Decoder(model)
        adapted = config.layer_numbers(len(decoder.blocks))
        # A block keeps some 20 vectors a token for its backward pass, and an episode has 200 tokens or more.
        vectors = (len(decoder.blocks) - adapted[0]) * (1 if training.gradient_checkpointing else 20)
        tokens = 200 * (training.micro_batch_size or 1)
        return model.num_parameters(), tokens * (vectors * decoder.width * element_size + 4 * decoder.config.vocab_size)

    def adapter_tensors(self) -> Tensors:
        return self.network.state_dict(keep_vars=True)

    def memory_shapes(self) -> dict[str, tuple[int, ...]]:
        return self.network.memory_shapes()

    def describe(self) -> dict[str, str]:
        config, network, numbers = self.config, self.network, list(map(int, self.network.layers))
        consecutive = len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1
        listed = f"{numbers[0]} to {numbers[-1]}" if consecutive else ", ".join(map(str, numbers))
        lines = {
            "Hooks": f"{', '.join(config.steer)} of attention in layers {listed} (of {len(network.decoder.blocks)})",
            "State (OSAM)": f"{config.state_heads} × {config.rank} × {config.rank} a layer, {config.writes.upper()}",
        }
        if network.recall:
            lines["Recall head"] = (
                f"keys {network.recall.width} wide, from layers {', '.join(map(str, network.tapped))}"
            )
        return lines

    @classmethod
    def survey(cls, adapter: Adapter, tensors: Tensors) -> list[tuple[str, Tensor, str]]:
        """A state fades by 1 − β at each write, so the mean β of its writes gives its half-life."""
        numbers = sorted(int(name.split(".")[1]) for name in adapter.tensors if name.endswith(".beta_bias"))
        unit, rows = "messages" if adapter.settings["writes"] == "ssw" else "tokens", []
        for number, state, (total, writes) in zip(numbers, tensors[STATES], tensors[GATES], strict=True):
            horizon = f"halves in {-math.log(2) / torch.log1p(-total / writes):,.1f} {unit}" if writes else ""
            rows.append((f"OSAM, layer {number}", state.flatten().abs(), horizon))
        if "recall.state" in tensors:
            rows.append(("Recall head", tensors["recall.state"].norm(dim=1), "does not fade; blurs as it fills"))
        return rows

    # Writing

    def _tokens(self, messages: Messages) -> windows.Window:
        turns = windows.as_turns(messages)
        return windows.message_tokens(
            self.backbone.chat, [*map(windows.for_recall, turns)] if self.network.recall else turns
        )

    @property
    def _window_limit(self) -> int:
        return min(self.config.write_window, self.backbone.context_window)

    def _windows(self, whole: windows.Window) -> list[windows.Window]:
        return list(windows.cut(whole, self._window_limit, self.backbone.chat.bos_id))

    @torch.no_grad()
    def _write(self, content: Messages | Tensor, tensors: Tensors, progress: Progress) -> Written:
        if isinstance(content, Tensor):
            cut = list(windows.token_windows(self.backbone.chat, content[0].tolist(), self._window_limit))
        else:
            cut = self._windows(self._tokens(content))
        total = sum(map(len, cut))

        def steps() -> Iterator[list[windows.Window]]:
            done = 0
            for window in cut:
                progress("Writing", done, total)
                yield [window]
                done += len(window)
            progress("Writing", total, total)

        (after,), _, probes = self.network.write(steps(), [tensors])
        if not probes:
            return Written(after, total, None, None)
        return Written(after, total, probes[0].held_by(after), probes[0].held_by(tensors))

    # Reading

    def _logits(self, ids: Tensor, mask: Tensor, memories: list[Tensors]) -> Tensor:
        return Stream(self.network, memories, cached=False).feed(ids, None if mask.all() else mask, keep=ids.shape[1])

    @torch.no_grad()
    def logits_while_writing(self, input_ids: Tensor, memory: Memories = None) -> Tensor:
        """As `logits`, but in the paper's regime: each token also reads what the tokens before it wrote."""
        ids = self._token_ids(input_ids)
        self._check_length(ids.shape[1])
        ends = None
        if self.config.writes == "ssw":
            ends = padded([self.backbone.chat.message_ends(row) for row in ids.tolist()], ids.device)
        stream = Stream(self.network, self._per_row(memory, len(ids)), cached=False)
        return stream.feed(ids, write=True, ends=ends, keep=ids.shape[1])

    def _generate(
        self, prompts: list[list[int]], memories: list[Tensors], decoding: Any, on_text: OnText | None
    ) -> list[list[int]]:
        budgets = [min(decoding.max_new_tokens, self.backbone.context_window - len(prompt)) for prompt in prompts]
        return decode(Stream(self.network, memories), prompts, budgets, decoding, self._texts_to(on_text))

    def reader(self, reading: Reading) -> DeltaMemReader:
        return DeltaMemReader(self.network, self._per_row, reading)

    def _texts_to(self, on_text: OnText | None) -> Callable[[list[int]], None] | None:
        # Decoding the whole reply keeps its spaces; a character whose bytes are not all there yet is held back.
        return on_text and (lambda ids: on_text(self.backbone.chat.decode(ids).rstrip("\ufffd")))

    @torch.no_grad()
    def converse(
        self,
        history: Sequence[Message],
        memory: Memory,
        *,
        carry: Any = None,
        remember: bool = True,
        on_text: OnText | None = None,
        **decoding: Any,
    ) -> Turn:
        """The carry is the stream. Turns are appended to it and never rendered again, so none is written twice."""
        options, chat, given = DeltaMemDecoding.of(decoding), self.backbone.chat, self.checked(memory)
        in_paper, said = options.regime == "paper", history[-1].content
        if in_paper and options.beams > 1:
            raise MemtoolError("A chat in the paper's regime writes one reply as it goes, so it cannot search beams.")
        self._check_length(len(chat.prompt(history[-1:])))  # before the time is spent on writing it

        # Written first, so that the very first fact is already answered by a model that has a memory.
        fact = statements(said) if remember and (self.network.recall or not in_paper) else ""
        memory = self.write(fact, given, name=CHAT) if fact else memory
        tensors = (memory if fact else given).tensors | ({STATES: given.tensors[STATES]} if in_paper else {})
        if carry and (resting := self.network.resting([tensors])) is not None and not carry.resting.equal(resting):
            carry = None  # the layers were silent until now, and training never showed them a history read that way
        stream: Stream = carry or Stream(self.network, [tensors])
        if carry and (remember or not in_paper):  # a read-only chat in the paper's regime keeps its own states
            stream.use([tensors])
        if not carry and (earlier := chat.dialogue(history[:-1])[0]):
            stream.feed_rows([earlier + chat.reply_footer[1:]])  # these turns were written when they were new
        start = len(stream)
        prompt = chat.follow_up(said) if start else chat.prompt(history)
        needed = start + len(prompt) + len(chat.reply_footer)
        self._check_length(needed + 1)
        budget = min(options.max_new_tokens, self.backbone.context_window - needed)
        (reply,) = decode(stream, [prompt], [budget], options, self._texts_to(on_text))
        if options.beams == 1:
            stream.feed_rows([reply[budget - 1 :] + chat.reply_footer], write=in_paper)
        if remember and in_paper:
            tensors = tensors | {STATES: torch.stack(stream.states, dim=1)[0]}
            memory = given.after(Source(CHAT, len(stream) - start), tensors)
        return Turn(chat.decode(reply), memory, stream if options.beams == 1 else None)

    # Training

    def tunings(self) -> dict[str, Tuning]:
        return self.network.tunings

    def calibrate(self, seed: int, progress: Progress) -> None:
        if self.network.recall:
            calibrate(self.network, self._empty_tensors(), seed, progress)

    @torch.no_grad()
    def builtin_episodes(self, count: int, seed: int, progress: Progress) -> list[Episode]:
        """With an empty memory the adapter is silent, so unrelated prompts get the backbone's own replies."""
        rng, chat = Random(seed), self.backbone.chat
        prompts = list(dict.fromkeys(unrelated_prompt(rng) for _ in range(count)))[: max(count // 2, 1)][:1024]
        options, replies = DeltaMemDecoding(max_new_tokens=_OWN_REPLY_TOKENS), []
        for start in range(0, len(prompts), _OWN_REPLY_BATCH):
            progress("Making episodes", start, len(prompts))
            rows = [chat.prompt([Message("user", prompt)]) for prompt in prompts[start : start + _OWN_REPLY_BATCH]]
            replies += self._generate(rows, [self._empty_tensors()] * len(rows), options, None)
        progress("Making episodes", len(prompts), len(prompts))
        unrelated = [exchange(prompt, chat.decode(reply)) for prompt, reply in zip(prompts, replies, strict=True)]
        cut_short = frozenset(chat.decode(reply) for reply in replies if len(reply) == _OWN_REPLY_TOKENS)
        return [make_episode(rng, unrelated, cut_short) for _ in range(count)]

    def encode(self, episode: Episode) -> Example | str:
        context = tuple(message for message in episode.context if message.content.strip())
        if not context:
            return "nothing to write"
        whole, room = self._tokens(context), self.config.max_context_tokens
        clipped = len(whole) > room
        if clipped and self.backbone.chat.bos_id is not None:
            room = max(room - 1, 1)  # the first window gets it back
        limit, dialogues = min(self.config.max_dialogue_tokens, self.backbone.context_window), []
        for messages in episode.dialogues:
            ids, labels = self.backbone.chat.dialogue(messages, episode.cut_short)
            clipped |= len(ids) > limit
            if any(label != IGNORE for label in labels[:limit]):
                dialogues.append(Dialogue(ids[:limit][:-1], labels[1:limit]))
        return (
            Example(self._windows(whole[-room:]), dialogues, clipped)
            if dialogues
            else f"no answer within {limit} tokens"
        )

    def loss(self, examples: Sequence[Example], seeds: Sequence[int], checkpointing: bool) -> Loss:
        memories, mean_gate, _ = objective.write_contexts(self.network, examples, self._empty_tensors(), checkpointing)
        answers = objective.answer_loss(self.network, examples, memories, checkpointing)
        weights = torch.tensor([example.label_count for example in examples], device=mean_gate.device)
        penalty = self.config.gate_penalty * (weights * (mean_gate - objective.TARGET_GATE) ** 2).sum()
        return Loss(answers + penalty, {"mean_gate": (weights * mean_gate).sum().detach()})

    @torch.no_grad()
    def validation_losses(self, examples: Sequence[Example], others: Sequence[Example]) -> dict[str, Tensor]:
        losses = {}
        for label, written in ("right memory", examples), ("wrong memory", others):
            memories = objective.write_contexts(self.network, written, self._empty_tensors(), False).memories
            losses[label] = objective.answer_loss(self.network, examples, memories, False)
        return losses
