"""Compressed files of many members, whose edges fall anywhere in the reader's buffers."""

import gzip
import io
import zlib
from itertools import pairwise
from random import Random

import pytest

import tfrex
from tests.support import COMPRESSORS, build_frames

RANDOM = Random(0)
PAYLOADS = [RANDOM.randbytes(RANDOM.randrange(2000)) * RANDOM.randrange(1, 4) for _ in range(2000)]
CONTENT = build_frames(*PAYLOADS)


@pytest.mark.parametrize("compression", ["gzip", "zlib"])
@pytest.mark.parametrize("members", [1, 3, 2000])
def test_members_may_end_anywhere(compression, members):
    cuts = [0, *sorted(Random(members).choices(range(100, len(CONTENT)), k=members - 1)), len(CONTENT), len(CONTENT)]
    stored = b"".join(COMPRESSORS[compression](CONTENT[start:stop]) for start, stop in pairwise(cuts))
    assert list(tfrex.read_records(io.BytesIO(stored))) == PAYLOADS


@pytest.mark.parametrize("name_size", [1, 1000, 1014, 5000, 300_000])
def test_a_gzip_header_of_any_length(name_size):
    stored = io.BytesIO()
    for part in (CONTENT[:5000], CONTENT[5000:]):
        with gzip.GzipFile("n" * name_size if stored.tell() else "first", "wb", 1, stored) as member:
            member.write(part)
    assert list(tfrex.read_records(io.BytesIO(stored.getvalue()))) == PAYLOADS


@pytest.mark.parametrize("window", [31, 15])
@pytest.mark.parametrize("intact", [1, 700, 1999])
@pytest.mark.parametrize("ending", [b"", b"\xff" * 50], ids=["cut", "damaged"])
def test_every_record_before_late_corruption_comes_out(window, intact, ending):
    packer = zlib.compressobj(1, wbits=window)
    stored = packer.compress(build_frames(*PAYLOADS[:intact])) + packer.flush(zlib.Z_SYNC_FLUSH) + ending
    records = []
    with pytest.raises(tfrex.CorruptRecordError) as caught:
        records.extend(tfrex.read_records(io.BytesIO(stored)))
    assert records == PAYLOADS[:intact]
    assert caught.value.record == intact


@pytest.mark.parametrize("compression, position", [("gzip", -1), ("gzip", -6), ("zlib", -1)])
def test_a_wrong_trailer_is_detected(compression, position):
    stored = bytearray(COMPRESSORS[compression](CONTENT))
    stored[position] ^= 1
    with pytest.raises(tfrex.CorruptRecordError, match="damaged"):
        list(tfrex.read_records(io.BytesIO(stored)))
