"""The byte ranges and checksums of the features and values in serialized Examples."""

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.libc.stdint import int64_t, uint32_t
from cython.cimports.tfrex.kernels.common.gil import reacquire_gil, release_gil
from cython.cimports.tfrex.kernels.common.memory import new_array
from cython.cimports.tfrex.kernels.common.spans import Span, Spans
from cython.cimports.tfrex.kernels.common.wire import FIELD_1, WireField, read_field
from cython.cimports.tfrex.kernels.framing.crc32c import crc32c_init, crc32c_update
from numpy.typing import NDArray

cnp.import_array()
crc32c_init()


def compute_checksums(spans: Spans) -> NDArray[np.int64]:
    """Return the unmasked CRC-32C of each of `spans`."""
    array: cnp.ndarray = new_array(len(spans), cnp.NPY_INT64)
    checksums: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], array.data)
    i: cython.Py_ssize_t
    state = release_gil(spans.nbytes // 8)
    for i in range(spans.count):
        checksums[i] = _compute_checksum(spans.items[i].start, spans.items[i].size)
    reacquire_gil(state)
    return array


def get_addresses(spans: Spans) -> NDArray[np.int64]:
    """Return the address of each of `spans`. The difference of two is the offset of a value in its payload."""
    array: cnp.ndarray = new_array(len(spans), cnp.NPY_INT64)
    addresses: cython.pointer[int64_t] = cython.cast(cython.pointer[int64_t], array.data)
    i: cython.Py_ssize_t
    for i in range(spans.count):
        addresses[i] = cython.cast(cython.Py_ssize_t, spans.items[i].start)
    return array


def locate_features(payloads: Spans, row: cython.Py_ssize_t) -> dict[bytes, tuple[int, int, int]]:
    """Return the offset, size and checksum of each key's last map entry, with its header, in one valid payload."""
    if not 0 <= row < len(payloads):
        raise IndexError(row)
    payload: Span = payloads.items[row]
    ptr: cython.p_const_uchar = payload.start
    features = {}
    while ptr < payload.start + payload.size:
        section: WireField = _read_valid_field(ptr, payload.start + payload.size)
        ptr = section.body
        while section.tag == FIELD_1 and ptr < section.end:
            entry: WireField = _read_valid_field(ptr, section.end)
            if entry.tag == FIELD_1:
                size: cython.Py_ssize_t = entry.end - ptr
                features[_read_key(entry)] = ptr - payload.start, size, _compute_checksum(ptr, size)
            ptr = entry.end
        ptr = section.end
    return features


@cython.cfunc
def _read_key(entry: WireField) -> bytes:
    key: bytes = b""
    ptr: cython.p_const_uchar = entry.body
    while ptr < entry.end:
        field: WireField = _read_valid_field(ptr, entry.end)
        if field.tag == FIELD_1:
            key = field.body[: field.end - field.body]
        ptr = field.end
    return key


@cython.cfunc
def _read_valid_field(ptr: cython.p_const_uchar, end: cython.p_const_uchar) -> WireField:
    field: WireField = read_field(ptr, end, 0)
    if field.end == cython.NULL:
        raise ValueError("expected a valid Example, found a malformed protobuf field")
    return field


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _compute_checksum(start: cython.p_const_uchar, size: cython.Py_ssize_t) -> uint32_t:
    return ~crc32c_update(cython.cast(uint32_t, -1), start, size)
