"""Atomic saving, and the checks that every stored file passes."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from memtool.errors import MemtoolError


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A file that takes `path`'s place once it is whole and on disk. A kill at any moment leaves the old one."""
    target = path.resolve()  # through a link, not over it
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                file.close()
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise MemtoolError(f"Cannot save {path}: {error.strerror}.") from error


def save_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def check_version(found: Any, newest: int, what: str) -> None:
    if not isinstance(found, int) or found < 1:
        raise MemtoolError(f"{what} has no valid format version: it is damaged, or not memtool's.")
    if found > newest:
        raise MemtoolError(
            f"{what} has format version {found}, and this memtool reads up to {newest}. Upgrade memtool."
        )
