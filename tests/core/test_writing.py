import datetime
import decimal
import gzip
import io
import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import tfrex
from tests.support import build_frames, run_python, serialize_example
from tfrex import Field, Ragged, Steps
from tfrex.storage.compression import deflater

EMPTY_INT64 = np.array([], np.int64)


def write_bytes(data, **options):
    file = io.BytesIO()
    tfrex.write(file, data, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (b"abc", [b"abc"]),
        ("é", [b"\xc3\xa9"]),
        ([b"abc", "d\0"], [b"abc", b"d\0"]),
        (True, [1]),
        (np.uint64(2**63 - 1), [2**63 - 1]),
        (np.arange(6, dtype=">i2").reshape(2, 3).T, [0, 3, 1, 4, 2, 5]),
        ([[1, 2], (3, 4)], [1, 2, 3, 4]),
        ([np.array([2**62 + 1]), np.array([1], np.uint64)], [2**62 + 1, 1]),
        ([1, 0.5], [1.0, 0.5]),
        (float("nan"), [float("nan")]),
        (EMPTY_INT64, EMPTY_INT64),
        (decimal.Decimal("0.5"), [0.5]),
        (datetime.datetime(1970, 1, 1, 1, tzinfo=datetime.timezone(datetime.timedelta(hours=1))), [0]),
        (np.datetime64("1970-01-01T00:00:01", "ns"), [10**6]),
        (datetime.date(2024, 2, 29), [b"2024-02-29"]),
    ],
)
def test_values_are_stored_identically_in_rows_and_columns(value, stored):
    assert (
        write_bytes([{"x": value}] * 2)
        == write_bytes({"x": [value] * 2})
        == build_frames(serialize_example(x=stored)) * 2
    )


def test_nesting_missing_values_and_steps():
    rows = [
        {"a": {"b": 1}, "missing": None, "s": Steps([[], [1, 2], None])},
        {"a": {"b": 2}, "missing": pd.NA, "s": Steps()},
    ]
    expected = build_frames(
        serialize_example({"a/b": [1]}, {"s": [EMPTY_INT64, [1, 2], None]}), serialize_example({"a/b": [2]}, {"s": []})
    )
    assert write_bytes(rows) == write_bytes({name: [row[name] for row in rows] for name in rows[0]}) == expected


TABLE = pa.table(
    {
        "n": pa.array([1, None, -3], pa.int16()),
        "f": [0.5, 1.5, None],
        "s": ["a", None, ""],
        "l": [[1, 2], [], None],
        "c": pa.array(["x", "y", "x"]).dictionary_encode(),
        "t": pa.array([1, None, 2], pa.timestamp("ms", "UTC")),
        "d": [datetime.date(2020, 1, 2)] * 3,
        "st": [{"b": True}, {"b": False}, None],
    }
)
DAY = [b"2020-01-02"]
TABLE_RECORDS = [
    serialize_example({"st/b": [1]}, n=[1], f=[0.5], s=[b"a"], l=[1, 2], c=[b"x"], t=[1000], d=DAY),
    serialize_example({"st/b": [0]}, f=[1.5], l=EMPTY_INT64, c=[b"y"], d=DAY),
    serialize_example(n=[-3], s=[b""], c=[b"x"], t=[2000], d=DAY),
]


@pytest.mark.parametrize(
    "make_data",
    [
        lambda table: table,
        lambda table: table.to_reader(max_chunksize=1),
        lambda table: table.to_batches(max_chunksize=2),
        lambda table: table.to_pylist(),
        lambda table: table.to_pydict(),
        lambda table: dict(zip(table.column_names, table.columns, strict=True)),
        lambda table: table.to_pandas(types_mapper={pa.int16(): pd.Int16Dtype()}.get).set_axis([7, 5, 6]),
        lambda table: table.to_pandas(types_mapper=pd.ArrowDtype).set_index("c"),
        pl.from_arrow,
        lambda table: pl.from_arrow(table).lazy(),
    ],
)
def test_every_kind_of_table(make_data):
    assert write_bytes(make_data(TABLE)) == build_frames(*TABLE_RECORDS)
    assert write_bytes(make_data(pa.concat_tables([TABLE] * 4).combine_chunks().slice(9))) == build_frames(
        *TABLE_RECORDS
    )


