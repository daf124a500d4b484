"""A Feistel network that permutes a range of integers. Its output is part of the loader state's format."""

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.tfrex.kernels.common.gil import reacquire_gil, release_gil
from cython.cimports.tfrex.kernels.common.memory import new_array, to_flat_array
from numpy.typing import ArrayLike, NDArray

cnp.import_array()


def hash_integers(numbers: ArrayLike, key: uint64_t) -> NDArray[np.uint64]:
    """Return a uint64 hash of each number."""
    source: cnp.ndarray = to_flat_array(numbers, cnp.NPY_INT64)
    result: cnp.ndarray = new_array(source.shape[0], cnp.NPY_UINT64)
    number: cython.pointer[uint64_t] = cython.cast(cython.pointer[uint64_t], source.data)
    out: cython.pointer[uint64_t] = cython.cast(cython.pointer[uint64_t], result.data)
    count: cython.Py_ssize_t = source.shape[0]
    i: cython.Py_ssize_t
    state = release_gil(8 * count)
    for i in range(count):
        out[i] = _hash_integer(number[i], key)
    reacquire_gil(state)
    return result


def apply_feistel_permutation(positions: ArrayLike, size: int64_t, key: uint64_t) -> NDArray[np.int64]:
    """Return the values at `positions` of a keyed permutation of `range(size)`."""
    if size < 4:
        raise ValueError(f"size must be at least 4, found {size}")
    source: cnp.ndarray = to_flat_array(positions, cnp.NPY_INT64)
    result: cnp.ndarray = new_array(source.shape[0], cnp.NPY_INT64)
    position: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], source.data)
    out: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], result.data)
    count: cython.Py_ssize_t = source.shape[0]
    bits: cython.int = 0
    while (size - 1) >> bits:
        bits += 1
    keys = cython.declare(uint32_t[12])  # Two for each round.
    i: cython.Py_ssize_t
    for i in range(12):
        keys[i] = cython.cast(uint32_t, _hash_integer(i, key))
    is_valid: cython.bint = True
    state = release_gil(64 * count)
    for i in range(count):
        out[i] = _apply_rounds(position[i], bits, keys)
        is_valid &= (position[i] >= 0) & (position[i] < size)
    for i in range(count if is_valid else 0):
        while out[i] >= size:  # Cycle walking: the network permutes the next power of two.
            out[i] = _apply_rounds(out[i], bits, keys)
    reacquire_gil(state)
    if not is_valid:
        raise IndexError(f"a position is outside range({size})")
    return result


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _hash_integer(number: uint64_t, key: uint64_t) -> uint64_t:
    """The finalizer of SplitMix64."""
    mixed: uint64_t = number * cython.cast(uint64_t, 0x9E3779B97F4A7C15) + key
    mixed = (mixed ^ mixed >> 30) * cython.cast(uint64_t, 0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> 27) * cython.cast(uint64_t, 0x94D049BB133111EB)
    return mixed ^ mixed >> 31


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _apply_rounds(value: uint64_t, bits: cython.int, keys: cython.pointer[uint32_t]) -> int64_t:
    low_bits: cython.int = bits // 2
    high_bits: cython.int = bits - low_bits
    low: uint32_t = value & (cython.cast(uint64_t, 1) << low_bits) - 1
    high: uint32_t = value >> low_bits
    i: cython.int
    for i in range(6):
        mixed: uint32_t = (low + keys[2 * i]) * cython.cast(uint32_t, 0x85EBCA6B)
        mixed ^= mixed >> 15
        mixed *= keys[2 * i + 1] | 1
        low, high = high ^ mixed >> 32 - high_bits, low
        low_bits, high_bits = high_bits, low_bits
    return cython.cast(uint64_t, high) << low_bits | low
