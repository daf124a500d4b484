cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t

cdef enum:
    BINS = 40
    CHUNK = 1024  # Values per chunk: few enough that the second pass reads them from the CPU cache.
    UNROLL = 4

ctypedef int64_t Bins[BINS]
ctypedef float Floats[CHUNK]

# Each value's bin, and its difference from the chunk's minimum.
cdef struct Chunk:
    int32_t slots[CHUNK]
    double deltas[CHUNK]

# Several of each counter, so that no addition waits for the one before it.
cdef struct PartialSums:
    int32_t bins[UNROLL][BINS]
    double sums[UNROLL]
    double squares[UNROLL]

@cython.final
cdef class Distribution:
    cdef readonly bint is_float
    cdef readonly int64_t count, nans, infinities, zeros
    cdef readonly int exponent
    cdef readonly int64_t first_bin
    cdef Bins bins
    cdef int64_t low, high
    cdef double low_float, high_float
    cdef int64_t origin           # The first integer, which `center` is measured from.
    cdef double center            # The mean so far.
    cdef readonly double squares  # The sum of squared deviations from it.
    cdef int64_t sum_high, sum_low

    cdef void init_constant(self, uint32_t value, int64_t count) noexcept
    cdef void merge(self, Distribution other) noexcept
