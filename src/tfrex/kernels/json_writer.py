"""Writes decoded columns as JSON, in the form that `tfrex.convert.jsonl.writer` describes."""

from collections.abc import Sequence

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.math import frexp
from cython.cimports.libc.stdint import int64_t, uint32_t, uint64_t
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memchr, memcpy, strlen
from cython.cimports.tfrex.kernels.common.gil import reacquire_gil, release_gil
from cython.cimports.tfrex.kernels.common.kinds import KIND_BYTES, KIND_FLOAT, KIND_INT64, KIND_STEPS, KIND_UNSET
from cython.cimports.tfrex.kernels.common.memory import grow_array, new_array
from cython.cimports.tfrex.kernels.common.spans import Span
from cython.cimports.tfrex.kernels.common.text import is_utf8
from cython.cimports.tfrex.kernels.common.varints import read_varints
from cython.cimports.tfrex.kernels.common.words import load32
from cython.cimports.tfrex.kernels.example.columns import Cell, Column, get_cell
from cython.cimports.tfrex.kernels.json_writer import JsonWriter
from numpy.typing import NDArray

cnp.import_array()

_HEX = cython.declare(cython.p_const_char, b"0123456789abcdef")
_BASE64 = cython.declare(cython.p_const_char, b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/")
_RESERVED_BYTES = cython.declare(cython.Py_ssize_t, 64)  # Each reservation leaves this much for tags and punctuation.
_NUMBER_BYTES = cython.declare(cython.Py_ssize_t, 32)

_POWERS = np.array([float(f"1e{exponent}") for exponent in range(-64, 64)])
_POW10 = cython.declare(cython.p_double, cython.cast(cython.p_double, cython.cast(cnp.ndarray, _POWERS).data) + 64)


@cython.cclass
class JsonCells:
    """The JSON value of each cell of a column.

    Values of `plain_kind` go without a tag, and so do its empty lists if `bare_empty`. A single value is written
    without brackets unless `as_list`. `stored_key` is JSON text, for a feature list that goes by another name.
    """

    column: Column
    writer: JsonWriter
    ends: cnp.ndarray

    def __init__(
        self, column: Column, plain_kind: int, as_list: bool, bare_empty: bool, stored_key: bytes | None = None
    ):
        writer: cython.pointer[JsonWriter] = cython.address(self.writer)
        values: Column = column if column.steps is None else column.steps
        writer.plain_kind, writer.as_list, writer.bare_empty = plain_kind, as_list, bare_empty
        writer.run, writer.step = values.runs.items, values.cells.items
        ending: bytes = b"]}" if stored_key is None else b'],"$key":' + stored_key + b"}"
        writer.steps_ending = ending
        self.column, self.ends = column, new_array(column.cells.count + 1, cnp.NPY_INT64)
        ends: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], self.ends.data)
        index: cython.Py_ssize_t = 0
        ends[0] = 0
        state = release_gil(16 * values.runs.nbytes)
        if _reserve_bytes(writer, 2 * values.runs.nbytes + 4 * column.cells.count):
            while index < column.cells.count and _put_cell(writer, get_cell(cython.address(column.cells), index)):
                index += 1
                ends[index] = writer.size
        reacquire_gil(state)
        if index < column.cells.count or writer.text == cython.NULL:
            raise MemoryError

    def text(self) -> tuple[NDArray[np.int64], bytes]:
        """Return the offsets of the cells, and their concatenated JSON text."""
        return self.ends, self.writer.text[: self.writer.size]

    def __dealloc__(self) -> None:
        free(self.writer.text)
        free(self.writer.numbers)


