"""Extracts one field from many protobuf messages at once, so that parsing TensorProtos needs no Python loop."""

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.stdlib import free
from cython.cimports.libc.string import memset
from cython.cimports.tfrex.kernels.common.memory import grow_array, new_array
from cython.cimports.tfrex.kernels.common.spans import Span, Spans, adopt_spans, allocate_spans, copy_spans
from cython.cimports.tfrex.kernels.common.varints import count_varints, read_varints
from cython.cimports.tfrex.kernels.common.wire import WireField, read_field
from numpy.typing import NDArray

from tfrex.errors import RowError

cnp.import_array()


def find_field(messages: Spans, number: cython.uint, wire_types: cython.uint) -> tuple[Spans, NDArray[np.int64]]:
    """Return the bodies of field `number`, and the offsets that partition them by message. Raises RowError.

    `wire_types` has the bit `1 << wire type` set for each accepted wire type.
    """
    array: cnp.ndarray = new_array(messages.count + 1, cnp.NPY_INT64)
    offsets: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], array.data)
    capacity: cython.Py_ssize_t = messages.count
    bodies: cython.pointer[Span] = allocate_spans(capacity)
    count: cython.Py_ssize_t = 0
    i: cython.Py_ssize_t
    for i in range(messages.count):
        offsets[i] = count
        ptr: cython.p_const_uchar = messages.items[i].start
        end: cython.p_const_uchar = ptr + messages.items[i].size
        while ptr < end:
            field: WireField = read_field(ptr, end, 0)
            if field.end == cython.NULL:
                free(bodies)
                raise RowError(i, "the value does not parse as a protobuf message")
            if field.tag >> 3 == number and wire_types >> (field.tag & 7) & 1:
                if count == capacity and not grow_array(
                    cython.address(bodies), cython.address(capacity), 0, cython.sizeof(Span)
                ):
                    free(bodies)
                    raise MemoryError
                bodies[count] = Span(field.body, field.end - field.body)
                count += 1
            ptr = field.end
    offsets[messages.count] = count
    return adopt_spans(bodies, count, messages), array


def decode_varints(runs: Spans) -> NDArray[np.int64]:
    """Decode all varints in `runs`, which are packed runs or the bodies of unpacked fields. Raises RowError."""
    i: cython.Py_ssize_t
    for i in range(runs.count):
        if runs.items[i].size and runs.items[i].start[runs.items[i].size - 1] & 0x80:
            raise RowError(i, "the last varint is cut short: its final byte has the continuation bit set")
    # The word-wise readers look at up to 8 bytes before a run, and these runs may start their buffer.
    padded: cnp.ndarray = new_array(8 + runs.nbytes, cnp.NPY_UINT8)
    start: cython.p_uchar = cython.cast(cython.p_uchar, padded.data) + 8
    memset(padded.data, 0, 8)
    copy_spans(runs.items, runs.count, start)
    joined: Span = Span(start, runs.nbytes)
    count: cython.Py_ssize_t = count_varints(start, joined.size) if joined.size else 0
    if count < 0:
        raise RowError(0, "a varint is longer than the maximum of 10 bytes")
    numbers: cnp.ndarray = new_array(count, cnp.NPY_INT64)
    read_varints(cython.address(joined), count > 0, cython.cast(cython.pointer[int64_t], numbers.data), count)
    return numbers
