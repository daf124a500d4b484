from libc.stdint cimport int64_t

# How `count` items divide into rows: by `offsets`, or else `width` to a row.
cdef struct Partition:
    int64_t* offsets
    Py_ssize_t width
    Py_ssize_t count
    char* missing

cdef struct ColumnView:
    const char* key
    Py_ssize_t key_size
    int kind
    char* values
    Py_ssize_t item_size
    bint is_list
    Partition cells
    Partition steps
    bint is_short  # Whether it is one value in each record, under a key that fits in `head`.
    unsigned char head[32]  # It ends in the entry's header, with a gap for the size, and the key's field.

cdef class FlatColumn:
    cdef ColumnView source
    cdef Py_ssize_t rows
    cdef list references
    cdef readonly bytes order
    cdef readonly Py_ssize_t bound  # Of the encoded size of all rows.

    cdef Partition _build_partition(self, object spec, Py_ssize_t rows, Py_ssize_t count)
