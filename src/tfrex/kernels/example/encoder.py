"""The encoder of Example and SequenceExample. Its output equals protobuf's deterministic serialization."""

from collections.abc import Sequence

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.libc.string import memcpy
from cython.cimports.tfrex.kernels.common.gil import reacquire_gil, release_gil
from cython.cimports.tfrex.kernels.common.kinds import KIND_BYTES, KIND_FLOAT, KIND_INT64, KIND_UNSET
from cython.cimports.tfrex.kernels.common.memory import new_array
from cython.cimports.tfrex.kernels.common.sizes import HEADER_BYTES, MAX_MESSAGE_BYTES
from cython.cimports.tfrex.kernels.common.spans import Span
from cython.cimports.tfrex.kernels.common.wire import FIELD_1, FIELD_2
from cython.cimports.tfrex.kernels.common.words import count_top_bits, mask_top_bits, pack_headers
from cython.cimports.tfrex.kernels.example.encoder import MAX_HEADERS_SIZE
from cython.cimports.tfrex.kernels.example.flat_column import ColumnView, FlatColumn, Partition
from cython.cimports.tfrex.kernels.framing.frames import write_frame_checksums
from numpy.typing import NDArray

from tfrex.errors import RowError

cnp.import_array()

TOO_LARGE = "the record would be over 2 GiB, which no protobuf parser reads; split it into several"


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _put_varint(ptr: cython.p_uchar, value: uint64_t) -> cython.p_uchar:
    """Store a whole word, without a branch on the length. This clobbers only bytes that are not yet written."""
    word: uint64_t = value & 0x0FFFFFFF | (value >> 28 & 0x0FFFFFFF) << 32
    word = word & cython.cast(uint64_t, 0x00003FFF00003FFF) | (word & cython.cast(uint64_t, 0x0FFFC0000FFFC000)) << 2
    word = word & cython.cast(uint64_t, 0x007F007F007F007F) | (word & cython.cast(uint64_t, 0x3F803F803F803F80)) << 1
    if value >> 56:
        ptr[-1] = 1
        ptr -= 1 + (value >> 63)
        ptr[0] = value >> 56
        word |= cython.cast(uint64_t, 0x8080808080808080)
        memcpy(ptr - 8, cython.address(word), 8)
        return ptr - 8
    continued: uint64_t = mask_top_bits(word + cython.cast(uint64_t, 0x7F7F7F7F7F7F7F7F)) >> 8
    continued |= continued >> 8
    continued |= continued >> 16
    continued |= continued >> 32
    size: cython.Py_ssize_t = count_top_bits(continued) + 1
    word = (word | continued) << 64 - 8 * size
    memcpy(ptr - 8, cython.address(word), 8)
    return ptr - size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _put_varints(
    ptr: cython.p_uchar, values: cython.pointer[cython.const[int64_t]], count: cython.Py_ssize_t
) -> cython.p_uchar:
    all_bits: uint64_t = 0
    i: cython.Py_ssize_t
    for i in range(count):
        all_bits |= values[i]
    if all_bits < 1 << 7:
        ptr -= count
        for i in range(count):
            ptr[i] = values[i]
    elif all_bits < 1 << 21:  # Token ids and the like need far fewer instructions.
        for i in range(count - 1, -1, -1):
            value: cython.uint = values[i]
            two: cython.uint = value >= 1 << 7
            three: cython.uint = value >= 1 << 14
            word: cython.uint = value & 0x7F | (value & 0x3F80) << 1 | (value & 0x1FC000) << 2 | two << 7 | three << 15
            word <<= 24 - 8 * (two + three)
            memcpy(ptr - 4, cython.address(word), 4)
            ptr -= 1 + two + three
    else:
        for i in range(count - 1, -1, -1):
            ptr = _put_varint(ptr, values[i])
    return ptr


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def put_header(ptr: cython.p_uchar, tag: cython.int, size: cython.Py_ssize_t) -> cython.p_uchar:
    """Prepend the tag and length that make the `size` bytes at `ptr` a length-delimited field."""
    if size < 128:
        ptr[-2] = tag
        ptr[-1] = size
        return ptr - 2
    ptr = _put_varint(ptr, size) - 1
    ptr[0] = tag
    return ptr


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def get_max_feature_size(kind: cython.int, values: cython.p_const_void, count: cython.Py_ssize_t) -> cython.Py_ssize_t:
    """Return an upper bound on the bytes written by `put_feature` and the enclosing headers."""
    bound: cython.Py_ssize_t = MAX_HEADERS_SIZE + count * (4 if kind == KIND_FLOAT else 10)
    i: cython.Py_ssize_t
    if kind == KIND_BYTES:
        for i in range(count):
            bound += cython.cast(cython.pointer[Span], values)[i].size
    return bound


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def put_feature(
    ptr: cython.p_uchar, tag: cython.int, kind: cython.int, values: cython.p_const_void, count: cython.Py_ssize_t
) -> cython.p_uchar:
    """Write a Feature of int64s, floats or Spans as the field `tag`."""
    end: cython.p_uchar = ptr
    i: cython.Py_ssize_t
    if kind == KIND_BYTES:
        for i in range(count - 1, -1, -1):
            item: Span = cython.cast(cython.pointer[Span], values)[i]
            memcpy(ptr - item.size, item.start, item.size)
            ptr = put_header(ptr - item.size, FIELD_1, item.size)
    elif count:
        if kind == KIND_INT64:
            numbers: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], values)
            ptr = _put_varint(ptr, numbers[0]) if count == 1 else _put_varints(ptr, numbers, count)
        else:
            ptr -= 4 * count
            if count == 1:
                memcpy(ptr, values, 4)
            else:
                memcpy(ptr, values, 4 * count)
        ptr = put_header(ptr, FIELD_1, end - ptr)
    if kind != KIND_UNSET:
        ptr = put_header(ptr, kind << 3 | 2, end - ptr)
    return put_header(ptr, tag, end - ptr)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def put_key(
    ptr: cython.p_uchar, value_size: cython.Py_ssize_t, key: cython.p_const_char, size: cython.Py_ssize_t
) -> cython.p_uchar:
    """Prepend the key and header that make the `value_size` bytes at `ptr` a map entry."""
    end: cython.p_uchar = ptr + value_size
    memcpy(ptr - size, key, size)
    ptr = put_header(ptr - size, FIELD_1, size)
    return put_header(ptr, FIELD_1, end - ptr)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def put_frame(ptr: cython.p_uchar, payload_size: cython.Py_ssize_t) -> cython.p_uchar:
    """Frame the payload at `ptr`. The caller must reserve four bytes after it."""
    write_frame_checksums(ptr - HEADER_BYTES, payload_size)
    return ptr - HEADER_BYTES


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _get_offset(partition: cython.pointer[Partition], row: cython.Py_ssize_t) -> cython.Py_ssize_t:
    return row * partition.width if partition.offsets == cython.NULL else partition.offsets[row]


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _is_missing(partition: cython.pointer[Partition], row: cython.Py_ssize_t) -> cython.bint:
    return partition.missing != cython.NULL and partition.missing[row]


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _put_cell(
    ptr: cython.p_uchar,
    limit: cython.p_uchar,
    tag: cython.int,
    view: cython.pointer[ColumnView],
    cell: cython.Py_ssize_t,
) -> cython.p_uchar:
    """Return NULL if the offsets are invalid or `limit` is reached, as do `_put_steps` and `_put_entries`."""
    start: cython.Py_ssize_t = _get_offset(cython.address(view.cells), cell)
    stop: cython.Py_ssize_t = _get_offset(cython.address(view.cells), cell + 1)
    if not 0 <= start <= stop <= view.cells.count:
        return cython.NULL
    values: cython.p_char = view.values + start * view.item_size if stop else cython.NULL
    if get_max_feature_size(view.kind, values, stop - start) + view.key_size > ptr - limit:
        return cython.NULL
    if view.is_list and _is_missing(cython.address(view.cells), cell):
        return put_feature(ptr, tag, KIND_UNSET, cython.NULL, 0)
    return put_feature(ptr, tag, view.kind, values, stop - start)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _put_steps(
    ptr: cython.p_uchar, limit: cython.p_uchar, view: cython.pointer[ColumnView], row: cython.Py_ssize_t
) -> cython.p_uchar:
    end: cython.p_uchar = ptr
    start: cython.Py_ssize_t = _get_offset(cython.address(view.steps), row)
    step: cython.Py_ssize_t = _get_offset(cython.address(view.steps), row + 1)
    if not 0 <= start <= step <= view.steps.count or MAX_HEADERS_SIZE + view.key_size > ptr - limit:
        return cython.NULL
    while step > start:
        step -= 1
        ptr = _put_cell(ptr, limit, FIELD_1, view, step)
        if ptr == cython.NULL:
            return ptr
    return put_header(ptr, FIELD_2, end - ptr)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _put_short_entry(end: cython.p_uchar, view: cython.pointer[ColumnView], row: cython.Py_ssize_t) -> cython.p_uchar:
    """Write an entry of under 128 bytes, whose headers fit in one store. Return NULL if it is longer."""
    ptr: cython.p_uchar = end - 4
    if view.kind == KIND_FLOAT:
        memcpy(ptr, view.values + 4 * row, 4)
    elif view.kind == KIND_INT64:
        ptr = _put_varint(end, cython.cast(cython.pointer[int64_t], view.values)[row])
    else:
        item: Span = cython.cast(cython.pointer[Span], view.values)[row]
        if item.size > 127 - 8 - 28:
            return cython.NULL
        ptr = end - item.size
        memcpy(ptr, item.start, item.size)
    headers: uint64_t = pack_headers(view.kind, end - ptr) << 16
    memcpy(ptr - 8, cython.address(headers), 8)
    memcpy(ptr - 6 - 32, view.head, 32)
    ptr -= 6 + view.key_size + 4
    ptr[1] = end - ptr - 2
    return ptr


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _put_entries(
    ptr: cython.p_uchar,
    limit: cython.p_uchar,
    views: cython.pointer[ColumnView],
    count: cython.Py_ssize_t,
    row: cython.Py_ssize_t,
) -> cython.p_uchar:
    i: cython.Py_ssize_t
    for i in range(count - 1, -1, -1):
        view: cython.pointer[ColumnView] = views + i
        if _is_missing(cython.address(view.steps) if view.is_list else cython.address(view.cells), row):
            continue
        if view.is_short and ptr - limit >= 256 and (entry := _put_short_entry(ptr, view, row)) != cython.NULL:
            ptr = entry
            continue
        end: cython.p_uchar = ptr
        ptr = _put_steps(ptr, limit, view, row) if view.is_list else _put_cell(ptr, limit, FIELD_2, view, row)
        if ptr == cython.NULL:
            return ptr
        ptr = put_key(ptr, end - ptr, view.key, view.key_size)
    return ptr if ptr - limit >= MAX_HEADERS_SIZE else cython.NULL


