from libc.stdint cimport int32_t, uint32_t, uint64_t
from tfrex.kernels.example.columns cimport Cells
from tfrex.kernels.common.spans cimport Span

# The cells and value spans decoded so far for one key.
cdef struct Builder:
    Span* runs
    Py_ssize_t run_count
    uint32_t scalar_kind  # Unless it is 0, run `i` is all that row `i` has, and the cells are not written.
    bint is_list
    Span key
    uint64_t hash
    Cells cells
    Cells steps
    Py_ssize_t run_capacity
    Py_ssize_t run_bytes

# A key of up to 24 bytes, as three words that may overlap.
cdef struct RecentKey:
    uint64_t first, middle, last
    Py_ssize_t size
    Builder* builder

cdef struct DecoderState:
    RecentKey* recent  # A direct-mapped cache in front of `table`.
    Py_ssize_t recent_mask
    Builder* builders
    Py_ssize_t builder_count
    Py_ssize_t builder_capacity
    int32_t* table  # Open addressing. A slot holds a builder's index plus one.
    Py_ssize_t table_mask
    Builder discard  # Receives unrequested features, which are still validated.
    Py_ssize_t max_keys  # New keys get a builder while there are fewer than this.
    bint refuse_others
    uint32_t row
    Py_ssize_t expected_cells  # The initial capacity of a builder.
    bint unknown_fields
    int error
    Span unexpected_key

# Values of `DecoderState.error`.
cdef enum:
    MALFORMED = 0
    UNKNOWN_ONLY = 1
    UNKNOWN_IN_ENTRY = 2
    CONTROL_IN_KEY = 3
    UNEXPECTED_KEY = 4
    NO_MEMORY = 5

cdef bint init_decoder(DecoderState* state, Py_ssize_t nbytes) noexcept nogil
cdef void free_decoder(DecoderState* state) noexcept nogil
cdef bint request_key(DecoderState* state, Span key, bint is_list) noexcept nogil
cdef Builder* find_builder(DecoderState* state, Span key, bint is_list) noexcept nogil
cdef void expect_scalars(Builder* builder, Py_ssize_t rows) noexcept nogil
cdef void materialize_cells(Builder* builder) noexcept nogil
cdef void finish_builder(Builder* builder) noexcept nogil
