# KIND_BYTES, KIND_FLOAT and KIND_INT64 equal the field numbers of the three lists in a Feature.
cdef enum:
    KIND_ABSENT = 0
    KIND_BYTES = 1
    KIND_FLOAT = 2
    KIND_INT64 = 3
    KIND_UNSET = 4
    KIND_STEPS = 5
