"""The decoder's state: a Builder for each key, and the hash table of builders. Runs without the GIL."""

import os

import cython
from cython.cimports.libc.stdint import int32_t, uint64_t
from cython.cimports.libc.stdlib import calloc, free
from cython.cimports.libc.string import memset
from cython.cimports.tfrex.kernels.common.memory import grow_array
from cython.cimports.tfrex.kernels.common.spans import Span
from cython.cimports.tfrex.kernels.common.text import is_utf8
from cython.cimports.tfrex.kernels.common.words import load64, load_short
from cython.cimports.tfrex.kernels.example.columns import Cell, summarize_cells
from cython.cimports.tfrex.kernels.example.decoder_state import (
    MALFORMED,
    NO_MEMORY,
    UNEXPECTED_KEY,
    Builder,
    DecoderState,
    RecentKey,
)

# Random, so that no file can be made whose keys all collide.
_SEED = cython.declare(uint64_t, int.from_bytes(os.urandom(8)))


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def init_decoder(state: cython.pointer[DecoderState], nbytes: cython.Py_ssize_t) -> cython.bint:
    """Initialise `state` for records of `nbytes` in total. Call `free_decoder` even if this fails."""
    memset(state, 0, cython.sizeof(DecoderState))
    while state.recent_mask < min(nbytes >> 8, 2047):
        state.recent_mask = 2 * state.recent_mask + 1
    state.recent = cython.cast(cython.pointer[RecentKey], calloc(state.recent_mask + 1, cython.sizeof(RecentKey)))
    return state.recent != cython.NULL and _rebuild_table(state)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def free_decoder(state: cython.pointer[DecoderState]) -> cython.void:
    i: cython.Py_ssize_t
    for i in range(state.builder_count + 1):
        builder: cython.pointer[Builder] = (
            state.builders + i if i < state.builder_count else cython.address(state.discard)
        )
        free(builder.cells.items)
        free(builder.steps.items)
        free(builder.runs)
    free(state.builders)
    free(state.table)
    free(state.recent)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def expect_scalars(builder: cython.pointer[Builder], rows: cython.Py_ssize_t) -> cython.void:
    """Enter scalar mode after the first record: no cells are written while each row has one value of this kind."""
    has_capacity: cython.bint = min(builder.run_capacity, builder.cells.capacity) >= rows
    if has_capacity and not builder.is_list and builder.cells.count == 1 and builder.cells.items[0].count == 1:
        builder.scalar_kind = builder.cells.items[0].kind


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def materialize_cells(builder: cython.pointer[Builder]) -> cython.void:
    """Leave scalar mode, writing the cells that it omitted."""
    row: cython.Py_ssize_t
    for row in range(builder.run_count):
        builder.cells.items[row] = Cell(row, builder.scalar_kind, 1, 1)
    builder.cells.count, builder.scalar_kind = builder.run_count, 0


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def finish_builder(builder: cython.pointer[Builder]) -> cython.void:
    if builder.scalar_kind:
        free(builder.cells.items)
        builder.cells.items = cython.NULL
        builder.cells.count, builder.cells.scalar_kind = builder.run_count, builder.scalar_kind
    summarize_cells(cython.address(builder.cells))
    summarize_cells(cython.address(builder.steps))
    total: cython.Py_ssize_t = 0
    i: cython.Py_ssize_t
    for i in range(builder.run_count):
        total += builder.runs[i].size
    builder.run_bytes = total


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _hash_key(key: Span, is_list: cython.bint) -> uint64_t:
    """Every step is invertible, so keys of equal size and hash can differ only before their last 8 bytes."""
    multiplier: uint64_t = cython.cast(uint64_t, 0x9E3779B97F4A7C15)
    mixed: uint64_t = _SEED + 2 * key.size + is_list
    i: cython.Py_ssize_t = 0
    while key.size - i > 8:
        mixed = (mixed ^ load64(key.start + i)) * multiplier
        mixed ^= mixed >> 29
        i += 8
    mixed = (mixed ^ (load64(key.start + key.size - 8) if i else load_short(key.start, key.size))) * multiplier
    mixed = (mixed ^ mixed >> 32) * multiplier
    return mixed ^ mixed >> 32


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _has_same_prefix(left: cython.p_const_uchar, right: cython.p_const_uchar, size: cython.Py_ssize_t) -> cython.bint:
    """Compare the first `size` bytes, rounded up to whole words."""
    i: cython.Py_ssize_t = 0
    while i < size and load64(left + i) == load64(right + i):
        i += 8
    return i >= size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def find_builder(state: cython.pointer[DecoderState], key: Span, is_list: cython.bint) -> cython.pointer[Builder]:
    """Return the builder for `key` (possibly new, or `state.discard`), or NULL if the key is rejected."""
    key_hash: uint64_t = _hash_key(key, is_list)
    slot: cython.Py_ssize_t = key_hash & state.table_mask
    while state.table[slot]:
        builder: cython.pointer[Builder] = state.builders + state.table[slot] - 1
        matches: cython.bint = builder.hash == key_hash and builder.key.size == key.size and builder.is_list == is_list
        if matches and _has_same_prefix(builder.key.start, key.start, key.size - 8):
            return builder
        slot = (slot + 1) & state.table_mask
    if not is_utf8(key.start, key.size):
        return cython.NULL
    if state.builder_count < state.max_keys:
        return _add_builder(state, key, is_list, key_hash)
    if state.refuse_others:
        state.error, state.unexpected_key = UNEXPECTED_KEY, key
        return cython.NULL
    return cython.address(state.discard)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _add_builder(
    state: cython.pointer[DecoderState], key: Span, is_list: cython.bint, key_hash: uint64_t
) -> cython.pointer[Builder]:
    state.error = NO_MEMORY
    if state.builder_count == state.builder_capacity:
        memset(state.recent, 0, (state.recent_mask + 1) * cython.sizeof(RecentKey))  # The builders will move.
        if not grow_array(
            cython.address(state.builders), cython.address(state.builder_capacity), 16, cython.sizeof(Builder)
        ):
            return cython.NULL
    builder: cython.pointer[Builder] = state.builders + state.builder_count
    memset(builder, 0, cython.sizeof(Builder))
    builder.key, builder.is_list, builder.hash = key, is_list, key_hash
    state.builder_count += 1
    if 4 * state.builder_count <= state.table_mask:
        _insert_index(state, state.builder_count - 1)
    elif not _rebuild_table(state):
        return cython.NULL
    state.error = MALFORMED
    return builder


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _rebuild_table(state: cython.pointer[DecoderState]) -> cython.bint:
    free(state.table)
    state.table_mask = max(255, 4 * state.table_mask + 3)
    state.table = cython.cast(cython.pointer[int32_t], calloc(state.table_mask + 1, cython.sizeof(int32_t)))
    if state.table == cython.NULL:
        return False
    i: cython.Py_ssize_t
    for i in range(state.builder_count):
        _insert_index(state, i)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _insert_index(state: cython.pointer[DecoderState], index: cython.Py_ssize_t) -> cython.void:
    slot: cython.Py_ssize_t = state.builders[index].hash & state.table_mask
    while state.table[slot]:
        slot = (slot + 1) & state.table_mask
    state.table[slot] = index + 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def request_key(state: cython.pointer[DecoderState], key: Span, is_list: cython.bint) -> cython.bint:
    """Add a builder for `key`. Call this before any record is read."""
    return _add_builder(state, key, is_list, _hash_key(key, is_list)) != cython.NULL
