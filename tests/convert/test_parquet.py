import datetime
import io
import math

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tfrex
from tests.convert.helpers import assert_rows_equal, read_rows, read_serialized_features, to_float32
from tests.support import list_corpus_files, save_records, serialize_example
from tfrex import Field
from tfrex.convert import ConvertError, convert

needs_null_fixed_size_lists = pytest.mark.skipif(
    int(pa.__version__.split(".")[0]) < 26, reason="older pyarrow cannot read null fixed-size lists from Parquet"
)

RECORDS = [
    serialize_example(
        n=[1 << 62], x=[0.5], s=[b"a"], b=[b"\xff"], v=[1, 2], pair=[1.0, 2.0], lists={"t": [[1], [2, 3]]}
    ),
    serialize_example(n=[2], s=[b""], b=[b""], v=np.empty(0, np.int64), lists={"t": []}),
]


@needs_null_fixed_size_lists
def test_other_readers_see_the_values_and_they_round_trip(tmp_path):
    convert(save_records(tmp_path / "in", RECORDS), tmp_path / "out.parquet")
    assert duckdb.sql(f"select n, x, s, b, v, t from '{tmp_path}/out.parquet'").fetchall() == [
        (1 << 62, 0.5, "a", b"\xff", [1, 2], [[1], [2, 3]]),
        (2, None, "", b"", [], []),
    ]
    convert(tmp_path / "out.parquet", tmp_path / "back")
    assert list(tfrex.read_records(tmp_path / "back")) == RECORDS


@pytest.mark.parametrize(
    "entry", [e for e in list_corpus_files() if "Example" in (e.get("message") or "")], ids=lambda e: e["file"]
)
def test_real_files_round_trip(entry, tmp_path):
    def read_features_with_kinds(path):
        return [({k: v for k, v in context.items() if v}, lists) for context, lists in read_serialized_features(path)]

    convert(entry["location"], tmp_path / "out.parquet")
    convert(tmp_path / "out.parquet", tmp_path / "back")
    assert read_features_with_kinds(tmp_path / "back") == read_features_with_kinds(entry["location"])


def test_arrow_types_and_what_they_lose(tmp_path):
    table = {
        "flag": [True, None],
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "exact": [0.5, None],
        "pi": [[math.pi], []],
        "day": [datetime.date(2024, 1, 2), None],
        "at": pa.array([1_000_001, None], pa.timestamp("ns")),
        "in": [{"a": 1, "boxes": [{"x": 1, "c": "p"}, {"x": 2, "c": "q"}]}, None],
        "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
    }
    pq.write_table(pa.table(table), tmp_path / "in.parquet")
    result = convert(tmp_path / "in.parquet", tmp_path / "out")
    first = {
        "flag": 1,
        "kind": b"a",
        "exact": 0.5,
        "pi": to_float32(math.pi),
        "day": b"2024-01-02",
        "at": 1000,
        "in/a": 1,
    }
    first |= {"in/boxes/x": [1, 2], "in/boxes/c": [b"p", b"q"], "map/key": b"k", "map/value": 1}
    assert_rows_equal(read_rows(tmp_path / "out"), [first, {"kind": b"b", "pi": [], "map/key": [], "map/value": []}])
    assert result.rounded == ["pi"]
    assert "'at' lost its nanoseconds" in result.notes[0]
    convert(tmp_path / "in.parquet", tmp_path / "some", columns=["in/boxes/x", "kind"])
    assert read_rows(tmp_path / "some") == [{"kind": b"a", "in/boxes/x": [1, 2]}, {"kind": b"b"}]


def test_partition_directories_are_columns(tmp_path):
    table = pa.table({"x": [1, 2], "year": [2023, 2024], "zip": ["02134", None]})
    pq.write_to_dataset(table, tmp_path / "run=7", partition_cols=["year", "zip"])
    convert(tmp_path / "run=7", tmp_path / "out")
    assert_rows_equal(read_rows(tmp_path / "out"), [{"x": 1, "year": 2023, "zip": b"02134"}, {"x": 2, "year": 2024}])


def test_shards_codecs_and_decoding(tmp_path):
    source = save_records(
        tmp_path / "in", [serialize_example(a=[np.float64(i / 3).tobytes()], b=[i]) for i in range(5)]
    )
    field = {"a": Field("float64", encoding="raw")}
    result = convert(source, tmp_path / "out.parquet", shards=2, compression="zstd", overrides=field)
    assert [pq.read_table(path)["a"].to_pylist() for path in result.paths] == [[0, 1 / 3], [2 / 3, 1, 4 / 3]]
    assert pq.read_metadata(result.paths[0]).row_group(0).column(0).compression == "ZSTD"
    assert not convert(tmp_path / "out.parquet", tmp_path / "back").rounded
    assert read_serialized_features(tmp_path / "back") == read_serialized_features(source)


@needs_null_fixed_size_lists
def test_streams_and_urls(tmp_path):
    stream = io.BytesIO()
    convert(save_records(tmp_path / "in", RECORDS), stream, dest_format="parquet")
    convert(io.BytesIO(stream.getvalue()), "memory://convert/a.tfrecord", overwrite=True)
    convert("memory://convert/a.tfrecord", "memory://convert/a.parquet", overwrite=True)
    convert("memory://convert/a.parquet", tmp_path / "back")
    assert list(tfrex.read_records(tmp_path / "back")) == RECORDS


def test_errors_name_their_file(tmp_path):
    pq.write_table(pa.table({"x": [[1]]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"x": [[1], [None]]}), tmp_path / "2.parquet")
    with pytest.raises(tfrex.SchemaError, match=r"2.parquet, record 1, feature 'x': a list holds a null"):
        convert(tmp_path / "*.parquet", tmp_path / "out")
    (tmp_path / "2.parquet").write_bytes((tmp_path / "1.parquet").read_bytes()[:-9])
    with pytest.raises(ConvertError, match=r"2.parquet: it cannot be read as Parquet"):
        convert(tmp_path / "*.parquet", tmp_path / "out")
    assert len(list(tmp_path.iterdir())) == 2
