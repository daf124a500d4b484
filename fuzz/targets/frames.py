"""The scanner must return only intact frames, stop at the first that is not, and account for every byte it skips.

An input selects the segments of a file, how it is compressed and then corrupted, and how it is read.
"""

import io
import struct
import zlib

import tfrex
from fuzz.inputs import ChoiceReader, compute_checksum, encode_frames, encode_header, generate_random_inputs

MAX_BYTES = 512
_WINDOW_BITS = {"gzip": 31, "zlib": 15}
_LENGTHS = [0, 1, 20, 70_000, (2 << 30) - 1, 2 << 30, (2 << 30) + 1, 1 << 60, 1 << 63, (1 << 64) - 16, (1 << 64) - 1]


class _NonSeekableStream(io.RawIOBase):
    """A stream that cannot seek and returns short reads, like a pipe."""

    def __init__(self, data):
        self._data = io.BytesIO(data)

    def read(self, size=-1):
        return self._data.read(min(size, 5000))


def check_input(data):
    choices = ChoiceReader(data)
    compression, stream = (
        choices.read_choice(["none", *_WINDOW_BITS]),
        choices.read_choice([io.BytesIO, _NonSeekableStream]),
    )
    limit = choices.read_choice([2 << 30, 2 << 30, 1 << 64, 24, 0])
    content = _corrupt_bytes(choices, b"".join(_generate_segment(choices) for _ in range(choices.read_int(8))))
    intact = content if compression == "none" else _compress_members(choices, content, _WINDOW_BITS[compression])
    stored = _corrupt_bytes(choices, intact) if compression != "none" else intact
    options = {"max_record_bytes": limit, "threads": 1}

    records, error = [], None
    try:
        records.extend(tfrex.read_records(stream(stored), **options))
    except tfrex.CorruptRecordError as caught:
        error = caught
    events = []
    for record in tfrex.read_records(stream(stored), on_corrupt=events.append, **options):
        events.append(record)
    recovered = [event for event in events if isinstance(event, bytes)]
    assert recovered[: len(records)] == records
    assert (error is None) == (events == records)
    assert error is None or (error.record, error.offset) == (len(records), len(encode_frames(*records)))

    # An uncompressed file that does not start with a frame may be detected as compressed.
    if stored == intact and (compression != "none" or not content or content[0] & 0x0F not in (8, 15)):
        _check_against_content(content, events, limit)
    elif stored and error is None and not stored.startswith(encode_frames(*records[:1]) or b"none"):
        assert _inflate_members(stored) == encode_frames(*records)
    # A pipe cannot detect that an oversized record overruns the file, so it may recover fewer records than an index.
    if stream is io.BytesIO:
        _check_index(stored, recovered, None if error else records, options)


def _generate_segment(choices):
    kind = choices.read_int(8)
    if kind == 0:
        return choices.read_bytes(choices.read_int(24))
    if kind == 1:
        return encode_header(choices.read_choice(_LENGTHS))
    if kind == 2:
        return encode_header(choices.read_int(100))
    if kind == 3:
        return encode_frames(_generate_segment(choices) if choices else b"")
    if kind == 4 and choices.read_int(16) == 15:  # The next frame starts near the end of the scanner's first read.
        return encode_frames(choices.read_bytes(1) * (65536 - choices.read_int(128)))
    return encode_frames(choices.read_bytes(choices.read_int(32)))


def _corrupt_bytes(choices, data):
    while data and (kind := choices.read_int(8)) > 3:
        offset = choices.read_int(len(data))
        changed = {4: b"", 5: bytes([data[offset] ^ 1 << choices.read_int(8)]), 6: choices.read_bytes(3), 7: b""}[kind]
        data = data[:offset] + changed + (b"" if kind == 7 else data[offset + 1 :])
    return data


def _compress_members(choices, content, window_bits):
    boundaries = sorted(choices.read_int(len(content) + 1) for _ in range(choices.read_int(3)))
    members = [content[start:stop] for start, stop in zip([0, *boundaries], [*boundaries, None], strict=True)]
    return b"".join(zlib.compress(member, choices.read_choice([6, 0, 1]), window_bits) for member in members)


def _inflate_members(stored):
    """Decompress with the standard library, which raises on any corruption."""
    content = b""
    while stored:
        member = zlib.decompressobj(47)
        content += member.decompress(stored)
        assert member.eof
        stored = member.unused_data
    return content


def _read_length(content, offset):
    is_valid = content[offset + 8 : offset + 12] == compute_checksum(content[offset : offset + 8])
    return struct.unpack_from("<Q", content, offset)[0] if is_valid else None


def _is_intact(content, offset, limit):
    length = _read_length(content, offset)
    return (
        length is not None
        and length <= limit
        and content.startswith(encode_frames(content[offset + 12 :][:length]), offset)
    )


def _check_against_content(content, events, limit):
    offset = 0
    for event in events:
        if isinstance(event, bytes):
            assert len(event) <= limit and content.startswith(encode_frames(event), offset)
            offset += len(event) + 16
            continue
        assert event.start == offset < event.stop and not _is_intact(content, offset, limit)
        # A gap may contain intact frames only if it starts with a valid header.
        if _read_length(content, offset) is None and event.stop - offset < 2000:
            assert not any(_is_intact(content, inner_offset, limit) for inner_offset in range(offset, event.stop))
        offset = event.stop
    assert offset == len(content)


def _check_index(stored, recovered, records, options):
    """Random access must return the same records as a sequential read."""
    dataset = tfrex.open(io.BytesIO(stored), message=bytes, on_corrupt=lambda gap: None, **options)
    assert dataset[list(range(len(dataset)))] == recovered
    assert [dataset[row] for row in reversed(range(len(recovered)))] == recovered[::-1]
    dataset = tfrex.open(io.BytesIO(stored), message=bytes, **options)
    try:
        actual = dataset[list(range(len(dataset)))]
    except tfrex.CorruptRecordError:
        actual = None
    assert actual == records


def generate_seeds():
    return generate_random_inputs(200, 160)