def test_numpy_columns():
    columns = {
        "m": np.arange(8, dtype=np.uint8).reshape(2, 2, 2),
        "o": np.ma.MaskedArray([np.nan, 1e300], [False, True]),
        "r": Ragged(np.array(["a", "b", "c"]), [1, 3, 3]),
    }
    assert write_bytes(columns) == build_frames(
        serialize_example(m=[0, 1, 2, 3], o=[np.nan], r=[b"b", b"c"]), serialize_example(m=[4, 5, 6, 7], r=[])
    )


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ([1, 2**63], {}, "outside the range of int64"),
        ([1, 2**64], {}, "outside the range of int64"),
        ([0.5, 1e300], {}, "too large for float32"),
        ([[1], [1, None]], {}, "null"),
        ([[[1]], [[1], [2, 3]]], {}, "nested lists differ"),
        ([None, []], {}, "cannot infer the dtype of an empty list"),
        ([1, "a"], {}, "keeps one kind"),
        (["a", "\ud800"], {}, "surrogate"),
        ([1, object()], {}, "cannot be stored"),
        ([1, 256], {"schema": {"x": "uint8"}}, "256 is outside the range of uint8"),
        ([1, 1.5], {"schema": {"x": "int64"}}, "exact integer"),
        ([1, None], {"schema": {"x": "int64"}}, "missing"),
        ([[1, 2], [1]], {"schema": {"x": Field("int64", (2,))}}, "expected 2 values, found 1"),
        ([np.ones((2, 3)), np.ones((3, 2))], {"schema": {"x": Field("float32", (2, 3))}}, "expected shape"),
        (["a", b"\xff"], {"schema": {"x": "string"}}, "not UTF-8"),
    ],
)
def test_what_cannot_be_stored_names_its_row(tmp_path, values, options, message):
    for data in ([{"x": value} for value in values], {"x": values}):
        with pytest.raises(tfrex.SchemaError, match=message) as caught:
            tfrex.write(tmp_path / "data", data, **options)
        assert (caught.value.record, caught.value.feature, os.listdir(tmp_path)) == (1, "x", [])


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([[1], [2, None]], "null"),
        ([[[1]], [[1], [2, 3]]], "nested lists differ"),
        (pa.array([0, 2**63], "uint64"), "range"),
    ],
)
def test_arrow_columns_that_cannot_be_stored(column, message):
    with pytest.raises(tfrex.SchemaError, match=f"record 1, feature 'x': .*{message}"):
        write_bytes(pa.table({"x": column}))


@pytest.mark.parametrize(
    ("dtype", "minimum", "maximum"),
    [("bool", 0, 1), ("int8", -128, 127), ("uint8", 0, 255), ("int32", -(2**31), 2**31 - 1), ("uint32", 0, 2**32 - 1)],
)
@pytest.mark.parametrize("make_data", [list, np.array])
def test_a_narrow_field_accepts_exactly_its_range(dtype, minimum, maximum, make_data):
    schema = {"x": Field(dtype, (2,))}
    assert write_bytes([{"x": make_data([minimum, maximum])}], schema=schema) == build_frames(
        serialize_example(x=[minimum, maximum])
    )
    for out_of_range in (minimum - 1, maximum + 1):
        with pytest.raises(tfrex.SchemaError, match="record 1"):
            write_bytes([{"x": make_data([0, 1])}, {"x": make_data([0, out_of_range])}], schema=schema)


def test_other_declared_fields_check_plain_values():
    schema = {"n": Field("uint64"), "text": Field("string"), "x": Field("float64")}
    row = {"n": 2**64 - 1, "text": "é".encode(), "x": 0.5}
    assert write_bytes([row], schema=schema) == build_frames(serialize_example(n=[-1], text=["é".encode()], x=[0.5]))
    for name, value in {"n": -1, "text": b"\xff", "x": "0.5"}.items():
        with pytest.raises(tfrex.SchemaError, match=f"'{name}'"):
            write_bytes([{**row, name: value}], schema=schema)


def test_large_ids_with_nulls_need_an_int64_field():
    ids = pd.DataFrame({"id": [2**24 + 1, None]})
    with pytest.raises(tfrex.SchemaError, match=r"would change 16777217"):
        write_bytes(ids)
    assert write_bytes(ids, overrides={"id": Field("int64", optional=True)}) == build_frames(
        serialize_example(id=[2**24 + 1]), serialize_example()
    )


def test_a_uint64_field_stores_the_bits():
    assert write_bytes([{"u": 2**64 - 1}], schema={"u": "uint64"}) == build_frames(serialize_example(u=[-1]))


def test_integers_join_floats_only_if_float32_keeps_them():
    assert write_bytes([{"x": 0.5}, {"x": 2}]) == build_frames(serialize_example(x=[0.5]), serialize_example(x=[2.0]))
    for data in ([{"x": 0.5}, {"x": 2**24 + 1}], {"x": [0.5, 2**24 + 1]}):
        with pytest.raises(tfrex.SchemaError, match="would change 16777217"):
            write_bytes(data)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([{"a": {"b": 1}, "a/b": 2}], {}, "two values have this name"),
        ([{"lable": 1}], {"schema": {"label": "int64"}}, "did you mean 'label'"),
        ({"a": [1], "b": [1, 2]}, {}, "has 2 rows"),
        ({"a": 1}, {}, "list of one dict"),
        ([{"a": 1}, tfrex.train.Example.FromString(serialize_example(a=[1.0]))], {}, "keeps one kind"),
    ],
)
def test_invalid_input_is_explained(data, options, message):
    with pytest.raises(tfrex.SchemaError, match=message):
        write_bytes(data, **options)


def test_key_order_and_process_do_not_change_the_bytes():
    names = ["B", "a10", "a1", "a2", "aa", "abc", "ab", "a", "b", "é", ""]
    code = (
        f"import io, tfrex; tfrex.write(f := io.BytesIO(), [dict.fromkeys(set({names}), 1)]); print(f.getvalue().hex())"
    )
    assert (
        run_python(code).strip()
        == run_python(code).strip()
        == build_frames(serialize_example({name: [1] for name in names})).hex()
    )


