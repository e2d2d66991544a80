"""Three associative tables with very wide, sparse keys.

A key is a 64-bit hash, and stands for a vector with a few ones at places that the hash picks. All associations lie on
top of each other in the same cells, so a table lists nothing: it can only be asked about a key. Each table has one row
for each shelf. The hash is integer arithmetic, and so is the same on every device and in every release.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_BITS, _CELLS, _ROWS = 8, 2, 4  # places that a key has in each table
_SWEEPS, _STEP = 12, 1.8  # any step below 2 converges


def key(*parts: Any) -> np.ndarray:
    """Hashes integers, or arrays of them that broadcast. key(key(a, b), c) = key(a, b, c)."""
    x = np.atleast_1d(parts[0]).astype(np.uint64, copy=False)
    for part in parts[1:]:
        x = (x + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + np.asarray(part).astype(np.uint64, copy=False)
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        x ^= x >> np.uint64(31)
    return x


_MULTIPLIERS = key(0, np.arange(_BITS)) | np.uint64(1)


def _place(keys: np.ndarray, number: int, size: int) -> np.ndarray:
    share = (keys * _MULTIPLIERS[number]) >> np.uint64(32)
    return ((share * np.uint64(size)) >> np.uint64(32)).view(np.int64)


def mark(row: np.ndarray, keys: np.ndarray) -> None:
    """A Bloom filter, in bytes."""
    for number in range(_BITS):
        place = _place(keys, number, 8 * len(row))
        np.bitwise_or.at(row, place >> 3, (1 << (place & 7)).astype(np.uint8))


def marked(table: np.ndarray, shelves: np.ndarray, keys: np.ndarray) -> np.ndarray:
    found, flat = np.arange(keys.size), keys.ravel()
    first = np.broadcast_to(shelves * table.shape[1], keys.shape).ravel()
    for number in range(_BITS):  # most keys fail at once
        place = _place(flat[found], number, 8 * table.shape[1])
        found = found[(table.ravel()[first[found] + (place >> 3)] >> (place & 7)) & 1 == 1]
    result = np.zeros(keys.size, bool)
    result[found] = True
    return result.reshape(keys.shape)


def raise_to(row: np.ndarray, keys: np.ndarray, strengths: np.ndarray) -> None:
    """A cell keeps the greatest strength that it was given, and a key reads as the least of its cells."""
    for number in range(_CELLS):
        np.maximum.at(row, _place(keys, number, len(row)), strengths.astype(np.uint8))


def strength(table: np.ndarray, shelves: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return np.minimum.reduce([table[shelves, _place(keys, number, table.shape[1])] for number in range(_CELLS)])


def _sparse(keys: np.ndarray, rows: int) -> tuple[Tensor, Tensor]:
    """Unit keys K, as the places and values of their non-zero entries, both [keys, _ROWS]."""
    places = np.stack([_place(keys, number, 2 * rows) for number in range(_ROWS)], axis=1)
    return torch.from_numpy(places >> 1), torch.from_numpy(2 * (places & 1) - 1) / _ROWS**0.5


def associate(state: Tensor, keys: np.ndarray, values: Tensor) -> None:
    """The delta rule S += η D⁻¹ Kᵀ(V − K S), repeated until K S ≈ V. D counts the keys that share a row of S."""
    places, signs = _sparse(keys, len(state))
    used, places, sharing = places.unique(return_inverse=True, return_counts=True)
    part, steps = state[used].float(), _STEP * signs / sharing[places]
    for _ in range(_SWEEPS):
        error = values - F.embedding_bag(places, part, per_sample_weights=signs, mode="sum")
        part.index_add_(0, places.flatten(), (steps[..., None] * error[:, None]).flatten(0, 1))
    state[used] = part.to(state.dtype)


def associated(table: Tensor, shelves: np.ndarray, keys: np.ndarray) -> Tensor:
    """K S, [keys, width]."""
    places, signs = _sparse(keys, table.shape[1])
    return (signs[..., None] * table[torch.from_numpy(shelves)[:, None], places]).sum(1)
