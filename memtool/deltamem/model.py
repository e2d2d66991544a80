"""δ-mem behind the shared protocol."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from memtool.adapter import Adapter
from memtool.backbones.decoders import Decoder, empty_decoder, load_decoder
from memtool.backbones.loading import Backbone, Checkpoint
from memtool.data.episodes import Episode, Message, Messages
from memtool.deltamem import windows
from memtool.deltamem.config import DeltaMemConfig, DeltaMemDecoding
from memtool.deltamem.decoding import decode, recalled_or
from memtool.deltamem.learning import Example, Learning
from memtool.deltamem.network import GATES, STATES, Network
from memtool.deltamem.reader import DeltaMemReader
from memtool.deltamem.recall import state
from memtool.deltamem.released import import_released
from memtool.deltamem.statements import statements
from memtool.deltamem.stream import Stream
from memtool.errors import MemtoolError
from memtool.memory import Memory, Source
from memtool.model import Loss, Memories, MemoryModel, OnText, Tuning, Turn, Written
from memtool.progress import Progress
from memtool.reading import Reading
from memtool.settings import Loading
from memtool.tensors import Layout, Tensors, padded

CHAT = "chat"  # the source under which turns are written


class DeltaMem(MemoryModel):
    stream_is_final = True

    def __init__(self, backbone: Backbone, config: DeltaMemConfig) -> None:
        super().__init__(backbone, config)
        self.network = Network(
            backbone.model, backbone.chat, config, min(self.config.write_window, backbone.context_window)
        )
        self.recall, self.learning = self.network.recall, Learning(self.network, backbone.context_window)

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

    def host_layout(self) -> Layout:
        return state.layout(self.config.recall_tokens, self.network.decoder.config.vocab_size) if self.recall else {}

    def describe(self) -> dict[str, str]:
        config, network, numbers = self.config, self.network, list(map(int, self.network.layers))
        consecutive = len(numbers) > 2 and numbers[-1] - numbers[0] == len(numbers) - 1
        listed = f"{numbers[0]} to {numbers[-1]}" if consecutive else ", ".join(map(str, numbers))
        lines = {
            "Hooks": f"{', '.join(config.steer)} of attention in layers {listed} (of {len(network.decoder.blocks)})",
            "State (OSAM)": f"{config.state_heads} × {config.rank} × {config.rank} a layer, {config.writes.upper()}",
        }
        if self.recall:
            tapped = ", ".join(map(str, self.recall.features.tapped))
            lines["Recall head"] = f"room for {config.recall_tokens:,} tokens, read from layers {tapped}"
        return lines

    @classmethod
    def survey(cls, adapter: Adapter, tensors: Tensors) -> list[tuple[str, Tensor, str]]:
        """A state fades by 1 − β at each write, so the mean β of its writes gives its half-life."""
        numbers = sorted(int(name.split(".")[1]) for name in adapter.tensors if name.endswith(".beta_bias"))
        unit, rows = "messages" if adapter.settings["writes"] == "ssw" else "tokens", []
        for number, osam, (total, writes) in zip(numbers, tensors[STATES], tensors[GATES], strict=True):
            if writes:
                horizon = f"halves in {-math.log(2) / torch.log1p(-total / writes):,.1f} {unit}"
                rows.append((f"OSAM, layer {number}", osam.flatten().abs(), horizon))
        if state.FILL in tensors:
            fill = tensors[state.FILL][:, 1].float()
            rows.append(("Recall head", fill, f"{fill.sum():,.0f} of {adapter.settings['recall_tokens']:,} tokens"))
        return rows

    # Writing

    @torch.no_grad()
    def _write(self, content: Messages | Tensor, tensors: Tensors, progress: Progress) -> Written:
        if not self.recall:
            return self._write_layers(content, tensors, progress)
        tokens = content.shape[1] if isinstance(content, Tensor) else 0
        if not self.network.is_silent():
            tensors = tensors | self._write_layers(content, tensors, progress).tensors
        if isinstance(content, Tensor):
            content = (Message("user", self.backbone.chat.decode(content[0].tolist())),)
        head = self.recall.write(content, tensors, progress)
        return head._replace(tensors=tensors | head.tensors, tokens=tokens or head.tokens)

    def _write_layers(self, content: Messages | Tensor, tensors: Tensors, progress: Progress) -> Written:
        chat, limit = self.backbone.chat, self.network.window
        if isinstance(content, Tensor):
            cut = list(windows.token_windows(chat, content[0].tolist(), limit))
        else:
            cut = list(windows.cut(windows.message_tokens(chat, windows.as_turns(content)), limit, chat.bos_id))
        total = sum(map(len, cut))

        def steps() -> Iterator[list[windows.Window]]:
            done = 0
            for window in cut:
                progress("Writing", done, total)
                yield [window]
                done += len(window)
            progress("Writing", total, total)

        return Written(self.network.write(steps(), [tensors]).memories[0], total, None, None)

    # Reading

    def _logits(self, ids: Tensor, mask: Tensor, memories: list[Tensors]) -> Tensor:
        logits = Stream(self.network, memories, cached=False).feed(ids, None if mask.all() else mask, keep=ids.shape[1])
        return self.recall.raise_replies(ids, mask, memories, logits) if self.recall else logits

    @torch.no_grad()
    def logits_while_writing(self, input_ids: Tensor, memory: Memories = None) -> Tensor:
        """As `logits`, but in the paper's regime: each token also reads what the tokens before it wrote."""
        ids = self._token_ids(input_ids)
        self._check_length(ids.shape[1])
        ends = None
        if self.config.writes == "ssw":
            ends = padded([self.backbone.chat.message_ends(row) for row in ids.tolist()], ids.device)
        memories = self._per_row(memory, len(ids))
        logits = Stream(self.network, memories, cached=False).feed(ids, write=True, ends=ends, keep=ids.shape[1])
        return self.recall.raise_replies(ids, torch.ones_like(ids), memories, logits) if self.recall else logits

    def _generate(
        self, prompts: list[list[int]], memories: list[Tensors], decoding: Any, on_text: OnText | None
    ) -> list[list[int]]:
        on_ids = self._texts_to(on_text)

        def decoded(rows: list[int]) -> list[list[int]]:
            budgets = [min(decoding.max_new_tokens, self.backbone.context_window - len(prompts[n])) for n in rows]
            stream = Stream(self.network, [memories[n] for n in rows])
            return decode(stream, [prompts[n] for n in rows], budgets, decoding, None if rows[0] else on_ids)

        replies = recalled_or(self.network, prompts, memories, decoding, decoded)
        if on_ids:
            on_ids(replies[0])
        return replies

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
        fact = statements(said) if remember and (self.recall or not in_paper) else ""
        memory = self.write(fact, given, name=CHAT) if fact else memory
        tensors = (memory if fact else given).tensors | ({STATES: given.tensors[STATES]} if in_paper else {})
        stream: Stream = carry or Stream(self.network, [tensors])
        if carry and (remember or not in_paper):  # a read-only chat in the paper's regime keeps its own states
            stream.states = self.network.states([tensors])
        if not carry and (earlier := chat.dialogue(history[:-1])[0]):
            stream.feed_rows([earlier + chat.reply_footer[1:]])  # these turns were written when they were new
        start = len(stream)
        prompt = chat.follow_up(said) if start else chat.prompt(history)
        needed = start + len(prompt) + len(chat.reply_footer)
        self._check_length(needed + 1)
        budget = min(options.max_new_tokens, self.backbone.context_window - needed)
        (reply,) = self.recall.replies([chat.prompt(history)], [tensors]) if self.recall else (None,)
        on_ids = self._texts_to(on_text)
        if reply is None:
            (reply,) = decode(stream, [prompt], [budget], options, on_ids)
            unread = reply[budget - 1 :]
        else:
            reply = reply[:budget]
            unread = prompt + reply
            if on_ids:
                on_ids(reply)
            if not in_paper:
                return Turn(chat.decode(reply), memory, stream, is_aside=True)
        if options.beams == 1:
            stream.feed_rows([unread + chat.reply_footer], write=in_paper)
        if remember and in_paper:
            tensors = tensors | {STATES: torch.stack(stream.states, dim=1)[0]}
            memory = given.after(Source(CHAT, len(stream) - start), tensors)
        return Turn(chat.decode(reply), memory, stream if options.beams == 1 else None)

    # Training

    def tunings(self) -> dict[str, Tuning]:
        return self.network.tunings

    def calibrate(self, examples: Sequence[Example]) -> None:
        if teacher := self.learning.teacher:
            teacher.calibrate([each.quiz for each in examples], self.config.calibration_tokens)

    def prepare(self, examples: Sequence[Example]) -> None:
        if teacher := self.learning.teacher:
            teacher.prepare([each.quiz for each in examples])

    def builtin_episodes(self, count: int, seed: int, given: Sequence[Episode] = ()) -> list[Episode]:
        return self.learning.builtin_episodes(count, seed, given)

    def encode(self, episode: Episode) -> Example | str:
        return self.learning.encode(episode)

    def loss(self, examples: Sequence[Example], seeds: Sequence[int], checkpointing: bool) -> Loss:
        return self.learning.loss(examples, seeds, checkpointing)

    @torch.no_grad()
    def validation_losses(self, examples: Sequence[Example], others: Sequence[Example]) -> dict[str, Tensor]:
        written = {"right memory": examples, "wrong memory": others}
        return {label: self.learning.control_loss(examples, each) for label, each in written.items()}
