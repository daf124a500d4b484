"""Encodes dict rows. Plain values are written directly; others are first coerced by their feature's encoder."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.cpython.bytes import PyBytes_AS_STRING, PyBytes_GET_SIZE
from cython.cimports.cpython.float import PyFloat_AS_DOUBLE
from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.cpython.unicode import PyUnicode_AsUTF8AndSize
from cython.cimports.libc.math import fabs
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memcpy
from cython.cimports.tfrex.kernels.common.kinds import KIND_BYTES, KIND_FLOAT, KIND_INT64, KIND_UNSET
from cython.cimports.tfrex.kernels.common.memory import grow_array, new_array
from cython.cimports.tfrex.kernels.common.sizes import FRAME_BYTES, HEADER_BYTES, MAX_MESSAGE_BYTES
from cython.cimports.tfrex.kernels.common.spans import Span, Spans
from cython.cimports.tfrex.kernels.common.text import is_utf8
from cython.cimports.tfrex.kernels.common.wire import FIELD_1, FIELD_2
from cython.cimports.tfrex.kernels.example.encoder import (
    MAX_HEADERS_SIZE,
    FeatureValues,
    get_max_feature_size,
    put_feature,
    put_frame,
    put_header,
    put_key,
)
from cython.cimports.tfrex.kernels.example.scalars import PyFloatScalarObject, PyInt64ScalarObject
from numpy.typing import NDArray

from tfrex.columns.types import RowWithUnset, Steps
from tfrex.errors import RowError
from tfrex.kernels.example.encoder import TOO_LARGE
from tfrex.kernels.example.flat_column import get_sort_key

cnp.import_array()

_FLOAT32 = cython.declare(type, np.float32)
_INT64 = cython.declare(type, np.int64)
_STEPS = cython.declare(type, Steps)
_ROW_WITH_UNSET = cython.declare(type, RowWithUnset)


@cython.cclass
class FeatureEncoderBase:
    """Encodes one feature. Values of `plain_kind` and `plain_count` (-1 for any count) need no coercion.

    With `is_narrow`, integers must also lie from `lowest` to `highest`, and bytes must be UTF-8. float32 must not
    change a float by more than `rounding_tolerance`.
    """

    key = cython.declare(bytes, visibility="readonly")
    is_list = cython.declare(cython.bint, visibility="readonly")
    order = cython.declare(bytes, visibility="readonly")
    plain_kind = cython.declare(cython.int, visibility="public")
    plain_count = cython.declare(cython.Py_ssize_t, visibility="public")
    is_narrow = cython.declare(cython.bint, visibility="public")
    lowest = cython.declare(int64_t, visibility="public")
    highest = cython.declare(int64_t, visibility="public")
    rounding_tolerance = cython.declare(cython.double, visibility="public")

    def __init__(self, key: bytes, is_list: bool):
        self.key, self.is_list, self.order = key, is_list, get_sort_key(key, is_list)
        self.plain_count = -1

    def coerce(self, value: object) -> Any:
        """Convert a value or step to a contiguous int64 or float32 array or to Spans. Return None if it is missing."""
        raise NotImplementedError

    def split_steps(self, value: object) -> Sequence[object] | None:
        """Return the steps of a feature list, or None if it is missing."""
        raise NotImplementedError

    @cython.cfunc
    @cython.final
    @cython.exceptval(check=False)
    def accepts_values(self, values: FeatureValues) -> cython.bint:
        if values.count < 0 or self.plain_count not in (-1, values.count):
            return False
        i: cython.Py_ssize_t
        for i in range(values.count if self.is_narrow else 0):
            if values.kind == KIND_BYTES:
                item: Span = cython.cast(cython.pointer[Span], values.items)[i]
                if not is_utf8(item.start, item.size):
                    return False
            elif not self.lowest <= cython.cast(cython.pointer[int64_t], values.items)[i] <= self.highest:
                return False
        return True


@cython.cclass
class RowEncoder:
    """Encodes and frames rows into a buffer. A row that raises an error leaves the buffer unchanged.

    `find_slot(name, value, row)` returns the encoder for a name that is not in `slots` and for Steps, or None to omit
    the value. `check(slots)` is called for each new combination of encoders.
    """

    slots: dict[str, Any]
    find_slot: Callable[[str, object, Any], FeatureEncoderBase | None]
    check: Callable[[list[Any]], None]
    row_slots: list[FeatureEncoderBase]
    row_values: list[object]
    sorted_slots: list[Any]  # The encoders of the latest row in input order, which `write_order` indexes.
    write_order: list[Any]
    items: cython.pointer[Span]  # Storage for the values of a Python list of any kind.
    item_capacity: cython.Py_ssize_t
    scratch: cnp.ndarray  # One record, written backwards from the end.
    scratch_used: cython.Py_ssize_t
    buffer: cnp.ndarray
    buffer_size: cython.Py_ssize_t
    size = cython.declare(cython.Py_ssize_t, visibility="readonly")
    count = cython.declare(cython.Py_ssize_t, visibility="readonly")

    def __init__(
        self,
        slots: dict[str, Any],
        find_slot: Callable[[str, object, Any], FeatureEncoderBase | None],
        check: Callable[[list[Any]], None],
        buffer_size: cython.Py_ssize_t,
    ):
        self.slots, self.find_slot, self.check, self.buffer_size = slots, find_slot, check, buffer_size
        self.sorted_slots = [None]
        self.scratch = new_array(4096, cnp.NPY_UINT8)
        self.buffer = new_array(0, cnp.NPY_UINT8)

    def __dealloc__(self) -> None:
        free(self.items)

    def take(self) -> NDArray[np.uint8]:
        """Return the buffered frames and start a new buffer."""
        frames = self.buffer[: self.size]
        self.buffer = new_array(0, cnp.NPY_UINT8)
        self.size = self.count = 0
        return frames

    def add_payload(self, payload: bytes) -> bool:
        """Append a serialized record. Return whether the buffer is full."""
        size: cython.Py_ssize_t = len(payload)
        ptr: cython.p_uchar = self._append_frame(size + FRAME_BYTES) + HEADER_BYTES
        memcpy(ptr, PyBytes_AS_STRING(payload), size)
        put_frame(ptr, size)
        return self.size >= self.buffer_size

    def add(self, row: Any) -> bool:
        """Append a mapping. Return whether the buffer is full. Raises RowError."""
        self.row_slots, self.row_values = [], []
        self._collect_values(row, None, 0)
        if self.row_slots != self.sorted_slots:
            self._sort_slots()
        self.scratch_used = 4
        part_end: cython.Py_ssize_t = 4
        in_lists: cython.bint = True
        index: cython.Py_ssize_t
        for index in self.write_order:
            slot: FeatureEncoderBase = self.row_slots[index]
            if in_lists and not slot.is_list:
                part_end, in_lists = self._finish_lists(), False
            self._put_entry(slot, self.row_values[index], type(row) is _ROW_WITH_UNSET)
        if in_lists:
            part_end = self._finish_lists()
        self._set_position(put_header(self._reserve_scratch(MAX_HEADERS_SIZE), FIELD_1, self.scratch_used - part_end))
        if self.scratch_used - 4 > MAX_MESSAGE_BYTES:
            raise RowError(0, TOO_LARGE)
        frame: cython.p_uchar = put_frame(self._reserve_scratch(HEADER_BYTES), self.scratch_used - 4)
        memcpy(self._append_frame(self.scratch_used + HEADER_BYTES), frame, self.scratch_used + HEADER_BYTES)
        return self.size >= self.buffer_size

    @cython.cfunc
    def _collect_values(self, row: Any, prefix: str | None, depth: cython.int) -> None:
        if depth > 100:
            raise RowError(0, "dicts are nested more than 100 deep", prefix)
        for key, value in row.items():
            if not isinstance(key, str):
                raise RowError(0, f"feature names must be str, found {key!r}")
            name = key if prefix is None else prefix + key
            slot = self.slots.get(name)
            if isinstance(value, dict) or (slot is None and isinstance(value, Mapping)):
                self._collect_values(value, name + "/", depth + 1)
                continue
            if value is None and type(row) is not _ROW_WITH_UNSET:
                continue
            if slot is None or type(value) is _STEPS:
                slot = self.find_slot(name, value, row)
            if slot is not None:
                self.row_slots.append(slot)
                self.row_values.append(value)

    @cython.cfunc
    def _sort_slots(self) -> None:
        self.check(self.row_slots)
        orders: list[bytes] = list(map(attrgetter("order"), self.row_slots))
        self.write_order = sorted(range(len(orders)), key=orders.__getitem__, reverse=True)
        self.sorted_slots = self.row_slots

    @cython.cfunc
    def _finish_lists(self) -> cython.Py_ssize_t:
        if self.scratch_used > 4:
            self._set_position(put_header(self._reserve_scratch(MAX_HEADERS_SIZE), FIELD_2, self.scratch_used - 4))
        return self.scratch_used

    @cython.cfunc
    @cython.final
    def _put_entry(self, slot: FeatureEncoderBase, value: object, keep_unset: cython.bint) -> cython.void:
        end: cython.Py_ssize_t = self.scratch_used
        if slot.is_list:
            steps = slot.split_steps(value)
            if steps is None:
                return
            for step in reversed(steps):
                self._put_value(slot, step, FIELD_1, True)
            self._set_position(put_header(self._reserve_scratch(MAX_HEADERS_SIZE), FIELD_2, self.scratch_used - end))
        else:
            self._put_value(slot, value, FIELD_2, keep_unset)
        if self.scratch_used > end:
            key_size: cython.Py_ssize_t = len(slot.key)
            ptr: cython.p_uchar = self._reserve_scratch(MAX_HEADERS_SIZE + key_size)
            self._set_position(put_key(ptr, self.scratch_used - end, slot.key, key_size))

    @cython.cfunc
    @cython.final
    def _put_value(
        self, slot: FeatureEncoderBase, value: object, tag: cython.int, keep_unset: cython.bint
    ) -> cython.void:
        values: FeatureValues = self._get_plain_values(value, slot.plain_kind, slot.rounding_tolerance)
        if not slot.accepts_values(values):
            value = slot.coerce(value)
            if value is None:
                if not keep_unset:
                    return
                values = FeatureValues(KIND_UNSET, cython.NULL, 0)
            elif isinstance(value, Spans):
                values = FeatureValues(KIND_BYTES, cython.cast(Spans, value).items, cython.cast(Spans, value).count)
            else:
                values = self._get_plain_values(value, KIND_FLOAT if value.dtype == np.float32 else KIND_INT64, 0)
                if values.count < 0:
                    raise TypeError("coerce must return a contiguous 1-D int64 or float32 array")
        ptr: cython.p_uchar = self._reserve_scratch(get_max_feature_size(values.kind, values.items, values.count))
        self._set_position(put_feature(ptr, tag, values.kind, values.items, values.count))

    @cython.cfunc
    @cython.final
    def _get_plain_values(self, value: object, kind: cython.int, tolerance: cython.double) -> FeatureValues:
        """Return pointers into `value`. They stay valid because no Python code runs before they are used."""
        values: FeatureValues = FeatureValues(kind, cython.NULL, -1)
        if cnp.PyArray_CheckExact(value):
            array: cnp.ndarray = cython.cast(cnp.ndarray, value)
            type_number: cython.int = cnp.PyArray_TYPE(array)
            matches: cython.bint = (kind == KIND_FLOAT and type_number == cnp.NPY_FLOAT32) or (
                kind == KIND_INT64 and type_number == cnp.NPY_INT64
            )
            if matches and array.ndim == 1 and cnp.PyArray_ISCARRAY_RO(array):
                values.items, values.count = array.data, array.shape[0]
            return values
        is_list: cython.bint = type(value) is list
        count: cython.Py_ssize_t = len(cython.cast(list, value)) if is_list else 1
        if count > self.item_capacity and not grow_array(
            cython.address(self.items), cython.address(self.item_capacity), count, cython.sizeof(Span)
        ):
            raise MemoryError
        i: cython.Py_ssize_t
        for i in range(count):
            if not _store_plain(cython.cast(list, value)[i] if is_list else value, kind, tolerance, self.items, i):
                return values
        if kind:
            values.items, values.count = self.items, count
        return values

    @cython.cfunc
    @cython.final
    def _reserve_scratch(self, capacity: cython.Py_ssize_t) -> cython.p_uchar:
        """Return the write position in `scratch`, with at least `capacity` free bytes below it."""
        size: cython.Py_ssize_t = self.scratch.shape[0]
        if size - self.scratch_used < capacity:
            larger: cnp.ndarray = new_array(2 * size + capacity, cnp.NPY_UINT8)
            start: cython.Py_ssize_t = size - self.scratch_used
            memcpy(larger.data + size + capacity + start, self.scratch.data + start, self.scratch_used)
            self.scratch, size = larger, 2 * size + capacity
        return cython.cast(cython.p_uchar, self.scratch.data) + size - self.scratch_used

    @cython.cfunc
    @cython.final
    @cython.exceptval(check=False)
    def _set_position(self, ptr: cython.p_uchar) -> cython.void:
        self.scratch_used = cython.cast(cython.p_uchar, self.scratch.data) + self.scratch.shape[0] - ptr

    @cython.cfunc
    @cython.final
    def _append_frame(self, frame_size: cython.Py_ssize_t) -> cython.p_uchar:
        """Reserve `frame_size` bytes at the end of the buffer, and return a pointer to them."""
        if self.buffer.shape[0] - self.size < frame_size:
            larger: cnp.ndarray = new_array(self.size + frame_size + self.buffer_size * 3 // 2, cnp.NPY_UINT8)
            memcpy(larger.data, self.buffer.data, self.size)
            self.buffer = larger
        self.size += frame_size
        self.count += 1
        return cython.cast(cython.p_uchar, self.buffer.data) + self.size - frame_size


@cython.cfunc
@cython.inline
def _store_plain(
    value: object, kind: cython.int, tolerance: cython.double, items: cython.pointer[Span], i: cython.Py_ssize_t
) -> cython.bint:
    """Store `value` at index `i` of an array of `kind`. Return False if it needs coercion or is invalid."""
    if kind == KIND_INT64:
        integers: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], items)
        overflow: cython.int = 0
        if type(value) is int or type(value) is bool:
            integers[i] = PyLong_AsLongLongAndOverflow(value, cython.address(overflow))
            return not overflow
        if type(value) is _INT64:
            integers[i] = cython.cast(cython.pointer[PyInt64ScalarObject], value).obval
            return True
    elif kind == KIND_FLOAT:
        if isinstance(value, float):
            exact: cython.double = PyFloat_AS_DOUBLE(value)
            rounded: cython.float = cython.cast(cython.float, exact)
            cython.cast(cython.p_float, items)[i] = rounded
            return not fabs(rounded - exact) > tolerance  # The difference is NaN for NaN and for infinity.
        if type(value) is _FLOAT32:
            cython.cast(cython.p_float, items)[i] = cython.cast(cython.pointer[PyFloatScalarObject], value).obval
            return True
    elif kind == KIND_BYTES:
        if isinstance(value, bytes):
            items[i] = Span(cython.cast(cython.p_const_uchar, PyBytes_AS_STRING(value)), PyBytes_GET_SIZE(value))
            return True
        if isinstance(value, str):
            try:
                text: cython.p_const_char = PyUnicode_AsUTF8AndSize(value, cython.address(items[i].size))
            except UnicodeEncodeError:
                return False
            items[i].start = cython.cast(cython.p_const_uchar, text)
            return True
    return False
