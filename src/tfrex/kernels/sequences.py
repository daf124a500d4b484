"""The loops of sequence packing and bucketing."""

from typing import Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int32_t, int64_t
from cython.cimports.libc.string import memchr, memcpy
from cython.cimports.tfrex.kernels.common.memory import to_flat_array
from numpy.typing import ArrayLike

cnp.import_array()


def assign_best_fit(lengths: ArrayLike, capacity: cython.Py_ssize_t) -> Any:
    """Return the row of each document: the fullest row with room for it, or a new one. Rows are numbered from 0.

    Saved loader states depend on the result, including the choice among equally full rows.
    """
    sizes: cnp.ndarray = to_flat_array(lengths, cnp.NPY_INT64)
    if capacity < 1 or np.any((sizes < 1) | (sizes > capacity)):
        raise ValueError(f"lengths must be from 1 to capacity={capacity}")
    count: cython.Py_ssize_t = sizes.shape[0]
    rows: cnp.ndarray = np.empty(count, np.int64)
    # The rows with the same free space form a stack: `tops` has 1 + its first row, and `links` 1 + each next row.
    links: cnp.ndarray = np.empty(count, np.int64)
    tops: cnp.ndarray = np.zeros(capacity + 1, np.int64)
    has_rows: cnp.ndarray = np.zeros(capacity + 1, np.uint8)
    size_data: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], sizes.data)
    row_data: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], rows.data)
    link_data: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], links.data)
    top_data: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], tops.data)
    flags: cython.p_char = has_rows.data
    row_count: int64_t = 0
    index: cython.Py_ssize_t
    with cython.nogil:
        for index in range(count):
            size: int64_t = size_data[index]
            found: cython.p_char = cython.cast(cython.p_char, memchr(flags + size, 1, capacity + 1 - size))
            free_space: int64_t = capacity
            row: int64_t = row_count
            if found == cython.NULL:
                row_count += 1
            else:
                free_space = found - flags
                row = top_data[free_space] - 1
                top_data[free_space] = link_data[row]
                flags[free_space] = link_data[row] != 0
            free_space -= size
            row_data[index], link_data[row] = row, top_data[free_space]
            top_data[free_space], flags[free_space] = row + 1, 1
    return rows


def cut_by_token_count(lengths: ArrayLike, max_tokens: int64_t, max_rows: int64_t) -> Any:
    """Return the index of the first row of each batch. A batch takes rows while its padded size fits the limits."""
    sizes: cnp.ndarray = to_flat_array(lengths, cnp.NPY_INT32)
    size_data: cython.pointer[int32_t] = cython.cast(cython.pointer[int32_t], sizes.data)
    is_first: cnp.ndarray = np.zeros(sizes.shape[0], np.bool_)
    flags: cython.p_char = is_first.data
    row_count: int64_t = 0
    width: int64_t = 0
    index: cython.Py_ssize_t
    for index in range(sizes.shape[0]):
        width, row_count = max(width, size_data[index]), row_count + 1
        if index == 0 or row_count > max_rows or row_count * width > max_tokens:
            flags[index], width, row_count = 1, size_data[index], 1
    return np.flatnonzero(is_first)


def copy_documents(
    values: ArrayLike, offsets: ArrayLike, lengths: ArrayLike, starts: ArrayLike, output: cnp.ndarray
) -> None:
    """Copy `lengths[i]` items from `values[offsets[i]]` to `output[starts[i]]`, except those outside `output`."""
    source: cnp.ndarray = np.ascontiguousarray(values)
    if source.dtype != output.dtype or output.dtype.hasobject or np.shape(source)[1:] != np.shape(output)[1:]:
        raise TypeError("values and output must be numbers of the same dtype and item shape")
    table: cnp.ndarray = to_flat_array(np.stack([offsets, lengths, starts], 1).ravel(), cnp.NPY_INT64)
    if not cnp.PyArray_ISCARRAY(output) or np.any((table[::3] < 0) | (table[::3] + table[1::3] > len(source))):
        raise ValueError("output must be contiguous and writable, and the documents must be within values")
    entries: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], table.data)
    item_count: int64_t = len(output)
    item_size: int64_t = cnp.PyArray_NBYTES(output) // max(1, item_count)
    index: cython.Py_ssize_t
    with cython.nogil:
        for index in range(table.shape[0] // 3):
            start: int64_t = entries[3 * index + 2]
            low: int64_t = max(start, 0)
            high: int64_t = min(start + entries[3 * index + 1], item_count)
            if low < high:
                first: int64_t = entries[3 * index] + low - start
                memcpy(output.data + low * item_size, source.data + first * item_size, (high - low) * item_size)


def number_segments(lengths: ArrayLike, starts: ArrayLike, segment_ids: cnp.ndarray, positions: cnp.ndarray) -> None:
    """Write the segment ids and positions of rows in which the documents begin at the ascending, flat `starts`.

    In each row, the segments count from 1 and their positions from 0.
    """
    for output in (segment_ids, positions):
        if output.dtype != np.int32 or not output.flags.carray or np.shape(output) != np.shape(segment_ids)[:2]:
            raise ValueError("segment_ids and positions must be contiguous int32 matrices of the same shape")
    row_count: int64_t = np.shape(positions)[0]
    row_length: int64_t = np.shape(positions)[1]
    table: cnp.ndarray = to_flat_array(np.stack([lengths, starts], 1).ravel(), cnp.NPY_INT64)
    entries: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], table.data)
    id_data: cython.pointer[int32_t] = cython.cast(cython.pointer[int32_t], segment_ids.data)
    position_data: cython.pointer[int32_t] = cython.cast(cython.pointer[int32_t], positions.data)
    segment_id: int32_t = 0
    index: cython.Py_ssize_t
    position: int64_t
    with cython.nogil:
        for index in range(table.shape[0] // 2):
            low: int64_t = max(entries[2 * index + 1], 0)
            high: int64_t = min(entries[2 * index + 1] + entries[2 * index], row_count * row_length)
            while low < high:
                column: int64_t = low % row_length
                count: int64_t = min(high - low, row_length - column)
                segment_id = segment_id + 1 if column else 1
                for position in range(count):
                    id_data[low + position] = segment_id
                    position_data[low + position] = cython.cast(int32_t, position)
                low += count
