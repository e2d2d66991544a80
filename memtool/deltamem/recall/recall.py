"""The recall head as the model uses it: text goes into a state, and a prompt gets a reply from it, or none."""

import logging
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from memtool.backbones.decoders import Decoder
from memtool.data.chat_format import ChatFormat
from memtool.data.episodes import UNKNOWN, Message, Messages
from memtool.deltamem.recall import answers, state
from memtool.deltamem.recall.features import Features
from memtool.deltamem.recall.head import RecallHead, Reply
from memtool.deltamem.recall.lookup import Lookup
from memtool.deltamem.recall.questions import may_answer, questions_in
from memtool.deltamem.recall.text import Passage, Words, joined, parse, passages, words
from memtool.model import Written
from memtool.progress import Progress
from memtool.tensors import Tensors

_PROBES = 24
_CERTAINTY = 20.0  # nats by which a token of the head's leads all others
log = logging.getLogger(__name__)


def said(messages: Messages) -> list[Passage]:
    """What a person or a document said. The model's own replies would store its mistakes."""
    return [passage for role, content in messages if role != "assistant" for passage in passages(content)]


class Recall(nn.Module):
    def __init__(self, decoder: Decoder, chat: ChatFormat, tapped: Sequence[int], width: int, window: int) -> None:
        super().__init__()
        self.chat, self._template = chat, chat.decode(chat.prompt([Message("user", "?")]))
        self.features = Features(decoder, chat, tapped, width, window)
        self.head = RecallHead(self.features.width)

    def words(self, text: str) -> Words:
        return words(text, *self.chat.plain_with_offsets(text))

    def _groups(self, texts: Sequence[Passage]) -> Iterator[list[tuple[Passage, Words]]]:
        """Several passes' worth at a time, so that passages of like length can share one."""
        group, tokens = list[tuple[Passage, Words]](), 0
        for passage in texts:
            if tokens >= 4 * self.features.batch_tokens:
                yield group
                group, tokens = [], 0
            group.append((passage, self.words(passage.text)))
            tokens += len(group[-1][1].ids)
        yield from [group] * bool(group)

    def write(self, messages: Messages, before: Tensors, progress: Progress) -> Written:
        texts, writer, done, tokens = said(messages), state.Writer(before), 0, 0
        for group in self._groups(texts):
            progress("Writing", done, len(texts))
            self._add(writer, group)
            done, tokens = done + len(group), tokens + sum(len(each.ids) for _, each in group)
        progress("Writing", len(texts), len(texts))
        after = writer.finish()
        if writer.forgotten:
            log.warning(
                "The memory is full, so it has let go of its oldest %s tokens. Another --memory file starts empty.",
                f"{writer.forgotten:,}",
            )
        spans = [span.text for passage in texts for span in passage.spans]
        probes = [self.words(text) for text in spans[:: len(spans) // _PROBES + 1]]
        kept = int(after[state.FILL][:, 1].sum()) if writer.forgotten else None
        return Written(after, tokens, self._held(probes, after), self._held(probes, before), kept)

    def _add(self, writer: state.Writer, group: Sequence[tuple[Passage, Words]]) -> None:
        parsed = [parse(*pair) for pair in group]
        features = torch.cat(self.features([each for _, each in group]))
        neighbours = torch.from_numpy(self.head.neighbours(joined(parsed).sentences)).to(features.device)
        profiles = self.head.profiles(features, neighbours).cpu().split([len(each.starts) for each in parsed])
        for pair in zip(parsed, profiles, strict=True):
            writer.add(*pair)

    def _held(self, sentences: Sequence[Words], tensors: Tensors) -> float:
        if not sentences or state.is_empty(tensors):
            return 0.0
        lookup = Lookup(tensors, self.features.likeness)
        return sum(map(lookup.held, sentences)) / sum(len(each.ids) for each in sentences)

    @torch.no_grad()
    def replies(self, prompts: Sequence[Sequence[int]], memories: Sequence[Tensors]) -> list[list[int] | None]:
        """To each prompt the head's reply, without its end token; None leaves it to the backbone."""
        written = {id(tensors): tensors for tensors in memories if not state.is_empty(tensors)}
        lookups = {key: Lookup(tensors, self.features.likeness) for key, tensors in written.items()}
        turns = {row: self.chat.last_turn(prompt) for row, prompt in enumerate(prompts) if id(memories[row]) in written}
        asked = [(row, turn, text) for row, turn in turns.items() if turn for text in questions_in(turn.said)]
        questions = [self.words(text) for _, _, text in asked]
        lines: list[list[str]] = [[] for _ in prompts]
        for (row, turn, text), question, features in zip(asked, questions, self.features(questions), strict=True):
            found = answers.choose(self.head, lookups[id(memories[row])], question, features, self.chat)
            if isinstance(found, list):
                lines[row].append(self.chat.decode(found).strip())
            elif found is Reply.UNKNOWN and not may_answer(turn, text, self._template):
                lines[row].append(UNKNOWN)
        return [self.chat.plain("\n".join(own)) if own else None for own in lines]

    def raise_replies(self, ids: Tensor, mask: Tensor, memories: Sequence[Tensors], logits: Tensor) -> Tensor:
        """Where a row reaches a reply of the head's, lift its tokens in `logits` for as long as the row follows it."""
        for row, tensors in enumerate(memories):
            columns = mask[row].nonzero()[:, 0].tolist()
            own = ids[row, columns].tolist()
            starts = self.chat.reply_starts(own)
            replies = self.replies([own[:start] for start in starts], [tensors] * len(starts))
            for start, reply in zip(starts, replies, strict=True):
                for place, token in enumerate([*reply, self.chat.end_id] if reply else [], start):
                    scores = logits[row, columns[place - 1]]
                    scores[token] = scores.logsumexp(-1) + _CERTAINTY
                    if own[place : place + 1] != [token]:
                        break
        return logits
