"""Keyed permutations that are computed on demand, and do not depend on the NumPy version."""

import hashlib

import numpy as np

from tfrex.columns.types import Array
from tfrex.kernels import permutation as kernel

_MAX_ARGSORT_SIZE = 4096  # A Feistel network of a few bits mixes badly.


def derive_key(*parts: object) -> int:
    """Return a 64-bit key that depends only on `parts`, which are numbers and strings."""
    return int.from_bytes(hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest())


def hash_integers(numbers: Array, key: int) -> Array:
    """Return a uint64 hash of each number."""
    return kernel.hash_integers(numbers.astype(np.int64, copy=False).ravel(), key).reshape(numbers.shape)


def permute(positions: Array, size: int, key: int) -> Array:
    """Return the values at `positions` of a keyed permutation of `range(size)`.

    Saved loader states and seeded splits depend on this order, so it must never change.
    """
    if size <= _MAX_ARGSORT_SIZE:
        return np.argsort(hash_integers(np.arange(size), key))[positions]
    return kernel.apply_feistel_permutation(positions, size, key)


def get_permutation(size: int, key: int) -> Array:
    return permute(np.arange(size), size, key)
