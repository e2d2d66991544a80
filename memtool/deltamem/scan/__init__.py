"""The δ-mem recurrence as one differentiable operator, with one kernel per device."""

from memtool.deltamem.scan.function import scan

__all__ = ["scan"]