def encode_rows(
    columns: Sequence[FlatColumn], start: cython.Py_ssize_t, stop: cython.Py_ssize_t, capacity: cython.Py_ssize_t
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Encode and frame rows `start:stop` of `columns`, sorted by `order`. Return the bytes and the record offsets.

    `capacity` is the initial buffer size. If it is too small, encoding restarts with a larger buffer.
    """
    references: tuple[FlatColumn, ...] = tuple(columns)
    count: cython.Py_ssize_t = len(references)
    views = cython.cast(cython.pointer[ColumnView], malloc((count + 1) * cython.sizeof(ColumnView)))
    if views == cython.NULL:
        raise MemoryError
    try:
        context_count: cython.Py_ssize_t = 0
        max_capacity: cython.Py_ssize_t = MAX_HEADERS_SIZE * (stop - start + 2)
        i: cython.Py_ssize_t
        column: FlatColumn
        for i, column in enumerate(references):
            if column is None or not 0 <= start <= stop <= column.rows:
                raise IndexError(f"rows {start}:{stop} are out of range for column {i}")
            views[i] = column.source
            view: cython.pointer[ColumnView] = views + i
            view.is_short = not view.is_list and view.cells.width == 1 and view.key_size <= 28
            if view.is_short:
                put_key(view.head + 32, 0, view.key, view.key_size)
            context_count += not column.source.is_list
            max_capacity += column.bound + (stop - start + view.steps.count) * (MAX_HEADERS_SIZE + view.key_size)
        while (encoded := _try_encode(views, context_count, count, start, stop, max(capacity, 4096))) is None:
            if capacity >= max_capacity:
                raise ValueError("a column's offsets must be non-decreasing and within the range of its values")
            capacity = min(4 * max(capacity, 4096), max_capacity)
        return encoded
    finally:
        free(views)


@cython.cfunc
def _try_encode(
    views: cython.pointer[ColumnView],
    context_count: cython.Py_ssize_t,
    count: cython.Py_ssize_t,
    start: cython.Py_ssize_t,
    stop: cython.Py_ssize_t,
    capacity: cython.Py_ssize_t,
) -> tuple[NDArray[np.uint8], NDArray[np.int64]] | None:
    buffer: cnp.ndarray = new_array(capacity, cnp.NPY_UINT8)
    offset_array: cnp.ndarray = new_array(stop - start + 1, cnp.NPY_INT64)
    offsets: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], offset_array.data)
    limit: cython.p_uchar = cython.cast(cython.p_uchar, buffer.data)
    ptr: cython.p_uchar = limit + capacity
    row: cython.Py_ssize_t = stop
    too_large: cython.bint = False
    offsets[stop - start] = capacity
    state = release_gil(capacity)
    while row > start:
        record_end: cython.p_uchar = ptr - 4
        ptr = _put_entries(record_end, limit, views + context_count, count - context_count, row - 1)
        if ptr == cython.NULL:
            break
        if ptr != record_end:
            ptr = put_header(ptr, FIELD_2, record_end - ptr)
        context_end: cython.p_uchar = ptr
        ptr = _put_entries(ptr, limit, views, context_count, row - 1)
        if ptr == cython.NULL:
            break
        ptr = put_header(ptr, FIELD_1, context_end - ptr)
        too_large = record_end - ptr > MAX_MESSAGE_BYTES
        if too_large:
            break
        ptr = put_frame(ptr, record_end - ptr)
        row -= 1
        offsets[row - start] = ptr - limit
    complete: cython.bint = row == start
    if complete:
        for row in range(stop - start + 1):
            offsets[row] -= ptr - limit
    reacquire_gil(state)
    if too_large:
        raise RowError(row - 1, TOO_LARGE)
    return (buffer[ptr - limit :], offset_array) if complete else None
