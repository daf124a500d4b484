"""Zstandard, bzip2, and Hadoop's Snappy and LZ4."""

import bz2
import struct
from functools import partial

import pyarrow as pa
import pytest

import tfrex
from tests.support import build_frames, serialize_example
from tfrex import tools
from tfrex.convert import convert

PAYLOADS = [serialize_example(id=[index], text=[b"row %d " % index * 20]) for index in range(300)]
PLAIN = build_frames(*PAYLOADS)


def compress_like_hadoop(codec, data):
    """Write blocks of 20,000 bytes, each in chunks of at most 15,000, as Hadoop does for large writes."""
    output = b""
    for start in range(0, len(data), 20_000):
        block = data[start : start + 20_000]
        chunks = [pa.compress(block[low : low + 15_000], codec, asbytes=True) for low in range(0, len(block), 15_000)]
        output += struct.pack(">I", len(block)) + b"".join(struct.pack(">I", len(chunk)) + chunk for chunk in chunks)
    return output


COMPRESSORS = {
    "zstd": partial(pa.compress, codec="zstd", asbytes=True),
    "bzip2": bz2.compress,
    "snappy": partial(compress_like_hadoop, "snappy"),
    "lz4": partial(compress_like_hadoop, "lz4_raw"),
}


@pytest.fixture(params=COMPRESSORS)
def path(request, tmp_path):
    """Two concatenated streams, under the name of the codec."""
    compress, path = COMPRESSORS[request.param], tmp_path / f"part-00000.tfrecord.{request.param}"
    path.write_bytes(compress(PLAIN[:30_001]) + compress(PLAIN[30_001:]))
    return path


def test_records_are_read_in_order(path):
    assert list(tfrex.read_records(path.parent)) == PAYLOADS
    for _ in range(2):  # The second time, the schema and the index are cached.
        dataset = tfrex.open(path)
        assert (dataset.to_arrow()["id"].to_pylist(), len(dataset)) == (list(range(300)), 300)


def test_random_access_names_the_codec_and_reshard(path):
    with pytest.raises(tfrex.TFRecordError, match=rf"compressed with {path.suffix[1:]}.*tfrex reshard"):
        tfrex.open(path)[7]


def test_reshard_gives_a_plain_file(path):
    tools.reshard(path, path.with_name("plain"))
    assert path.with_name("plain").read_bytes() == PLAIN


def test_convert_reads_the_records(path):
    source = path.rename(path.with_suffix({".zstd": ".zst", ".bzip2": ".bz2"}.get(path.suffix, path.suffix)))
    assert convert(source, path.with_name("out.jsonl")).records == 300


def test_truncation_is_an_error(path):
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(tfrex.CorruptRecordError, match=f"{path.suffix[1:]} stream is truncated or corrupt"):
        list(tfrex.read_records(path))


def test_skipping_reports_a_truncated_stream(path):
    path.write_bytes(path.read_bytes()[:-20])
    gaps = []
    records = list(tfrex.read_records(path, on_corrupt=gaps.append))
    assert records == PAYLOADS[: len(records)] and len(records) < 300
    assert [gap.start for gap in gaps] == [len(build_frames(*records))]
