"""The "raw", "zlib" and "tensor" encodings."""

import io
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfrex
from tests.encodings.helpers import (
    assert_read_fails,
    assert_write_fails,
    open_dataset,
    read_batch,
    read_value,
    write_values,
)
from tfrex import Field
from tfrex.codec.encodings import tensors

CODES = {"float32": 1, "float64": 2, "uint8": 4, "int16": 5, "complex64": 8, "bool": 10, "float16": 19, "uint64": 23}
ENCODINGS = ("raw", "zlib", "tensor")


def serialize_tensor(array):
    """A TensorProto, for sizes and contents under 128."""
    sizes = b"".join(bytes([0x12, 2, 8, size]) if size else b"\x12\0" for size in array.shape)
    content = bytes([0x22, array.nbytes]) + array.tobytes() if array.size else b""
    return bytes([8, CODES[array.dtype.name], 0x12, len(sizes)]) + sizes + content


def encode_reference(encoding, array):
    return {"raw": array.tobytes(), "zlib": zlib.compress(array.tobytes()), "tensor": serialize_tensor(array)}[encoding]


def make_numbers(dtype, *shape):
    return (np.arange(np.prod(shape, dtype=int)).reshape(shape) / 3).astype(dtype)


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("shape", [(), (2, 3), (0,)])
def test_a_fixed_shape_is_one_writable_array(encoding, dtype, shape):
    arrays, field = make_numbers(dtype, 4, *shape), Field(dtype, shape, encoding=encoding)
    values = [encode_reference(encoding, array) for array in arrays]
    np.testing.assert_array_equal(found := read_batch(field, values), arrays, strict=True)
    assert found.flags.writeable
    inflate = zlib.decompress if encoding == "zlib" else bytes
    assert list(map(inflate, write_values(field, arrays))) == list(map(inflate, values))
    assert write_values(field, values) == values


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_free_dimensions(encoding):
    arrays = [make_numbers("int16", rows, 3) for rows in (2, 0, 1)]
    ragged = read_batch(
        Field("int16", (None, 3), encoding=encoding), [encode_reference(encoding, array) for array in arrays]
    )
    assert ragged.offsets.tolist() == [0, 2, 2, 3]
    assert ragged.to_list() == [array.tolist() for array in arrays]
    listed = read_batch(
        Field("int16", (3, None), encoding=encoding), [encode_reference(encoding, array.T) for array in arrays]
    )
    assert [array.tolist() for array in listed] == [array.T.tolist() for array in arrays]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("options", [{"outer": (None,)}, {"outer": 2}, {"sequence": True}])
@pytest.mark.parametrize("shape", [(3,), (None,)])
def test_several_values_and_missing_ones_survive_rows_batches_and_arrow(encoding, options, shape, tmp_path):
    schema = {"x": Field("float64", shape, encoding=encoding, optional=True, **options)}
    values = [make_numbers("float64", 2, 3).tolist(), None, (-make_numbers("float64", 2, 3)).tolist()]
    tfrex.write(tmp_path / "a", [{"x": value} for value in values], schema=schema)
    data = tfrex.open(tmp_path / "a", schema=schema)
    assert [row["x"] if row["x"] is None else np.array(row["x"]).tolist() for row in data] == values
    assert data.to_arrow()["x"].to_pylist() == values
    for copied in (next(data.batches(3)), data.to_arrow()):
        tfrex.write(stream := io.BytesIO(), copied, schema=schema)
        assert stream.getvalue() == (tmp_path / "a").read_bytes()


@pytest.mark.parametrize("encoding", ["raw", "zlib"])
def test_a_wrong_byte_count_gives_both_counts(encoding):
    good, bad = (
        encode_reference(encoding, make_numbers("float32", 8, 3)),
        encode_reference(encoding, make_numbers("float16", 8, 3)[:7]),
    )
    assert_read_fails(Field("float32", (8, 3), encoding=encoding), good, bad, "expected 96 bytes .* found 42")
    assert_read_fails(Field("float32", (None, 3), encoding=encoding), good, bad, "a multiple of 12 bytes .* found 42")


def test_a_bool_is_0_or_1():
    assert_read_fails(Field("bool", 2, encoding="raw"), b"\0\1", b"\1\2", "found 2; read it as uint8")


