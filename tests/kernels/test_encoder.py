"""The encoders write backwards in whole words, so every size of number, length and buffer is a case of its own."""

import io

import numpy as np
import pytest

import tfrex
from tests.support import build_frames, serialize_example
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.columns import Kind
from tfrex.kernels.example.encoder import encode_rows
from tfrex.kernels.example.flat_column import FlatColumn

_NUMBERS = [sign * (1 << bits) - less for bits in range(63) for sign in (1, -1) for less in (0, 1)]
_NUMBERS += [(1 << 63) - 1, -(1 << 63)]


def assert_output_matches_protobuf(rows):
    for data in ([{"x": row} for row in rows], {"x": rows}):
        stream = io.BytesIO()
        tfrex.write(stream, data)
        assert list(tfrex.read_records(io.BytesIO(stream.getvalue()))) == [serialize_example(x=row) for row in rows]


def test_numbers_of_every_size_alone_and_in_lists():
    assert_output_matches_protobuf([row for number in _NUMBERS for row in ([number], [1, number, number // 3])])


def test_lengths_around_each_size_of_header():
    sizes = [*range(140), *range(16_360, 16_390), (1 << 21) - 1, 1 << 21]
    assert_output_matches_protobuf([[b"x" * size] for size in sizes])


@pytest.mark.parametrize("key_size", [0, 1, 27, 28, 29, 120])
def test_columns_of_single_values_around_the_size_of_a_short_entry(key_size):
    key = "k" * key_size
    for kind, values in [
        (Kind.INT64, _NUMBERS),
        (Kind.FLOAT, [0.5, -1.0] * 100),
        (Kind.BYTES, [b"x" * size for size in range(140)]),
    ]:
        flat = Spans.of(values) if kind == Kind.BYTES else np.array(values, np.int64 if kind == Kind.INT64 else "f4")
        column = FlatColumn(key.encode(), kind, flat, len(values), (1, None))
        expected = build_frames(*(serialize_example({key: [value]}) for value in values))
        for capacity in range(max(4096, len(expected) - 20), len(expected) + 300):
            assert encode_rows([column], 0, len(values), capacity)[0].tobytes() == expected
        assert encode_rows([column], 0, len(values), 0)[0].tobytes() == expected


def test_a_buffer_that_is_too_small_by_any_amount_is_grown():
    key, rows = "k" * 200, [[-1] * 190, [-2] * 190]
    column = FlatColumn(key.encode(), Kind.INT64, np.ravel(rows), 2, (190, None))
    expected = build_frames(*(serialize_example({key: row}) for row in rows))
    for capacity in range(4096, len(expected) + 200):
        assert encode_rows([column], 0, 2, capacity)[0].tobytes() == expected


@pytest.mark.parametrize("offsets", [[0, 4], [-1, 2], [2, 1], [0, 1 << 62], [-(1 << 63), 0], [0], [0, 1, 2]])
@pytest.mark.parametrize(("kind", "values"), [(Kind.INT64, np.arange(3)), (Kind.BYTES, Spans.of([b"a"] * 3))])
def test_offsets_outside_the_values_are_rejected(kind, values, offsets):
    with pytest.raises(ValueError, match="offsets"):
        encode_rows([FlatColumn(b"x", kind, values, 1, (np.array(offsets), None))], 0, 1, 0)
    with pytest.raises(ValueError, match="offsets"):
        encode_rows([FlatColumn(b"x", kind, values, 1, (1, None), (np.array(offsets), None))], 0, 1, 0)


@pytest.mark.parametrize("start, stop", [(-1, 1), (0, 4), (2, 1), (1 << 62, 1 << 62)])
def test_ranges_outside_a_buffer_are_rejected(start, stop):
    with pytest.raises(IndexError):
        Spans.within(b"abc", [start], [stop])
    with pytest.raises(IndexError):
        Spans.of([b"a"] * 3).slice(start, stop)
