import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tfrex
from tests.support import build_frames, run_python
from tfrex.io import TFRecordOptions, TFRecordWriter

INFLATERS = {
    None: bytes,
    "GZIP": lambda data: zlib.decompressobj(31).decompress(data),
    "ZLIB": lambda data: zlib.decompressobj(15).decompress(data),
}


@pytest.mark.parametrize("compression", INFLATERS)
def test_it_overwrites_flushes_and_closes(tmp_path, compression):
    (path := tmp_path / "data.gz").write_bytes(b"an older file, which is longer than the new one " * 9)
    writer = TFRecordWriter(path, compression)
    for record in (b"", bytearray(b"a"), "é", np.array(b"b\0", object)):
        writer.write(record)
    writer.flush()
    assert INFLATERS[compression](path.read_bytes()) == build_frames(b"", b"a", "é".encode(), b"b\0")
    writer.write(b"last")
    writer.close()
    writer.close()
    assert list(tfrex.read_records(path))[3:] == [b"b\0", b"last"]
    for call in (writer.flush, lambda: writer.write(b""), lambda: writer.write(b"")):
        with pytest.raises(tfrex.TFRecordError, match="closed"):
            call()


@pytest.mark.parametrize("ending", ["", "del writer", "raise SystemExit"])
def test_a_writer_that_is_never_closed_loses_nothing(tmp_path, ending):
    script = "import tfrex; writer = tfrex.io.TFRecordWriter('data', 'GZIP'); writer.write(b'kept')\n"
    run_python(script + ending, cwd=tmp_path)
    assert list(tfrex.read_records(tmp_path / "data")) == [b"kept"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_a_forked_child_does_not_write_the_records_again(tmp_path, compression):
    script = f"""
import os, tfrex
writer = tfrex.io.TFRecordWriter("data", "{compression}")
writer.write(bytes(300_000))
writer.write(b"waiting")
if os.fork():
    os.wait()
"""
    run_python(script, cwd=tmp_path)
    assert list(tfrex.read_records(tmp_path / "data")) == [bytes(300_000), b"waiting"]


def test_an_error_in_the_block_keeps_the_earlier_records(tmp_path):
    with pytest.raises(TypeError, match="SerializeToString"), TFRecordWriter(os.fsencode(tmp_path / "data")) as writer:
        writer.write(b"kept")
        writer.write(tfrex.train.Example())
    assert (tmp_path / "data").read_bytes() == build_frames(b"kept")


@pytest.mark.parametrize(("compression", "bits"), [("GZIP", 31), (2, 31), ("ZLIB", 15), (1, 15)])
def test_zlibs_options_give_zlibs_bytes(tmp_path, compression, bits):
    records = [b"%d" % number * 9 for number in range(500)]
    with TFRecordWriter(tmp_path / "data", TFRecordOptions(compression, compression_level=9)) as writer:
        for record in records:
            writer.write(record)
    compressor = zlib.compressobj(9, 8, bits, 9)
    assert (tmp_path / "data").read_bytes() == compressor.compress(build_frames(*records)) + compressor.flush()


@pytest.mark.parametrize("options", ["gzip", "SNAPPY", TFRecordOptions("ZLIB", compression_level=77)])
def test_bad_options_leave_the_old_file_alone(tmp_path, options):
    (tmp_path / "data").write_bytes(b"old")
    with pytest.raises(ValueError):
        TFRecordWriter(tmp_path / "data", options)
    assert (tmp_path / "data").read_bytes() == b"old"


def test_threads_can_share_a_writer(tmp_path):
    records = [b"%09d" % number * 50 for number in range(8000)]
    with TFRecordWriter(tmp_path / "data", "ZLIB") as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda start: list(map(writer.write, records[start::4])), range(4)))
    assert sorted(tfrex.read_records(tmp_path / "data")) == records


def test_a_url():
    with TFRecordWriter("memory://writer/data") as writer:
        writer.write(b"remote")
    assert list(tfrex.read_records("memory://writer/data")) == [b"remote"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs resource limits")
def test_a_failed_write_is_reported_until_the_end(tmp_path):
    script = """
import resource, tfrex
writer = tfrex.io.TFRecordWriter("data")
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
for call in (lambda: writer.write(bytes(300_000)), lambda: writer.write(b""), writer.flush, writer.close):
    try:
        call()
    except (OSError, tfrex.TFRecordError) as error:
        print(type(error).__name__)
"""
    assert run_python(script, cwd=tmp_path).split() == ["OSError", *["TFRecordError"] * 3]