@pytest.mark.parametrize(
    ("bad", "match"),
    [
        (b"", "cut short"),
        (zlib.compress(b"abc")[:-1], "cut short"),
        (zlib.compress(b"abc")[:-1] + b"!", "not a valid zlib stream"),
        (zlib.compress(b"abc") * 2, "other bytes after it"),
        (b"plain bytes", "not a valid zlib stream"),
    ],
)
def test_corrupt_zlib_streams(bad, match):
    field = Field("uint8", (None,), encoding="zlib")
    assert_read_fails(field, zlib.compress(b"abc"), bad, match)
    assert_write_fails(field, [zlib.compress(b"abc"), bad], match)


def test_inflating_stops_at_the_limit():
    good, bomb = zlib.compress(b"abc"), zlib.compress(bytes(24 << 20), 1)
    free = Field("uint8", (None,), encoding="zlib")
    assert len(read_value(free, zlib.compress(bytes(1 << 20)), max_record_bytes=1 << 20)) == 1 << 20
    tracemalloc.start()
    try:
        assert_read_fails(free, good, bomb, "more than 1,048,576 bytes", max_record_bytes=1 << 20)
        assert_read_fails(Field("uint8", 3, encoding="zlib"), good, bomb, "expected 3 bytes .* inflates to more")
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("dtype", "bad", "match"),
    [
        ("uint8", [1, 256], "256 is outside the range"),
        ("int16", [1, 0.5], "0.5 is not guaranteed to be an exact integer"),
        ("float16", [1, 1e6], "too large for float16"),
        ("float32", [1, 1j], "expected numbers"),
    ],
)
def test_writing_narrows_nothing_silently(encoding, dtype, bad, match):
    field = Field(dtype, 2, encoding=encoding)
    assert_write_fails(field, [[1, 2], bad], match)
    if dtype != "float32":
        assert_write_fails(field, np.array([[1, 2], [3, 4], bad]), match)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_writing_checks_shapes_and_bytes(encoding):
    field, array = Field("int16", (2, 3), encoding=encoding), make_numbers("int16", 2, 3)
    assert_write_fails(field, [array, array.T], r"expected shape \(2, 3\), found \(3, 2\)")
    assert_write_fails(field, [array, encode_reference(encoding, array[:1])], "expected")
    assert len(set(write_values(field, [array, array.ravel(), array.astype(">i2"), np.asfortranarray(array)]))) == 1


@pytest.mark.parametrize(
    ("field", "wire", "expected"),
    [
        (Field("int32", encoding="tensor"), "0803 1200 2204 07000000", 7),
        (
            Field("uint8", (None, None), encoding="tensor"),
            "0804 1208 12020802 12020802 2204 01020304",
            [[1, 2], [3, 4]],
        ),
        (Field("float32", (None, 0), encoding="tensor"), "0801 1206 12020802 1200", [[], []]),
        (Field("bytes", 3, encoding="tensor"), "0807 1204 12020803 42026162 4200 420163", [b"ab", b"", b"c"]),
        (Field("string", (None,), encoding="tensor"), "0807 1204 12020801 4202c3a9", ["é"]),
        (Field("bytes", encoding="tensor"), "0807 1200 420108", b"\x08"),
    ],
)
def test_tensors_are_tensorflows_bytes(field, wire, expected):
    assert np.array(read_value(field, bytes.fromhex(wire)), object).tolist() == expected
    assert write_values(field, [expected]) == [bytes.fromhex(wire)]
    assert open_dataset(field, [bytes.fromhex(wire)]).to_arrow()["x"].to_pylist() in ([expected], [bytes.fromhex(wire)])


@pytest.mark.parametrize(
    ("dtype", "wire", "expected"),
    [
        ("int32", "0803 1204 12020803 3a02 0507", [5, 7, 7]),
        ("int32", "0803 1204 12020803 3805 38ffffffffffffffffff01 3a02 0102", [5, -1, 1]),
        ("int32", "0803 1204 12020803", [0, 0, 0]),
        ("float32", "2d0000803f 1204 12020803 0801", [1, 1, 1]),
        ("float16", "0813 1204 12020803 6a02 8078", [1, 1, 1]),
        ("uint8", "0804 1204 12020803 3809 2203 000000 2203 010203", [1, 2, 3]),
        ("bytes", "0807 1204 12020803 2206 020001 616263", [b"ab", b"", b"c"]),
        ("bytes", "0807 1204 12020803", [b"", b"", b""]),
    ],
)
@pytest.mark.parametrize("shape", [(3,), (None,)])
def test_other_layouts_of_a_tensor(dtype, wire, expected, shape):
    assert read_batch(Field(dtype, shape, encoding="tensor"), [bytes.fromhex(wire)] * 2).tolist() == [expected] * 2


