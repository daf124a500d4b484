"""Counts the most frequent values in bounded memory."""

from typing import Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.cpython.bytes import PyBytes_FromStringAndSize
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memcmp, memcpy, memmove, memset
from cython.cimports.tfrex.kernels.common.gil import reacquire_gil, release_gil
from cython.cimports.tfrex.kernels.common.memory import grow_array, to_flat_array
from cython.cimports.tfrex.kernels.common.spans import Span, Spans
from cython.cimports.tfrex.kernels.common.words import load_short
from cython.cimports.tfrex.kernels.framing.crc32c import crc32c_init, crc32c_update
from cython.cimports.tfrex.kernels.statistics.frequent_items import DIRECT_COUNT, DIRECT_MIN, MAX_VALUE_BYTES, Entry
from numpy.typing import ArrayLike, NDArray

cnp.import_array()
crc32c_init()


@cython.final
@cython.cclass
class FrequentItemsSketch:
    """Counts of int64 values or of byte strings.

    When the table has `capacity` values, the rarer half is evicted, as in lossy counting. A value not in the table has
    occurred at most `floor` times, and `floor` stays below `4 / capacity` of all values. With `direct`, small integers
    such as token ids are counted exactly in an array. Long strings are skipped, which sets `passed_over`.
    """

    entries: cython.pointer[Entry]
    used: cython.Py_ssize_t
    allocated: cython.Py_ssize_t
    capacity: cython.Py_ssize_t
    slots: cython.pointer[uint32_t]  # A hash table of entry indices plus one.
    slot_bits: cython.int
    text: cython.p_char
    text_used: cython.Py_ssize_t
    text_allocated: cython.Py_ssize_t
    direct: cython.pointer[int64_t]
    floor = cython.declare(int64_t, visibility="readonly")
    passed_over = cython.declare(cython.bint, visibility="readonly")

    def __init__(self, capacity: cython.Py_ssize_t, direct: cython.bint = False):
        if self.capacity or not 2 <= capacity <= 1 << 20:
            raise ValueError(f"capacity must be from 2 to 2**20 and set only once, found {capacity}")
        self.capacity = capacity
        if direct:
            self.direct = cython.cast(cython.pointer[int64_t], calloc(DIRECT_COUNT, cython.sizeof(int64_t)))
        if (direct and self.direct == cython.NULL) or not _grow_or_evict(self):
            raise MemoryError

    def __dealloc__(self) -> None:
        free(self.entries)
        free(self.slots)
        free(self.text)
        free(self.direct)

    def add_integers(self, values: ArrayLike) -> None:
        array: cnp.ndarray = to_flat_array(values, cnp.NPY_INT64)
        numbers: cython.pointer[uint64_t] = cython.cast(cython.pointer[uint64_t], array.data)
        count: cython.Py_ssize_t = len(array)
        direct: cython.pointer[int64_t] = self.direct
        direct_count: uint64_t = 0 if direct == cython.NULL else DIRECT_COUNT
        i: cython.Py_ssize_t = 0
        state = release_gil(32 * count)
        while i < count:
            index: uint64_t = numbers[i] - cython.cast(uint64_t, DIRECT_MIN)
            if index < direct_count:
                direct[index] += 1
            elif not _count_value(self, numbers[i], Span(cython.NULL, 0)):
                break
            i += 1
        reacquire_gil(state)
        if i < count:
            raise MemoryError

    def add_strings(self, values: Spans) -> None:
        count: cython.Py_ssize_t = len(values)
        i: cython.Py_ssize_t = 0
        state = release_gil(64 * count)
        while i < count:
            value: Span = values.items[i]
            if value.size > MAX_VALUE_BYTES:
                self.passed_over = True
            elif not _count_value(self, _get_key(value), value):
                break
            i += 1
        reacquire_gil(state)
        if i < count:
            raise MemoryError

    def count_distinct(self) -> int | None:
        """Return the number of distinct values, or None if any was evicted or skipped."""
        return None if self.floor or self.passed_over else self.used + int(np.count_nonzero(self._get_direct_counts()))

    def get_most_frequent(self, limit: cython.Py_ssize_t, strings: cython.bint) -> list[tuple[int | bytes, int, int]]:
        """Return up to `limit` (value, count, maximum undercount) tuples, for the highest counts above `floor`."""
        entry_counts: list[int] = [self.entries[i].count for i in range(self.used)]
        counts = np.concatenate([np.array(entry_counts, np.int64), self._get_direct_counts()])
        indices = np.flatnonzero(counts > self.floor)
        items: list[tuple[int | bytes, int, int]] = []
        index: cython.Py_ssize_t
        for index in indices[np.argsort(-counts[indices], kind="stable")[:limit]].tolist():
            if index >= self.used:
                items.append((index - self.used + DIRECT_MIN, int(counts[index]), 0))
                continue
            entry: Entry = self.entries[index]
            value: Any = cython.cast(int64_t, entry.key)
            if strings:
                value = PyBytes_FromStringAndSize(self.text + entry.start, entry.size)
            items.append((value, entry.count, entry.missed))
        return items

    def _get_direct_counts(self) -> NDArray[np.int64]:
        """Return a view of the array of direct counts, which must not outlive this object."""
        length: cnp.npy_intp = 0 if self.direct == cython.NULL else DIRECT_COUNT
        return cnp.PyArray_SimpleNewFromData(1, cython.address(length), cnp.NPY_INT64, self.direct)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _get_key(value: Span) -> uint64_t:
    """Strings of one size up to 8 bytes have equal keys only if they are equal."""
    return load_short(value.start, value.size) if value.size <= 8 else crc32c_update(0, value.start, value.size)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _get_home_slot(sketch: FrequentItemsSketch, key: uint64_t) -> cython.size_t:
    multiplier: uint64_t = cython.cast(uint64_t, 0x9E3779B97F4A7C15)
    key *= multiplier
    return (key ^ key >> 32) * multiplier >> 64 - sketch.slot_bits


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _count_value(sketch: FrequentItemsSketch, key: uint64_t, value: Span) -> cython.bint:
    """Return False if out of memory."""
    slot: cython.size_t = _get_home_slot(sketch, key)
    while sketch.slots[slot]:
        entry: cython.pointer[Entry] = sketch.entries + sketch.slots[slot] - 1
        same_key: cython.bint = entry.key == key and entry.size == value.size
        if same_key and (value.size <= 8 or memcmp(sketch.text + entry.start, value.start, value.size) == 0):
            entry.count += 1
            return True
        slot = slot + 1 & (1 << sketch.slot_bits) - 1
    if sketch.used == min(sketch.allocated, sketch.capacity):
        if not _grow_or_evict(sketch):
            return False
        slot = _find_free_slot(sketch, key)
    if value.size:
        needed: cython.Py_ssize_t = sketch.text_used + value.size
        if needed > sketch.text_allocated and not grow_array(
            cython.address(sketch.text), cython.address(sketch.text_allocated), needed, 1
        ):
            return False
        memcpy(sketch.text + sketch.text_used, value.start, value.size)
    sketch.entries[sketch.used] = Entry(key, 1, sketch.floor, sketch.text_used, value.size)
    sketch.text_used += value.size
    sketch.used += 1
    sketch.slots[slot] = sketch.used
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _find_free_slot(sketch: FrequentItemsSketch, key: uint64_t) -> cython.size_t:
    slot: cython.size_t = _get_home_slot(sketch, key)
    while sketch.slots[slot]:
        slot = slot + 1 & (1 << sketch.slot_bits) - 1
    return slot


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _grow_or_evict(sketch: FrequentItemsSketch) -> cython.bint:
    """The tables start small, as most of a wide dataset's features have few values."""
    if sketch.used < sketch.capacity:
        bits: cython.int = 6
        while 1 << bits < 16 * sketch.allocated:  # Nearly empty, so that a search seldom needs a second slot.
            bits += 1
        slots: cython.pointer[uint32_t] = cython.cast(cython.pointer[uint32_t], calloc(1 << bits, 4))
        if slots == cython.NULL or not grow_array(
            cython.address(sketch.entries), cython.address(sketch.allocated), 4, cython.sizeof(Entry)
        ):
            free(slots)
            return False
        free(sketch.slots)
        sketch.slots, sketch.slot_bits = slots, bits
    else:
        _evict_rare(sketch)
        memset(sketch.slots, 0, 4 << sketch.slot_bits)
    i: cython.Py_ssize_t
    for i in range(sketch.used):
        sketch.slots[_find_free_slot(sketch, sketch.entries[i].key)] = i + 1
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _evict_rare(sketch: FrequentItemsSketch) -> cython.void:
    increment: int64_t = 0
    kept: cython.Py_ssize_t = sketch.used
    i: cython.Py_ssize_t
    while 2 * kept > sketch.used:
        increment, kept = max(1, 2 * increment), 0
        for i in range(sketch.used):
            kept += sketch.entries[i].count + sketch.entries[i].missed > sketch.floor + increment
    sketch.floor += increment
    kept = sketch.text_used = 0
    for i in range(sketch.used):
        entry: Entry = sketch.entries[i]
        if entry.count + entry.missed > sketch.floor:
            if entry.size:
                memmove(sketch.text + sketch.text_used, sketch.text + entry.start, entry.size)
            entry.start = sketch.text_used
            sketch.text_used += entry.size
            sketch.entries[kept] = entry
            kept += 1
    sketch.used = kept
