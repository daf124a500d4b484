"""Input that is made to exhaust a reader or a writer gets a clear refusal, or costs bounded memory and time."""

import gzip
import io
import re
import zlib
from pathlib import Path

import pytest
from PIL import Image

import tfrex
from fuzz.wire import encode_field, encode_varint
from tests.faults.subprocess_helpers import READERS, linux_only, run_in_subprocess
from tests.support import COMPRESSORS, build_frames, build_header, serialize_example
from tfrex import Field

pytestmark = linux_only
MIB = 1 << 20
MILLION = 1_000_000


def run_with_limits(name, directory):
    """The limits stop a runaway, and the peak shows one that stayed under them. Python with Arrow takes 100 MiB."""
    import resource

    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
    resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
    scenario, max_mib = SCENARIOS[name]
    scenario(Path(directory, "data"))
    peak_mib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10
    assert peak_mib < max_mib, peak_mib


def assert_every_reader_fails(path, message, **options):
    for reader in READERS.values():
        with pytest.raises(tfrex.TFRecordError, match=message):
            list(reader(path, threads=2, **options))


def build_gzip_bomb(unit, total_mib):
    return gzip.compress(unit * (4 * MIB // len(unit))) * (total_mib // 4)


def read_zero_bomb(path):
    path.write_bytes(build_gzip_bomb(b"\0", 8192))
    assert_every_reader_fails(path, "no TFRecord file")


def skip_zero_bomb(path):
    path.write_bytes(build_gzip_bomb(b"\0", 400) + gzip.compress(build_frames(b"last")))
    gaps = []
    assert list(tfrex.read_records(path, on_corrupt=gaps.append, threads=2)) == [b"last"]
    assert [gap[1:3] for gap in gaps] == [(0, 400 * MIB)]


def read_single_record_bomb(path):
    path.write_bytes(gzip.compress(build_header(8192 * MIB)) + build_gzip_bomb(b"\0", 8192))
    assert_every_reader_fails(path, "exceeds max_record_bytes=2147483648")
    path.write_bytes(gzip.compress(build_header(1024 * MIB)) + build_gzip_bomb(b"\0", 1024))
    assert_every_reader_fails(path, "exceeds max_record_bytes=1048576", max_record_bytes=MIB)


def read_valid_record_bomb(path):
    path.write_bytes(build_gzip_bomb(build_frames(bytes(4080)), 1024))
    assert sum(map(len, tfrex.read_records(path, threads=2))) == 4080 * 1024 * MIB // 4096


def decode_value_bombs(path):
    """Each value is within the cap, and all of them together are not."""
    size = 8 * MIB
    png = io.BytesIO()
    Image.new("L", (2048, size // 2048)).save(png, "PNG")
    repeated_one = (
        b"\x08\x04" + encode_field(2, encode_field(2, b"\x08" + encode_varint(size))) + b"\x38\x01"
    )  # A TensorProto of uint8.
    for encoding, shape, value in [
        ("zlib", (None,), zlib.compress(bytes(size))),
        ("tensor", (None,), repeated_one),
        ("image", (None, None), png.getvalue()),
    ]:
        tfrex.write(path, [{"x": value}] * 200, overwrite=True)
        schema = {"x": Field("uint8", shape, encoding=encoding)}
        with pytest.raises(tfrex.SchemaError, match="max_record_bytes"):
            list(tfrex.open(path, schema, threads=2, max_record_bytes=32 * MIB).batches(200))


def read_huge_lengths(path):
    for length in ((2 << 30) - 1, 1 << 40, (1 << 63) - 1, (1 << 64) - 1):
        for compress in COMPRESSORS.values():
            path.write_bytes(compress(build_frames(serialize_example(n=[0])) + build_header(length) + bytes(100_000)))
            assert_every_reader_fails(path, "record 1, offset 30: (truncated|a record of .* exceeds)")
            assert_every_reader_fails(path, "record 1, offset 30: (truncated|a record of)", max_record_bytes=1 << 64)


def skip_overlapping_headers(path):
    """Checking the payload of each would take a pass over half the file."""
    for compress in COMPRESSORS.values():
        path.write_bytes(compress(b"\1" + build_header(6 * MIB) * MIB))
        gaps = []
        assert not list(tfrex.read_records(path, on_corrupt=gaps.append, threads=2))
        assert [gap[1:3] for gap in gaps] == [(0, 12 * MIB + 1)]


def generate_million_entries():
    template = serialize_example({"0000000": [1]})[2:]
    return (template.replace(b"0000000", b"%07d" % key) for key in range(MILLION))


def assert_only_inference_fails(path, rows):
    with pytest.raises(tfrex.SchemaError, match=r"more than 10,000 distinct keys.*columns="):
        tfrex.open(path, threads=2).to_arrow()
    column = tfrex.open(path, columns=["0999999"], threads=2).to_arrow()["0999999"]
    assert (len(column), column.drop_null().to_pylist()) == (rows, [1])
    assert sum(map(len, tfrex.read(path, threads=2))) == MILLION


def read_million_keys_in_many_records(path):
    tfrex.write(path, (b"\n%c%b" % (len(entry), entry) for entry in generate_million_entries()))
    assert_only_inference_fails(path, MILLION)


def read_million_keys_in_one_record(path):
    tfrex.write(path, [encode_field(1, *generate_million_entries())])
    assert_only_inference_fails(path, 1)


def read_wide_value_among_empty_records(path):
    """A batch has room for the value in every row, so batches must not be decoded many at a time."""
    tfrex.write(path, [serialize_example(wide=[1] * 100_000), *[b""] * 2000])
    assert sum(row["wide"] is not None for row in tfrex.open(path, threads=2)) == 1


def read_nested_groups(path):
    tfrex.write(path, [serialize_example(n=[0]) + b"\x23" * MILLION + b"\x24" * MILLION])
    assert_every_reader_fails(path, "not an Example")


def read_nested_key(path):
    key = "/".join("a" * 100_000)
    tfrex.write(path, [{key: 1}])
    assert list(tfrex.open(path)) == tfrex.open(path).to_arrow().to_pylist() == [{key: 1}]


def write_nested_values(path):
    for wrap in (lambda inner: [inner], lambda inner: {"k": inner}, lambda inner: tfrex.Steps([inner])):
        value = [1]
        for _ in range(10_000):
            value = wrap(value)
        for data in ([{"x": value}], {"x": [value]}, {"x": value}):
            with pytest.raises(tfrex.SchemaError, match="nested"):
                tfrex.write(path, data)
    loop = []
    loop.append(loop)
    for overrides in (None, {"x": Field("int64", (None,))}):
        with pytest.raises(tfrex.SchemaError, match="nested"):
            tfrex.write(io.BytesIO(), [{"x": loop}], overrides=overrides)
    assert not path.exists()


# Each with the most memory that it may take, in MiB.
SCENARIOS = {
    scenario.__name__: (scenario, 1000 if scenario is read_million_keys_in_one_record else 350)
    for scenario in (
        read_zero_bomb,
        skip_zero_bomb,
        read_single_record_bomb,
        read_valid_record_bomb,
        decode_value_bombs,
        read_huge_lengths,
        skip_overlapping_headers,
        read_million_keys_in_many_records,
        read_million_keys_in_one_record,
        read_wide_value_among_empty_records,
        read_nested_groups,
        read_nested_key,
        write_nested_values,
    )
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_bounded_work_or_a_clear_refusal(name, tmp_path):
    run_in_subprocess(run_with_limits, name, tmp_path)
