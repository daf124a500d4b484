"""Every truncation and bit flip of a small file: no reader may return a wrong record, or lose one silently."""

import io
import zlib
from bisect import bisect_right
from itertools import accumulate

import pytest

import tfrex
from tests.faults.subprocess_helpers import READERS
from tests.support import COMPRESSORS, build_frames, serialize_example

# The second record holds a frame, which is no record of the file.
PAYLOADS = [
    serialize_example(n=[0], b=[b""]),
    serialize_example(n=[1], b=[build_frames(serialize_example(n=[9]))]),
    serialize_example(n=[2], b=[b"abc"]),
]
NESTED_PAYLOAD = serialize_example(n=[9])
CONTENT = build_frames(*PAYLOADS)
STARTS = list(accumulate((len(payload) + 16 for payload in PAYLOADS), initial=0))


def iter_bit_flips(data):
    for offset in range(len(data)):
        for bit in range(8):
            yield offset, data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :]


def iter_truncations(data):
    return ((length, data[:length]) for length in range(1, len(data)))


def read_until_error(start_reading):
    actual = []
    try:
        actual.extend(start_reading())
    except tfrex.CorruptRecordError as error:
        return actual, error
    return actual, None


def read_strictly(data):
    return read_until_error(lambda: tfrex.read_records(io.BytesIO(data)))


def read_with_skip(data):
    gaps = []
    return list(tfrex.read_records(io.BytesIO(data), on_corrupt=gaps.append)), [gap[1:3] for gap in gaps]


def is_harmless(data, compression):
    """A gzip header has bytes that nothing checks, such as its time stamp."""
    try:
        return compression != "none" and zlib.decompress(data, 47) == CONTENT
    except zlib.error:
        return False


def test_a_truncated_plain_file_names_the_truncated_record():
    for length, data in iter_truncations(CONTENT):
        record = bisect_right(STARTS, length) - 1
        actual, error = read_strictly(data)
        assert actual == PAYLOADS[:record]
        if length in STARTS:  # The format has no end mark, so this is a whole file.
            assert error is None
        else:
            assert (error.record, error.offset) == (record, STARTS[record])
            assert "truncated" in str(error)
            recovered, gaps = read_with_skip(data)
            assert [payload for payload in recovered if payload != NESTED_PAYLOAD] == actual
            assert gaps[0][0] == STARTS[record]


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_a_truncated_compressed_file_gives_all_that_can_be_inflated_and_then_an_error(compression):
    for _, data in iter_truncations(COMPRESSORS[compression](CONTENT)):
        record = bisect_right(STARTS, len(zlib.decompressobj(47).decompress(data))) - 1
        actual, error = read_strictly(data)
        assert actual == PAYLOADS[:record]
        assert (error.record, error.offset) == (record, STARTS[record])
        recovered, gaps = read_with_skip(data)
        assert [payload for payload in recovered if payload != NESTED_PAYLOAD] == actual and gaps


def test_a_flipped_bit_in_a_plain_file_loses_exactly_its_record():
    for offset, data in iter_bit_flips(CONTENT):
        record = bisect_right(STARTS, offset) - 1
        actual, error = read_strictly(data)
        assert actual == PAYLOADS[:record]
        assert (error.record, error.offset) == (record, STARTS[record])
        recovered, gaps = read_with_skip(data)
        if record == 1 and offset < STARTS[1] + 12:  # With the length lost, nothing says where the payload ends.
            assert recovered == [PAYLOADS[0], NESTED_PAYLOAD, PAYLOADS[2]]
        else:
            assert recovered == PAYLOADS[:record] + PAYLOADS[record + 1 :]
            assert gaps == [(STARTS[record], STARTS[record + 1])]


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
def test_a_flipped_bit_in_a_compressed_file_is_reported_unless_it_changes_nothing(compression):
    for _, data in iter_bit_flips(COMPRESSORS[compression](CONTENT)):
        (actual, error), (recovered, gaps) = read_strictly(data), read_with_skip(data)
        if is_harmless(data, compression):
            assert (actual, error, recovered, gaps) == (PAYLOADS, None, PAYLOADS, [])
        else:
            assert error is not None and actual == PAYLOADS[: error.record]
            assert gaps and recovered[: len(actual)] == actual and set(recovered) <= {*PAYLOADS, NESTED_PAYLOAD}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_every_reader_reports_the_corruption(compression, reader, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tfrex.records.index.cache.is_cacheable", lambda file: False
    )  # It would wait for each fresh file.
    content = COMPRESSORS[compression](CONTENT)
    schema = {} if reader == "read" else {"schema": {"n": tfrex.Field("int64")}}
    cases = [data for length, data in iter_truncations(content) if compression != "none" or length not in STARTS]
    cases += [data for _, data in list(iter_bit_flips(content))[::7] if not is_harmless(data, compression)]
    for index, data in enumerate(cases):
        path = tmp_path / str(index)
        path.write_bytes(data)
        actual, error = read_until_error(lambda path=path: READERS[reader](path, **schema))
        assert error is not None and error.path == str(path)
        assert len(set(actual)) == len(actual) and set(actual) <= {0, 1, 2}
        assert reader == "loader" or actual == list(range(len(actual)))