@pytest.mark.parametrize(
    ("wire", "match"),
    [
        ("", "not a serialized tensor"),
        ("0804 1204 12020802 2202 01", "does not parse"),
        ("0804 1204 12020880 2202 0102", "does not parse"),
        ("0804 1204 12020802 2201 01", "takes 2 bytes, but it has 1"),
        ("0806 1204 12020802 2202 0102", "expected a tensor of uint8, found int8"),
        ("0804 1200 2201 01", r"shape \(None,\), found \(\)"),
        ("0804 120d 120b 08ffffffffffffffffff01", "negative"),
        ("0804 1202 1801", "rank is unknown"),
        ("0804 1209 1207 08808080808020 3801", "would take more than"),
        ("0804 1204 12020801 388002", "256 is outside the range of uint8"),
        ("0804 1204 12020801 3a01 80", "cut short"),
        ("0804 128201" + "1200" * 65, "over 64 dimensions"),
    ],
)
def test_corrupt_tensors(wire, match):
    assert_read_fails(
        Field("uint8", (None,), encoding="tensor"),
        serialize_tensor(make_numbers("uint8", 2)),
        bytes.fromhex(wire),
        match,
    )


def test_text_in_a_tensor_is_utf8():
    good, bad = bytes.fromhex("0807 1200 420161"), bytes.fromhex("0807 1200 4201ff")
    assert_read_fails(Field("string", encoding="tensor"), good, bad, "UTF-8")


@given(
    st.sampled_from(["0807 1204 12020803 2206 020001 616263", "0803 1208 12020802 12020801 3805 3a02 0102"]),
    st.lists(st.tuples(st.integers(2, 15), st.integers(0, 255)), max_size=3),
)
def test_a_changed_tensor_is_read_or_rejected(wire, changes):
    data = bytearray.fromhex(wire)
    for position, value in changes:
        data[position] = value
    info = tensors.probe_tensor(bytes(data))
    field = Field("bytes" if data[1] == 7 else "int32", (None,) * len(info.shape if info else ()), encoding="tensor")
    try:
        found = read_value(field, bytes(data), max_record_bytes=1 << 20)
    except tfrex.SchemaError:
        assert changes
    else:
        assert info is None or np.shape(found) == info.shape


def test_probe_knows_a_tensor_from_other_bytes():
    data = serialize_tensor(make_numbers("float16", 2, 3))
    assert tensors.probe_tensor(data) == ("float16", (2, 3))
    assert tensors.probe_tensor(bytes.fromhex("0807 1200 420161")) == ("bytes", ())
    assert [tensors.probe_tensor(other) for other in (b"", b"\x08", b"text", data[:-1], data[:12])] == [None] * 5


def test_real_raw_arrays(corpus):
    path = next(entry["location"] for entry in corpus if entry["file"].endswith("baskerville/train-4.tfr"))
    dtypes = {"sequence": "uint8", "target": "float16"}
    rows = tfrex.open(path, schema={name: Field(dtype, (None,), encoding="raw") for name, dtype in dtypes.items()})
    messages = list(map(tfrex.train.Example.FromString, tfrex.read_records(path)))
    assert len(messages) == 4
    for row, message in zip(rows, messages, strict=True):
        for name, dtype in dtypes.items():
            expected = np.frombuffer(message.features.feature[name].bytes_list.value[0], dtype)
            np.testing.assert_array_equal(row[name], expected, strict=True)


@pytest.mark.parametrize(
    ("encoding", "value"),
    [("zlib", zlib.compress(bytes(1000))), ("tensor", bytes.fromhex("0804 1205 120308e807 3800"))],
)
def test_a_batch_has_one_budget_where_the_file_sets_the_size(encoding, value):
    def batches(size, *shape, **options):
        field = Field("uint8", shape, encoding=encoding, **options)
        return list(open_dataset(field, [value] * size, max_record_bytes=5000).batches(size))

    assert len(batches(5, None)) == len(batches(9, 1000)) == 1
    for shape, options in ((None, {}), (1000, {"outer": (None,)})):
        with pytest.raises(tfrex.SchemaError, match=r"record 5.*smaller batches, or raise max_record_bytes"):
            batches(9, shape, **options)
