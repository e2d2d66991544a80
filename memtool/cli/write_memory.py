"""`memtool write-memory`"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from memtool.cli import terminal
from memtool.cli.options import AdapterOption, BackboneOption, with_settings
from memtool.settings import Loading

if TYPE_CHECKING:
    from memtool.conversation import Conversation
    from memtool.data.documents import Document
    from memtool.memory import Memory, Source


@with_settings(Loading)
def write_memory(
    sources: Annotated[list[str], typer.Argument(metavar="FILE|FOLDER|-...", help="What to write; - is stdin.")],
    adapter: AdapterOption = None,
    memory: Annotated[Path, typer.Option(metavar="FILE", help="The memory to create or add to.")] = Path("state.pt"),
    backbone: BackboneOption = None,
    again: Annotated[bool, typer.Option("--again", help="Write also what the memory has been given before.")] = False,
    **loading: Any,
) -> None:
    """Write files into a memory."""
    Loading.of(loading)
    documents = read(sources)

    from memtool import api
    from memtool.conversation import Conversation
    from memtool.memory import Memory

    stored = api.adapter_for(memory, adapter)
    api.check_usable(stored)
    if memory.expanduser().exists() and not again:
        documents = unwritten(Memory.open(memory), documents, terminal.show)
    if documents:
        write(Conversation(api.load(stored, backbone=backbone, **loading), memory), documents, terminal.show)


def read(sources: Sequence[str]) -> "list[Document]":
    from memtool.data.documents import read_documents

    with terminal.progress() as progress:
        documents, left_out = read_documents(sources, progress)
    for line in left_out:
        terminal.note(f"Left out {line}")
    return documents


def unwritten(memory: "Memory", documents: "Sequence[Document]", report: Callable[[str], None]) -> "list[Document]":
    """Writing a text twice would put its facts back over those that have updated them since."""
    names = {source.digest: source.name for source in memory.sources}
    for document in documents:
        if known := names.get(document.digest):
            alias = "" if known == document.name else f", as {known}"
            report(f"Skipped {document.name}: already in the memory{alias}. `write-memory --again` writes it anew.")
    return [document for document in documents if document.digest not in names]


def write(conversation: "Conversation", documents: "Sequence[Document]", report: Callable[[str], None]) -> None:
    """Each document is saved as soon as it is written, so an interruption keeps those before it."""
    for document in documents:
        before = conversation.memory.tokens
        with terminal.progress() as progress:
            memory = conversation.write(
                document.messages, name=document.name, digest=document.digest, progress=progress
            )
        where = f" to {conversation.path}" if conversation.path else ""
        report(f"Wrote {document.name} ({memory.tokens - before:,} tokens){where}. {_held(memory.sources[-1])}")


def _held(source: "Source") -> str:
    if source.held is None:
        return "This adapter has no recall head, so its memory steers replies but holds almost none of the text."
    control = "" if source.held_before is None else f" ({source.held_before:.0%} before this write)"
    return f"The memory holds {source.held:.0%} of its tokens{control}."