@pytest.mark.parametrize(("name", "wbits"), [("data.gz", 31), ("data.zlib", 15)])
def test_compression_is_one_stream_that_threads_do_not_change(tmp_path, name, wbits):
    columns = {"n": np.arange(100_000)}
    tfrex.write(tmp_path / name, columns, threads=3)
    inflater = zlib.decompressobj(wbits)
    assert inflater.decompress(compressed := (tmp_path / name).read_bytes()) == write_bytes(columns)
    assert inflater.eof and not inflater.unused_data
    assert (
        write_bytes(({"n": n} for n in range(100_000)), compression=name[5:].replace("gz", "gzip"), threads=1)
        == compressed
    )
    assert gzip.decompress(empty := write_bytes([], compression="GZIP")) == b"" and empty[4:8] == bytes(4)


@pytest.mark.parametrize("make_data", [list, iter, lambda rows: pa.Table.from_pylist(rows)])
@pytest.mark.parametrize(("count", "expected"), [(10, [3, 3, 2, 2]), (2, [1, 1, 0, 0])])
def test_shards_have_even_contiguous_ranges(tmp_path, make_data, count, expected):
    rows = [{"n": n} for n in range(count)]
    result = tfrex.write(tmp_path / "new" / "d", make_data(rows), shards=4)
    assert sorted(os.listdir(tmp_path / "new")) == [f"d-0000{n}-of-00004" for n in range(4)]
    assert [len(tfrex.open(path)) for path in result.paths] == expected
    assert (list(tfrex.open(result.paths)), result.records) == (rows, count)


def test_shard_size_caps_bytes(tmp_path):
    result = tfrex.write(tmp_path / "d", [bytes(484)] * 5 + [bytes(2000), b""], shard_size="1kB")
    assert list(map(os.path.getsize, result.paths)) == [1000, 1000, 500, 2016, 16]


def test_overwriting_replaces_the_whole_set_or_nothing(tmp_path):
    def generate_then_fail():
        yield from [bytes(1 << 20)] * 3
        raise KeyError("stop")

    os.chmod(tfrex.write(tmp_path / "d", [b"old"] * 3, shards=3, sidecar=True).paths[0], 0o600)
    tfrex.write(tmp_path / "d-other", [b"other"])
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        tfrex.write(tmp_path / "d", [b"new"])
    with pytest.raises(KeyError):
        tfrex.write(tmp_path / "d", generate_then_fail(), shard_size=1 << 20, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == before
    tfrex.write(tmp_path / "d", tfrex.open(tmp_path / "d", message=bytes)[1:], shards=2, overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["d-00000-of-00002", "d-00001-of-00002", "d-other"]
    assert list(tfrex.read_records(tmp_path / "d")) == [b"old"] * 2
    assert os.stat(tmp_path / "d-00001-of-00002").st_mode & 0o777 == 0o600


def test_a_writer_publishes_on_close_and_survives_a_refused_row(tmp_path):
    with tfrex.Writer(tmp_path / "data") as writer:
        writer.write({"n": 0})
        with pytest.raises(tfrex.SchemaError, match="record 1"):
            writer.write({"m": 0.5, "n": "a"})
        writer.write_batch({"n": np.array([1, 2])})
        writer.write(tfrex.train.Example.FromString(serialize_example(n=[3])))
        writer.write(serialize_example(n=[4]))
        assert not (tmp_path / "data").exists()
    assert (tmp_path / "data").read_bytes() == build_frames(*(serialize_example(n=[n]) for n in range(5)))
    with pytest.raises(tfrex.TFRecordError, match="closed"):
        writer.write({"n": 5})


def test_an_unclosed_writer_leaves_nothing_and_warns(tmp_path):
    with pytest.warns(UserWarning, match="never closed"):
        tfrex.Writer(tmp_path / "data").write(bytes(1 << 20))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("encoding", ["zlib", "image"])
def test_compressed_values_are_the_same_in_every_thread(encoding):
    schema = {"x": Field("uint8", (8, 8, 3), encoding=encoding)}
    rows = [{"x": np.full((8, 8, 3), value, np.uint8)} for value in range(256)]
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: write_bytes(rows, schema=schema), range(16)))) == 1


def test_compressed_files_are_the_same_at_any_compressor_address():
    data, allocations, outputs = memoryview(build_frames(*(serialize_example(n=[n]) for n in range(300)))), [], set()
    for _ in range(8000):
        allocations.append(np.empty(1 << 16, np.uint8))  # Never touched, and it moves what is allocated next.
        outputs.add(deflater._deflate_chunk(data))
    assert [zlib.decompressobj(-15).decompress(output) for output in outputs] == [data]


@pytest.mark.parametrize("extra", [0, 1, 15, 16, 17, 20])
def test_a_compressed_file_that_ends_just_after_a_chunk(extra):
    payload = bytes(deflater._CHUNK_BYTES - 16 + extra)
    assert gzip.decompress(write_bytes([payload], compression="gzip")) == write_bytes([payload])