def join_objects(labels: Sequence[bytes], parts: Sequence[JsonCells], rows: cython.Py_ssize_t) -> bytes:
    """Return one JSON line per row. Each label is a quoted name and a colon. The cost is per cell, not per key."""
    array: cnp.ndarray = np.zeros(rows + 1, np.int64)
    positions: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], array.data)
    label: bytes
    part: JsonCells
    ends: cython.pointer[int64_t]
    i: cython.Py_ssize_t
    label_size: cython.Py_ssize_t
    pairs = list(zip(labels, parts, strict=True))
    for label, part in pairs:
        if part.column.rows != rows:
            raise ValueError("the columns differ in length")
        ends, label_size = cython.cast(cython.pointer[int64_t], part.ends.data), len(label)
        for i in range(part.column.cells.count):
            positions[get_cell(cython.address(part.column.cells), i).row] += 1 + label_size + ends[i + 1] - ends[i]
    total: int64_t = 0
    for i in range(rows + 1):
        positions[i], total = total, total + max(positions[i], 1) + 2
    starts: cnp.ndarray = array.copy()
    lines: cnp.ndarray = new_array(positions[rows], cnp.NPY_UINT8)
    out: cython.p_char = lines.data
    for label, part in pairs:
        name: cython.p_const_char = label
        ends, label_size = cython.cast(cython.pointer[int64_t], part.ends.data), len(label)
        state = release_gil(ends[part.column.cells.count] + label_size * part.column.cells.count)
        for i in range(part.column.cells.count):
            ptr: cython.p_char = out + positions[get_cell(cython.address(part.column.cells), i).row]
            ptr[0] = ord(",")
            memcpy(ptr + 1, name, label_size)
            memcpy(ptr + 1 + label_size, part.writer.text + ends[i], ends[i + 1] - ends[i])
            positions[get_cell(cython.address(part.column.cells), i).row] += 1 + label_size + ends[i + 1] - ends[i]
        reacquire_gil(state)
    ends = cython.cast(cython.pointer[int64_t], starts.data)
    for i in range(rows):
        out[ends[i]] = ord("{")  # Overwrites the first comma.
        memcpy(out + ends[i + 1] - 2, cython.cast(cython.p_const_char, b"}\n"), 2)
    return lines.tobytes()


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _reserve_bytes(writer: cython.pointer[JsonWriter], size: cython.Py_ssize_t) -> cython.bint:
    needed: cython.Py_ssize_t = writer.size + size + _RESERVED_BYTES
    return needed <= writer.capacity or grow_array(
        cython.address(writer.text), cython.address(writer.capacity), needed, 1
    )


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _put_raw(writer: cython.pointer[JsonWriter], text: cython.p_const_char) -> cython.void:
    size: cython.Py_ssize_t = strlen(text)
    memcpy(writer.text + writer.size, text, size)
    writer.size += size


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _put_cell(writer: cython.pointer[JsonWriter], cell: Cell) -> cython.bint:
    """Return False if out of memory, as does `_put_values`."""
    if not _reserve_bytes(writer, 0):
        return False
    if cell.kind == KIND_UNSET:
        _put_raw(writer, b"null")
        return True
    if cell.kind == KIND_STEPS:
        _put_raw(writer, b'{"$steps":[')
        for _ in range(cell.count):
            writer.step += 1
            if not _put_cell(writer, writer.step[-1]):
                return False
            _put_raw(writer, b",")
        writer.size -= cell.count > 0
        if not _reserve_bytes(writer, strlen(writer.steps_ending)):
            return False
        _put_raw(writer, writer.steps_ending)
        return True
    is_tagged: cython.bint = cell.kind != writer.plain_kind or not (cell.count or writer.bare_empty)
    is_list: cython.bint = is_tagged or writer.as_list or cell.count != 1
    if is_tagged and cell.kind == KIND_BYTES:
        _put_raw(writer, b'{"$bytes_list":')
    elif is_tagged and cell.kind == KIND_FLOAT:
        _put_raw(writer, b'{"$float_list":')
    elif is_tagged:
        _put_raw(writer, b'{"$int64_list":')
    if is_list:
        _put_raw(writer, b"[")
    if cell.count and not _put_values(writer, cell):
        return False
    if is_list:
        _put_raw(writer, b"]")
    if is_tagged:
        _put_raw(writer, b"}")
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _put_values(writer: cython.pointer[JsonWriter], cell: Cell) -> cython.bint:
    runs: cython.pointer[Span] = writer.run
    writer.run += cell.runs
    i: cython.Py_ssize_t
    k: cython.Py_ssize_t
    if cell.kind != KIND_BYTES and not _reserve_bytes(writer, _NUMBER_BYTES * cell.count):
        return False
    if cell.kind == KIND_INT64:
        if cell.count > writer.number_capacity and not grow_array(
            cython.address(writer.numbers), cython.address(writer.number_capacity), cell.count, 8
        ):
            return False
        if not read_varints(runs, cell.runs, writer.numbers, cell.count):
            return False
        for i in range(cell.count):
            number: uint64_t = writer.numbers[i]
            if number >> 63:
                _put_raw(writer, b"-")
                number = ~number + 1
            _put_digits(writer, number, 1)
            _put_raw(writer, b",")
    elif cell.kind == KIND_FLOAT:
        for i in range(cell.runs):
            for k in range(runs[i].size >> 2):
                _put_float(writer, load32(runs[i].start + 4 * k))
                _put_raw(writer, b",")
    else:
        for i in range(cell.runs):
            item: Span = runs[i]
            is_text: cython.bint = is_utf8(item.start, item.size) and memchr(item.start, 0, item.size) == cython.NULL
            if not _reserve_bytes(writer, (6 if is_text else 2) * item.size):
                return False
            if is_text:
                _put_text(writer, item)
            else:
                _put_base64(writer, item)
            _put_raw(writer, b",")
    writer.size -= 1
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _put_digits(writer: cython.pointer[JsonWriter], number: uint64_t, width: cython.int) -> cython.void:
    """Write `number` in decimal, zero-padded to `width` digits."""
    size: cython.int = 1
    bound: uint64_t = 10
    while size < 19 and number >= bound:
        size += 1
        bound *= 10
    size = max(size, width)
    ptr: cython.p_char = writer.text + writer.size
    writer.size += size
    while size:
        size -= 1
        ptr[size] = ord("0") + number % 10
        number //= 10


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _put_hex(writer: cython.pointer[JsonWriter], number: uint32_t, width: cython.int) -> cython.void:
    i: cython.int
    for i in range(width):
        writer.text[writer.size + i] = _HEX[number >> 4 * (width - 1 - i) & 15]
    writer.size += width


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _put_float(writer: cython.pointer[JsonWriter], bits: uint32_t) -> cython.void:
    """Write a short decimal that round-trips to `bits`, always with a point or an exponent."""
    magnitude: uint32_t = bits << 1 >> 1
    if magnitude >= 0x7F800000:
        _put_raw(writer, b'{"$float":"')
        if magnitude != 0x7F800000 and magnitude != 0x7FC00000:
            _put_raw(writer, b"0x")
            _put_hex(writer, bits, 8)
        else:
            if bits >> 31:
                _put_raw(writer, b"-")
            if magnitude == 0x7F800000:
                _put_raw(writer, b"Infinity")
            else:
                _put_raw(writer, b"NaN")
        _put_raw(writer, b'"}')
        return
    if bits >> 31:
        _put_raw(writer, b"-")
    value: cython.float = 0
    memcpy(cython.address(value), cython.address(magnitude), 4)
    if value < 1e16 and value == cython.cast(uint64_t, value):  # Whole numbers show all their digits.
        _put_digits(writer, cython.cast(uint64_t, value), 1)
        _put_raw(writer, b".0")
        return
    power_of_two: cython.int = 0
    frexp(value, cython.address(power_of_two))
    first: cython.int = (power_of_two * 1233 + (64 << 12) >> 12) - 64  # 1233 / 4096 is log10(2).
    first -= value < _POW10[first]
    # The value is digits * 10**last. Nine digits always suffice, and a normal float that needs under six gets zeros.
    last: cython.int = first - (5 if magnitude >> 23 else 0)
    digits: uint64_t
    while True:
        digits = cython.cast(uint64_t, value * _POW10[-last] + 0.5)
        # The margin covers the rounding of these doubles, and of a reader that goes by way of a double.
        low: cython.float = cython.cast(cython.float, digits * _POW10[last] * (1 - 1e-15))
        high: cython.float = cython.cast(cython.float, digits * _POW10[last] * (1 + 1e-15))
        if (low == value and high == value) or last <= first - 8:
            break
        last -= 1
    first += digits >= _POW10[first - last + 1]
    while digits % 10 == 0:
        digits //= 10
        last += 1
    is_scientific: cython.bint = first < -4 or last >= 0
    decimals: cython.int = first - last if is_scientific else -last
    unit: uint64_t = cython.cast(uint64_t, _POW10[decimals])
    _put_digits(writer, digits // unit, 1)
    if decimals:
        _put_raw(writer, b".")
        _put_digits(writer, digits % unit, decimals)
    if is_scientific:
        _put_raw(writer, b"e")
        if first < 0:
            _put_raw(writer, b"-")
        _put_digits(writer, max(first, -first), 1)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _put_text(writer: cython.pointer[JsonWriter], item: Span) -> cython.void:
    """Write a JSON string, also escaping DEL, C1 controls, line separators and bidirectional controls."""
    _put_raw(writer, b'"')
    ptr: cython.p_const_uchar = item.start
    end: cython.p_const_uchar = ptr + item.size
    while ptr < end:
        out: cython.p_char = writer.text + writer.size
        while ptr < end and ptr[0] >= 0x20 and ptr[0] not in (0x22, 0x5C, 0x7F, 0xC2, 0xE2):
            out[0] = ptr[0]
            out += 1
            ptr += 1
        writer.size = out - writer.text
        if ptr == end:
            break
        point: uint32_t = ptr[0]
        width: cython.int = 1
        if point == 0xC2:
            point, width = ptr[1], 2
        elif point == 0xE2:
            point, width = 0x2000 | (ptr[1] & 0x3F) << 6 | ptr[2] & 0x3F, 3
        if point == 0x0A:
            _put_raw(writer, b"\\n")
        elif point == 0x09:
            _put_raw(writer, b"\\t")
        elif point == 0x0D:
            _put_raw(writer, b"\\r")
        elif point == 0x22:
            _put_raw(writer, b'\\"')
        elif point == 0x5C:
            _put_raw(writer, b"\\\\")
        elif point < 0xA0 or 0x2028 <= point <= 0x202E or 0x2066 <= point <= 0x2069:
            _put_raw(writer, b"\\u")
            _put_hex(writer, point, 4)
        else:
            memcpy(out, ptr, width)
            writer.size += width
        ptr += width
    _put_raw(writer, b'"')


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _put_base64(writer: cython.pointer[JsonWriter], item: Span) -> cython.void:
    _put_raw(writer, b'{"$base64":"')
    out: cython.p_char = writer.text + writer.size
    ptr: cython.p_const_uchar = item.start
    left: cython.Py_ssize_t = item.size
    while left > 0:
        group: uint32_t = ptr[0] << 16 | (ptr[1] << 8 if left > 1 else 0) | (ptr[2] if left > 2 else 0)
        out[0] = _BASE64[group >> 18]
        out[1] = _BASE64[group >> 12 & 63]
        out[2] = _BASE64[group >> 6 & 63] if left > 1 else ord("=")
        out[3] = _BASE64[group & 63] if left > 2 else ord("=")
        out += 4
        ptr += min(3, left)
        left -= 3
    writer.size = out - writer.text
    _put_raw(writer, b'"}')
