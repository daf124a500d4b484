from libc.stdint cimport uint64_t
from tfrex.kernels.common.spans cimport Span
from tfrex.kernels.example.decoder_state cimport DecoderState

# A run is one value if the word that it ends with has these bits under this mask.
cdef struct ScalarTest:
    uint64_t mask, bits

cdef Py_ssize_t read_records(DecoderState* state, const Span* records, Py_ssize_t stop) noexcept nogil
