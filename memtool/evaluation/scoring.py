"""From each question's scores to means, bootstrap intervals and paired differences."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from memtool.evaluation.conditions import CONTROLS
from memtool.evaluation.results import Cost, Score

RESAMPLES = 2000
WHOLE_CONTEXTS_FROM = 20  # fewer contexts are too few to resample


@dataclass(frozen=True)
class Measured:
    """One question's value on one metric, under each condition."""

    metric: str
    values: Mapping[str, float]
    context: str
    groups: tuple[str, ...] = ()
    length: int | None = None


def ratio_interval(pairs: Sequence[tuple[float, float]]) -> tuple[float, float | None, float | None]:
    """Σ numerators / Σ denominators, and its 95% percentile bootstrap interval over the pairs."""
    table = np.array(sorted(pairs))  # so that their order changes nothing
    value = math.fsum(table[:, 0]) / math.fsum(table[:, 1])
    if len(table) < 2:
        return value, None, None
    rng = np.random.default_rng(0)
    sums = np.array([table[rng.integers(len(table), size=len(table))].sum(0) for _ in range(RESAMPLES)])
    low, high = np.quantile(sums[:, 0] / sums[:, 1], [0.025, 0.975])
    return value, float(low), float(high)


def mean_interval(values: Sequence[float], contexts: Sequence[str]) -> tuple[float, float | None, float | None]:
    """Questions on one context rise and fall together, so whole contexts are resampled where there are enough."""
    by_context = defaultdict(list)
    for value, context in zip(values, contexts, strict=True):
        by_context[context].append(value)
    if len(by_context) < WHOLE_CONTEXTS_FROM:
        return ratio_interval([(value, 1) for value in values])
    return ratio_interval([(math.fsum(own), len(own)) for own in by_context.values()])


def compare(rows: Sequence[Measured], group: str = "", length: int | None = None, unit: str = "%") -> list[Score]:
    """One metric over `rows`: a score for each condition, and for each that has its control."""
    scale, conditions = 100 if unit else 1, rows[0].values
    pairs = [(name, None) for name in conditions] + [pair for pair in CONTROLS if set(pair) <= set(conditions)]
    scores = []
    for name, control in pairs:
        values = [scale * (row.values[name] - (row.values[control] if control else 0)) for row in rows]
        value, low, high = mean_interval(values, [row.context for row in rows])
        if unit and set(values) in ({0}, {100}, {-100}):
            # Resampling would claim certainty. This is Clopper and Pearson's bound on how often another value occurs.
            other = 1 - 0.025 ** (1 / len(rows))
            low, high = value - other * (value + (100 if control else 0)), value + other * (100 - value)
        scores.append(Score(rows[0].metric, name, value, low, high, len(rows), group, length, control, unit))
    return scores


def summarise(measured: Iterable[Measured], metrics: Sequence[str]) -> list[Score]:
    """Each metric over the whole task, then over each part that is not the whole."""
    parts: dict[tuple[str, str, int | None], list[Measured]] = defaultdict(list)
    for row in measured:
        for group, length in [("", None), *((group, row.length) for group in row.groups)]:
            parts[row.metric, group, length].append(row)
    scores: list[Score] = []
    for metric, group, length in sorted(parts, key=lambda p: (metrics.index(p[0]), _natural(p[1]), p[2] or 0)):
        rows = parts[metric, group, length]
        if not group or length or len(rows) < len(parts[metric, "", None]):
            scores += compare(rows, group, length)
    return scores


def _natural(name: str) -> list[str]:
    return [word.zfill(12) if word.isdigit() else word for word in name.split()]


def cost_of(condition: str, records: Sequence[Mapping[str, Any]]) -> Cost:
    """A record has `seconds`, `prompt_tokens` and `dropped`, and where something was kept, `context` and its costs."""
    contexts = {record["context"]: record for record in records if "context" in record}.values()
    dropped = [record["dropped"] for record in records if record["dropped"]]

    def mean(name: str, among: Iterable[Mapping[str, Any]]) -> float:
        return fmean([record[name] for record in among] or [0])

    return Cost(
        condition,
        mean("write_seconds", contexts),
        mean("seconds", records),
        mean("prompt_tokens", records),
        mean("bytes_kept", contexts),
        len(dropped),
        fmean(dropped or [0]),
    )
