"""Protobuf's wire format, with protobuf's own limits on tags, lengths and nesting."""

import cython
from cython.cimports.libc.stdint import uint32_t, uint64_t
from cython.cimports.tfrex.kernels.common.wire import WireField


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _read_varint(
    ptr: cython.p_const_uchar, end: cython.p_const_uchar, max_bytes: cython.int, value: cython.pointer[uint64_t]
) -> cython.p_const_uchar:
    value[0] = 0
    i: cython.int
    for i in range(min(max_bytes, end - ptr)):
        value[0] |= cython.cast(uint64_t, ptr[i] & 0x7F) << 7 * i
        if ptr[i] < 0x80:
            return ptr + i + 1
    return cython.NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def parse_field(ptr: cython.p_const_uchar, end: cython.p_const_uchar, depth: cython.int) -> WireField:
    """Parse the field at `ptr`, in a message at nesting level `depth`."""
    field: WireField = _parse_field_or_end(ptr, end, depth)
    if field.tag & 7 == 4:
        field.end = cython.NULL
    return field


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _parse_field_or_end(ptr: cython.p_const_uchar, end: cython.p_const_uchar, depth: cython.int) -> WireField:
    number: uint64_t = 0
    ptr = _read_varint(ptr, end, 5, cython.address(number))
    field: WireField = WireField(cython.cast(uint32_t, number), ptr, cython.NULL)
    if ptr == cython.NULL or number >> 32 or number < 8:
        return field
    wire_type: cython.int = field.tag & 7
    if wire_type == 0:
        field.end = _read_varint(ptr, end, 10, cython.address(number))
    elif wire_type == 1 and end - ptr >= 8:
        field.end = ptr + 8
    elif wire_type == 5 and end - ptr >= 4:
        field.end = ptr + 4
    elif wire_type == 2:
        field.body = _read_varint(ptr, end, 5, cython.address(number))
        if field.body != cython.NULL and number <= cython.cast(uint64_t, end - field.body):
            field.end = field.body + number
    elif wire_type == 3 and depth < 100:
        inner: WireField = _parse_field_or_end(ptr, end, depth + 1)
        while inner.end != cython.NULL and inner.tag & 7 != 4:
            inner = _parse_field_or_end(inner.end, end, depth + 1)
        if inner.tag == field.tag + 1:
            field.end = inner.end
    elif wire_type == 4:
        field.end = ptr
    return field
