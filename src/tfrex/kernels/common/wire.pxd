from libc.stdint cimport uint32_t

# A protobuf field. `end` is NULL if it is malformed.
cdef struct WireField:
    uint32_t tag
    const unsigned char* body
    const unsigned char* end

# Tags: the first three length-delimited fields, and field 1 as an unpacked number.
cdef enum:
    FIELD_1 = 0x0a
    FIELD_2 = 0x12
    FIELD_3 = 0x1a
    VARINT_1 = 0x08
    FIXED32_1 = 0x0d

cdef WireField parse_field(const unsigned char* ptr, const unsigned char* end, int depth) noexcept nogil

# The field at `ptr`, which lies before `end`. Nearly all are length-delimited and short, and that case is inlined.
cdef inline WireField read_field(const unsigned char* ptr, const unsigned char* end, int depth) noexcept nogil:
    cdef WireField field
    cdef Py_ssize_t size
    if end - ptr > 2 and ptr[0] & 0x87 == 2 and ptr[0] > 2:
        field.tag, field.body, size = ptr[0], ptr + 2, ptr[1]
        if size & 0x80:
            field.body, size = ptr + 3, size & 0x7f | ptr[2] << 7
        if size < 0x4000 and size <= end - field.body:
            field.end = field.body + size
            return field
    return parse_field(ptr, end, depth)
