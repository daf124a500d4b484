"""Zero-copy views of byte strings: records inside a block, and values inside a record."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cython.cimports.cpython.object import PyObject
from cython.cimports.cpython.ref import Py_INCREF
from cython.cimports.cpython.unicode import PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.stdlib import free, malloc
from cython.cimports.libc.string import memcmp, memcpy, memset
from cython.cimports.tfrex.kernels.common.gil import reacquire_gil, release_gil
from cython.cimports.tfrex.kernels.common.memory import new_array, to_flat_array
from cython.cimports.tfrex.kernels.common.spans import Span
from cython.cimports.tfrex.kernels.common.text import has_control, is_printable_ascii, is_utf8
from cython.cimports.tfrex.kernels.common.words import load_short
from numpy.typing import ArrayLike, NDArray

cnp.import_array()

_LARGE_VALUE_BYTES = cython.declare(cython.Py_ssize_t, 2048)


@cython.cclass
class Spans:
    """An immutable sequence of byte strings that keeps the memory behind them alive. Its fields are in spans.pxd."""

    if TYPE_CHECKING:
        items: cython.pointer[Span]
        count: int
        nbytes: int
        allocation: cython.pointer[Span]
        owner: object
        text_level: int
        joined: cnp.ndarray
        joined_offsets: cnp.ndarray

    def __dealloc__(self) -> None:
        free(self.allocation)

    @staticmethod
    def of(values: Iterable[bytes | str]) -> "Spans":
        """Return views of bytes objects and of the UTF-8 encoding of strings. Other types raise TypeError."""
        references: tuple[object, ...] = tuple(values)
        spans: Spans = adopt_spans(allocate_spans(len(references)), 0, references)
        for value in references:
            item: cython.pointer[Span] = spans.items + spans.count
            if isinstance(value, bytes):
                item.start = cython.cast(cython.p_const_uchar, PyBytes_AS_STRING(value))
                item.size = PyBytes_GET_SIZE(value)
            elif isinstance(value, str):
                text: cython.p_const_char = PyUnicode_AsUTF8AndSize(value, cython.address(item.size))
                item.start = cython.cast(cython.p_const_uchar, text)
            else:
                raise TypeError(f"expected bytes or str, found {type(value).__name__}")
            spans.count += 1
            spans.nbytes += item.size
        return spans

    @staticmethod
    def within(buffer: Any, starts: ArrayLike, stops: ArrayLike) -> "Spans":
        """Return views of the ranges `starts[i]:stops[i]` of `buffer`, which must not change afterwards."""
        data: cnp.ndarray = np.frombuffer(buffer, np.uint8)
        start_array: cnp.ndarray = to_flat_array(starts, cnp.NPY_INT64)
        stop_array: cnp.ndarray = to_flat_array(stops, cnp.NPY_INT64)
        count: cython.Py_ssize_t = min(len(start_array), len(stop_array))
        size: cython.Py_ssize_t = len(data)
        spans: Spans = adopt_spans(allocate_spans(count), 0, data)
        first: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], start_array.data)
        last: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], stop_array.data)
        base: cython.p_const_uchar = cython.cast(cython.p_const_uchar, data.data)
        i: cython.Py_ssize_t = 0
        total: cython.Py_ssize_t = 0
        start: int64_t
        stop: int64_t
        state = release_gil(16 * count)
        while i < count and 0 <= (start := first[i]) <= (stop := last[i]) <= size:
            spans.items[i] = Span(base + start, stop - start)
            total += stop - start
            i += 1
        reacquire_gil(state)
        if i < count:
            raise IndexError(f"range {first[i]}:{last[i]} lies outside a buffer of {size} bytes")
        spans.count, spans.nbytes = count, total
        return spans

    @staticmethod
    def concatenate(parts: Sequence["Spans"]) -> "Spans":
        references: tuple[Spans, ...] = tuple(parts)
        result: Spans = adopt_spans(allocate_spans(sum(map(Spans.__len__, references))), 0, references)
        part: Spans
        for part in references:
            if part.count:
                state = release_gil(part.count * cython.sizeof(Span))
                memcpy(result.items + result.count, part.items, part.count * cython.sizeof(Span))
                reacquire_gil(state)
                result.count += part.count
                result.nbytes += part.nbytes
        return result

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: cython.Py_ssize_t) -> bytes:
        if not 0 <= index < self.count:
            raise IndexError(index)
        item: Span = self.items[index]
        return PyBytes_FromStringAndSize(cython.cast(cython.p_const_char, item.start), item.size)

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(self.count))

    def slice(self, start: cython.Py_ssize_t, stop: cython.Py_ssize_t) -> "Spans":
        if not 0 <= start <= stop <= self.count:
            raise IndexError(f"slice {start}:{stop} is out of range for {self.count} spans")
        part: Spans = adopt_spans(self.items + start, stop - start, self)
        part.allocation = cython.NULL
        return part

    def take(self, indices: ArrayLike) -> "Spans":
        index_array: cnp.ndarray = to_flat_array(indices, cnp.NPY_INT64)
        count: cython.Py_ssize_t = len(index_array)
        result: Spans = adopt_spans(allocate_spans(count), 0, self)
        i: cython.Py_ssize_t
        for i in range(count):
            index: int64_t = cython.cast(cython.pointer[int64_t], index_array.data)[i]
            if not 0 <= index < self.count:
                raise IndexError(index)
            result.items[i] = self.items[index]
            result.nbytes += self.items[index].size
        result.count = count
        return result

    def get_offsets(self, padding: cython.Py_ssize_t = 0) -> NDArray[np.int64]:
        """Return the `count + 1` offsets that the strings have when joined with `padding` bytes after each."""
        array: cnp.ndarray = None if padding else self.joined_offsets
        self.joined_offsets = None
        if array is None:
            array = new_array(self.count + 1, cnp.NPY_INT64)
            sum_sizes(self.items, self.count, padding, cython.cast(cython.pointer[int64_t], array.data))
        return array

    def join(self) -> NDArray[np.uint8]:
        """Copy all strings into one writable array."""
        array: cnp.ndarray = self.joined
        self.joined = None
        if array is not None:
            return array
        array = new_array(self.nbytes, cnp.NPY_UINT8)
        out: cython.p_uchar = cython.cast(cython.p_uchar, array.data)
        state = release_gil(self.nbytes)
        copy_spans(self.items, self.count, out)
        reacquire_gil(state)
        return array

    def to_objects(self, text: cython.bint = False) -> NDArray[np.object_]:
        """Return an object array of bytes, or of str if `text`."""
        array: cnp.ndarray = new_array(self.count, cnp.NPY_OBJECT)
        slots = cython.cast(cython.pointer[cython.pointer[PyObject]], array.data)
        if not text and self.nbytes > _LARGE_VALUE_BYTES * self.count:
            _fill_with_large_bytes(self, slots)
        else:
            _fill_with_objects(self, slots, text)
        return array

    def find_non_text(self, allow_controls: cython.bint = True) -> int:
        """Return the index of the first non-text string, or -1. Tab, LF and CR never count as control characters."""
        if self.text_level > (not allow_controls):
            return -1
        state = release_gil(self.nbytes)
        count: cython.Py_ssize_t = count_text(self.items, self.count, allow_controls)
        reacquire_gil(state)
        return count if count < self.count else -1


@cython.cfunc
def _fill_with_objects(spans: Spans, slots: cython.pointer[cython.pointer[PyObject]], text: cython.bint) -> cython.void:
    """Create the objects. Repeated short values, such as labels, share one. `slots` must contain only NULLs."""
    recent = cython.declare(int64_t[1024])  # Maps a value's hash to its latest index plus one.
    deduplicate: cython.bint = spans.count >= 64
    if deduplicate:
        memset(recent, 0, cython.sizeof(recent))
    misses: cython.Py_ssize_t = 0
    value: object
    i: cython.Py_ssize_t
    for i in range(spans.count):
        item: Span = spans.items[i]
        if deduplicate and item.size <= 32:
            word: uint64_t = load_short(item.start, item.size) + item.size
            slot: cython.int = word * cython.cast(uint64_t, 0x9E3779B97F4A7C15) >> 54
            previous: cython.Py_ssize_t = recent[slot] - 1
            if previous >= 0 and _are_equal(spans.items[previous], item):
                slots[i] = slots[previous]
                Py_INCREF(cython.cast(object, slots[i]))
                continue
            recent[slot], misses = i + 1, misses + 1
            deduplicate = misses < 256 + i // 2
        start: cython.p_const_char = cython.cast(cython.p_const_char, item.start)
        value = (
            PyUnicode_DecodeUTF8(start, item.size, cython.NULL) if text else PyBytes_FromStringAndSize(start, item.size)
        )
        Py_INCREF(value)
        slots[i] = cython.cast(cython.pointer[PyObject], value)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _are_equal(left: Span, right: Span) -> cython.bint:
    return left.size == right.size and memcmp(left.start, right.start, left.size) == 0


@cython.cfunc
def _fill_with_large_bytes(spans: Spans, slots: cython.pointer[cython.pointer[PyObject]]) -> cython.void:
    """Allocate uninitialised bytes objects, then copy into them without the GIL."""
    buffer_array: cnp.ndarray = new_array(spans.count, cnp.NPY_INT64)
    buffers: cython.pointer[cython.p_char] = cython.cast(cython.pointer[cython.p_char], buffer_array.data)
    i: cython.Py_ssize_t
    for i in range(spans.count):
        value: bytes = PyBytes_FromStringAndSize(cython.NULL, spans.items[i].size)
        Py_INCREF(value)
        slots[i], buffers[i] = cython.cast(cython.pointer[PyObject], value), PyBytes_AS_STRING(value)
    state = release_gil(spans.nbytes)
    for i in range(spans.count):
        memcpy(buffers[i], spans.items[i].start, spans.items[i].size)
    reacquire_gil(state)


@cython.cfunc
def allocate_spans(count: cython.Py_ssize_t) -> cython.pointer[Span]:
    items: cython.pointer[Span] = cython.cast(cython.pointer[Span], malloc((count + 1) * cython.sizeof(Span)))
    if items == cython.NULL:
        raise MemoryError
    return items


@cython.cfunc
def adopt_spans(items: cython.pointer[Span], count: cython.Py_ssize_t, owner: object) -> Spans:
    """Take ownership of the malloc'd `items`. `owner` keeps the memory that they point to alive."""
    spans: Spans = Spans.__new__(Spans)
    spans.items = spans.allocation = items
    spans.count = count
    spans.owner = owner
    total: cython.Py_ssize_t = 0
    i: cython.Py_ssize_t
    for i in range(count):
        total += items[i].size
    spans.nbytes = total
    return spans


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def copy_spans(items: cython.pointer[cython.const[Span]], count: cython.Py_ssize_t, out: cython.p_uchar) -> cython.void:
    i: cython.Py_ssize_t
    for i in range(count):
        if items[i].size == 4:  # One float: a constant size makes this a single move.
            memcpy(out, items[i].start, 4)
        else:
            memcpy(out, items[i].start, items[i].size)
        out += items[i].size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def sum_sizes(
    items: cython.pointer[cython.const[Span]],
    count: cython.Py_ssize_t,
    padding: cython.Py_ssize_t,
    offsets: cython.pointer[int64_t],
) -> cython.void:
    total: int64_t = 0
    i: cython.Py_ssize_t
    for i in range(count):
        offsets[i] = total
        total += items[i].size + padding
    offsets[count] = total


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def count_text(
    items: cython.pointer[cython.const[Span]], count: cython.Py_ssize_t, allow_controls: cython.bint
) -> cython.Py_ssize_t:
    """Return the number of leading strings that are text.

    Short ones are joined and checked together, since a loop over each would be mispredicted at every end.
    """
    joined = cython.declare(cython.uchar[2048])
    start: cython.Py_ssize_t = 0
    i: cython.Py_ssize_t
    while start < count:
        stop: cython.Py_ssize_t = start
        size: cython.Py_ssize_t = 0
        while stop < count and size + items[stop].size <= 2048:
            memcpy(joined + size, items[stop].start, items[stop].size)
            size, stop = size + items[stop].size, stop + 1
        if stop == start or not is_printable_ascii(joined, size):
            stop = max(stop, start + 1)
            for i in range(start, stop):
                if not is_utf8(items[i].start, items[i].size):
                    return i
                if not allow_controls and has_control(items[i].start, items[i].size, True):
                    return i
        start = stop
    return count
