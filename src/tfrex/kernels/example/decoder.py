"""The decoder of Example and SequenceExample.

It validates each record as protobuf does and stores the spans of each key's values. Callers copy the values from
those spans directly into arrays of the final size.
"""

from collections.abc import Sequence
from typing import Any

import cython
from cython.cimports.cpython.unicode import PyUnicode_DecodeUTF8
from cython.cimports.tfrex.kernels.common.gil import reacquire_gil, release_gil
from cython.cimports.tfrex.kernels.common.sizes import MAX_MESSAGE_BYTES
from cython.cimports.tfrex.kernels.common.spans import Span, Spans, adopt_spans
from cython.cimports.tfrex.kernels.example.columns import Column, new_column
from cython.cimports.tfrex.kernels.example.decoder_state import (
    NO_MEMORY,
    UNEXPECTED_KEY,
    Builder,
    DecoderState,
    expect_scalars,
    finish_builder,
    free_decoder,
    init_decoder,
    request_key,
)
from cython.cimports.tfrex.kernels.example.parser import read_records

from tfrex.errors import ErrorCode, Hint, Message, Option, RowError

_ERROR_REASONS = (
    "the payload does not parse as either protobuf message",
    "the payload has only protobuf fields that neither message defines",
    "a feature entry has a protobuf field other than its name and value",
    "a feature has no value and its name contains control characters, so this is probably another protobuf message",
)
_OTHER_PAYLOADS_HINT = Hint(
    "For other payloads, use tfrex.read_records, or tfrex.open with message=bytes or message=YourProtobufClass",
    cli="`tfrex head` shows what it holds",
)


def decode_columns(
    payloads: Spans, keys: Sequence[tuple[bytes, bool]], refuse_others: cython.bint = False
) -> list[Column]:
    """Return a Column for each of the distinct (key, is a feature list) pairs in `keys`. Raises RowError."""
    return _decode_records(payloads, tuple(keys), 0, refuse_others)


def discover_columns(payloads: Spans, max_keys: cython.Py_ssize_t = 1 << 20) -> list[Column]:
    """Return a Column for every key, in order of first appearance. Raises RowError."""
    return _decode_records(payloads, (), max_keys, True)


def find_examples(payloads: Spans) -> bytearray:
    """Return one byte per payload: 1 if it is a valid Example or SequenceExample, and otherwise 0."""
    is_valid: bytearray = bytearray(b"\1") * len(payloads)
    out: cython.p_char = is_valid
    decoder = cython.declare(DecoderState)
    state: cython.pointer[DecoderState] = cython.address(decoder)
    has_memory: cython.bint = init_decoder(state, payloads.nbytes)
    thread_state = release_gil(4 * payloads.nbytes)
    while has_memory and read_records(state, payloads.items, payloads.count) < payloads.count:
        out[state.row] = False
        has_memory = state.error != NO_MEMORY
        state.row += 1
    reacquire_gil(thread_state)
    free_decoder(state)
    if not has_memory:
        raise MemoryError
    return is_valid


@cython.cfunc
def _decode_records(
    payloads: Spans, keys: tuple[Any, ...], max_keys: cython.Py_ssize_t, refuse_others: cython.bint
) -> list[Column]:
    rows: cython.Py_ssize_t = len(payloads)
    if rows > MAX_MESSAGE_BYTES or payloads.nbytes >> 33:
        size = f"{rows:,} records and {payloads.nbytes:,} bytes"
        raise RowError(0, f"the batch has {size}, but the limits are 2**31 records and 8 GiB; use smaller batches")
    decoder = cython.declare(DecoderState)
    state: cython.pointer[DecoderState] = cython.address(decoder)
    i: cython.Py_ssize_t
    try:
        if not init_decoder(state, payloads.nbytes if rows > 1 else 0):
            raise MemoryError
        state.max_keys, state.refuse_others = max_keys, refuse_others
        key: bytes
        for key, is_list in keys:
            key_span: Span = Span(cython.cast(cython.p_const_uchar, key), len(key))
            if not request_key(state, key_span, is_list):
                raise MemoryError
        thread_state = release_gil(4 * payloads.nbytes)
        # A key in the first record is likely to be in all of them; one that comes later, in few.
        state.expected_cells = rows if rows and payloads.items[0].size * rows <= 4 * payloads.nbytes else 0
        if read_records(state, payloads.items, min(rows, 1)):
            for i in range(state.builder_count):
                expect_scalars(state.builders + i, rows)
            state.expected_cells = 0
            for i in range(state.builder_count if read_records(state, payloads.items, rows) == rows else 0):
                finish_builder(state.builders + i)
        reacquire_gil(thread_state)
        if state.row < rows:
            raise _build_error(state)
        return [_to_column(state.builders + i, rows, payloads) for i in range(state.builder_count)]
    finally:
        free_decoder(state)


@cython.cfunc
def _build_error(state: cython.pointer[DecoderState]) -> Exception:
    if state.error == NO_MEMORY:
        return MemoryError()
    if state.error != UNEXPECTED_KEY:
        reason = f"not an Example or SequenceExample ({_ERROR_REASONS[state.error]}). "
        return RowError(state.row, Message(reason, _OTHER_PAYLOADS_HINT))
    if state.max_keys:
        reason = f"more than {state.max_keys:,} distinct keys; name the ones you need with "
        return RowError(state.row, Message(reason, Option("columns"), code=ErrorCode.TOO_MANY_KEYS))
    reason = "the schema was inferred without this feature; infer it from all records, or pass a schema"
    return RowError(state.row, reason, _decode_key(state.unexpected_key))


@cython.cfunc
def _decode_key(key: Span) -> str:
    return PyUnicode_DecodeUTF8(cython.cast(cython.p_const_char, key.start), key.size, cython.NULL)


@cython.cfunc
def _to_column(builder: cython.pointer[Builder], rows: cython.Py_ssize_t, payloads: Spans) -> Column:
    key: str = _decode_key(builder.key)
    runs: Spans = adopt_spans(builder.runs, 0, payloads)
    runs.count, runs.nbytes = builder.run_count, builder.run_bytes
    builder.runs = cython.NULL
    if not builder.is_list:
        return new_column(key, cython.address(builder.cells), rows, runs, None)
    steps: Column = new_column(key, cython.address(builder.steps), builder.steps.count, runs, None)
    return new_column(key, cython.address(builder.cells), rows, None, steps)
