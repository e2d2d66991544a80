"""A memory: fixed-size tensors and a small header, with no text. It is a value; nothing changes one in place."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from pathlib import Path

import safetensors.torch
import torch
from filelock import FileLock, Timeout

from memtool.errors import MemtoolError
from memtool.files import check_version, replacing
from memtool.tensors import Tensors, check_finite, portable, size_in_bytes, tensor_hash

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """One thing that was written."""

    name: str
    tokens: int
    held: float | None = None  # the share of its tokens that the memory gave back, right after the write
    held_before: float | None = None  # the control: the same test on the memory as it was before
    digest: str | None = None  # of a document's text, by which it is known again


@dataclass(frozen=True, eq=False)
class Memory:
    tensors: Tensors = field(repr=False)
    adapter_hash: str
    adapter_locations: tuple[str, ...] = ()  # absolute folders or Hub ids, the likeliest first
    sources: tuple[Source, ...] = ()

    @property
    def tokens(self) -> int:
        return sum(source.tokens for source in self.sources)

    @property
    def nbytes(self) -> int:
        return size_in_bytes(self.tensors)

    def after(self, source: Source, tensors: Tensors, kept: int | None = None) -> "Memory":
        """This memory after a write. Writes in a row under one name share an entry, so chat cannot grow the header.

        Sources before the last `kept` tokens are gone, in whole or part, and so are no longer known again.
        """
        check_finite(tensors, "The backbone overflowed, so try another --dtype. The new memory was dropped: it")
        sources = self.sources
        if sources and (sources[-1].name, sources[-1].digest) == (source.name, source.digest):
            sources, source = sources[:-1], replace(source, tokens=source.tokens + sources[-1].tokens)
        newest_first = [source, *reversed(sources)]
        ages = zip(newest_first, accumulate(each.tokens for each in newest_first), strict=True)
        aged = [each if kept is None or age <= kept else replace(each, digest=None) for each, age in ages]
        return replace(self, tensors=tensors, sources=tuple(reversed(aged)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save atomically, for the owner's eyes only: in torch's format under a `.pt` name, else as safetensors."""
        path = Path(path).expanduser()
        tensors = portable(self.tensors)
        adapter = {"hash": self.adapter_hash, "location": next(iter(self.adapter_locations), None)}
        if adapter["location"] and Path(adapter["location"]).anchor == path.resolve().anchor:
            adapter["relative_location"] = Path(os.path.relpath(adapter["location"], path.resolve().parent)).as_posix()
        header = {
            "format_version": FORMAT_VERSION,
            "adapter": adapter,
            "sources": [asdict(source) for source in self.sources],
            "checksum": tensor_hash(tensors),
        }
        with replacing(path, mode=0o600) as file:
            if path.suffix == ".pt":
                torch.save({"header": header, "tensors": tensors}, file)
            else:
                file.write(safetensors.torch.save(tensors, {"memtool": json.dumps(header)}))

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "Memory":
        """Read a memory without its adapter. `model.load_memory` also checks that the two belong together."""
        path = Path(path).expanduser()
        if not path.is_file():
            problem = "is a folder, not a memory file" if path.is_dir() else "does not exist"
            raise MemtoolError(f"{path} {problem}. `memtool write-memory FILE` makes a memory.")
        try:
            header, tensors = _read(path)
            check_version(header.get("format_version"), FORMAT_VERSION, str(path))
            check_finite(tensors, str(path))
            adapter = header["adapter"]
            locations = [adapter["location"]] if adapter["location"] else []
            if "relative_location" in adapter:
                locations.insert(0, str((path.resolve().parent / adapter["relative_location"]).resolve()))
            sources = tuple(Source(**source) for source in header["sources"])
            intact = header["checksum"] == tensor_hash(tensors)
        except MemtoolError:
            raise
        except PermissionError as error:
            raise MemtoolError(f"Cannot read {path}: a memory is readable by its owner alone.") from error
        except Exception as error:  # torch.load raises almost any type on a damaged file
            raise MemtoolError(f"{path} is cut off, damaged or not a memory. It was left as it is.") from error
        if not intact:
            raise MemtoolError(f"{path} is damaged: its tensors do not match their checksum. It was left as it is.")
        return cls(tensors, adapter["hash"], tuple(dict.fromkeys(locations)), sources)


def _read(path: Path) -> tuple[dict, Tensors]:
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"  # by content, so that a renamed memory opens
    if is_zip:
        content = torch.load(path, map_location="cpu", weights_only=True)
        return content["header"], content["tensors"]
    with safetensors.safe_open(path, "pt") as stored:
        return json.loads(stored.metadata()["memtool"]), {
            name: stored.get_tensor(name).clone() for name in stored.offset_keys()
        }


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold this around each read, write and save of a memory file, and two processes lose nothing."""
    target = path.resolve()
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        try:
            lock.acquire(timeout=1)
        except Timeout:
            log.info("Waiting for another process that is writing to %s.", path)
            lock.acquire()
    except OSError as error:
        raise MemtoolError(f"Cannot write beside {path}: {error.strerror}.") from error
    try:
        for abandoned in target.parent.iterdir():  # a killed writer's, which holds private data too
            if abandoned.name.rsplit(".", 2)[::2] == [f".{target.name}", "partial"]:
                abandoned.unlink()
        yield
    finally:
        lock.release()
