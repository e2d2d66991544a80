"""A memory for open language models. Names are imported on first use, so that `memtool --help` needs no torch."""

import importlib
from typing import TYPE_CHECKING, Any

from memtool.errors import MemtoolError

if TYPE_CHECKING:
    from memtool.api import attach, load
    from memtool.conversation import Conversation
    from memtool.evaluation.run import evaluate
    from memtool.memory import Memory
    from memtool.training.run import train

__all__ = ["Conversation", "Memory", "MemtoolError", "attach", "evaluate", "load", "train"]

_HOMES = {"attach": "api", "load": "api", "Conversation": "conversation", "Memory": "memory", "train": "training.run"}
_HOMES["evaluate"] = "evaluation.run"


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'memtool' has no attribute {name!r}")
    return getattr(importlib.import_module(f"memtool.{_HOMES[name]}"), name)
