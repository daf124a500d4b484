import gzip

import pytest

import tfrex as library
from tests.cli.command import tfrex
from tests.convert.helpers import assert_rows_equal, read_rows
from tests.support import import_optional_dependency, save_records, serialize_example


@pytest.fixture(autouse=True)
def _enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("zip,pi,n\n10001,3.14159265358979,1\n90210,0.5,NA\n")


def test_notes_name_options():
    result = tfrex("convert", "in.csv", "out")
    assert "float32 rounded numbers in 'pi'" in result.err and "--schema NAME=float64:raw" in result.err
    assert "--missing" in result.err and "Wrote 2 records to out" in result.err
    assert not result.data


def test_options_reach_the_library(tmp_path):
    options = "--schema", "zip=string", "--missing", "NA", "--columns", "zip,n", "--shards", 2, "--compression", "gzip"
    report = tfrex("convert", "in.csv", "out", *options, "--json").json
    assert (report["records"], report["rounded"], len(report["paths"])) == (2, [], 2)
    assert gzip.decompress((tmp_path / "out-00001-of-00002").read_bytes())
    assert_rows_equal(read_rows("out@2"), [{"zip": b"10001", "n": 1}, {"zip": b"90210"}])
    (tmp_path / "schema.json").write_bytes(tfrex("schema", "out@2", "--as", "json").data)
    tfrex("convert", "in.csv", "again", "--schema", "schema.json", "--missing", "NA", "--columns", "zip,n")
    assert_rows_equal(read_rows("again"), read_rows("out@2"))


@pytest.mark.parametrize("file_format", ["csv", "tsv", "jsonl", "parquet"])
def test_pipes_both_ways(tmp_path, file_format):
    records = save_records(
        tmp_path / "in", [serialize_example(n=[1], s=[b"a"]), serialize_example(n=[2], s=[b"b"])]
    ).read_bytes()
    converted = tfrex("convert", "-", "-", "--to", file_format, stdin=records).data
    assert tfrex("convert", "-", "-", stdin=converted).data == records


def test_nothing_is_replaced_without_force(tmp_path):
    (tmp_path / "out").write_bytes(b"old")
    assert "--force" in tfrex("convert", "in.csv", "out", code=1).err
    assert "own input" in tfrex("convert", "in.csv", "in.csv", "--to", "tfrecord", "--force", code=1).err
    (tmp_path / "cut").write_bytes(save_records(tmp_path / "cut", [serialize_example(n=[1])] * 2).read_bytes()[:-1])
    tfrex("convert", "cut", "out", "--to", "jsonl", "--force", code=1)
    assert (tmp_path / "out").read_bytes() == b"old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cut", "in.csv", "out"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out.parquet"], "one side must be TFRecord"),
        (["out.xlsx"], "no .xlsx output"),
        (["out", "--encoding", "klingon"], "unknown text encoding"),
        (["out", "--schema", "zip=text"], "unknown dtype"),
        (["out", "--label", "zip"], "--label is for writing images"),
    ],
)
def test_wrong_usage(arguments, message):
    assert message in tfrex("convert", "in.csv", *arguments, code=2).err


def test_a_tfds_split(tmp_path):
    splits = {"train": [{"a": {"n": n}} for n in range(4)], "test": [{"a": {"n": 9}}]}
    library.write_tfds(tmp_path / "set", splits)
    assert tfrex("convert", "set", "-", "--to", "csv", "--split", "train[:50%]").out == "a/n\n0\n1\n"
    assert "--split" in tfrex("convert", "set", "out.parquet", code=1).err
    tfrex("convert", "set", "out.parquet", "--split", "test")
    tfrex("convert", "out.parquet", "back")
    assert read_rows("back") == [{"a/n": 9}]


@pytest.mark.partner
def test_tensorflow_reads_the_result(tmp_path):
    tf = import_optional_dependency("tensorflow")
    (tmp_path / "in.jsonl").write_text('{"x": 1, "s": "a"}\n{"x": null, "s": "b"}\n{"x": 2.5, "s": "c"}\n')
    tfrex("convert", "in.jsonl", "out")
    spec = {"x": tf.io.FixedLenFeature((), tf.float32, -1.0), "s": tf.io.FixedLenFeature((), tf.string)}
    parsed = tf.io.parse_example(next(iter(tf.data.TFRecordDataset("out").batch(3))), spec)
    assert (parsed["x"].numpy().tolist(), parsed["s"].numpy().tolist()) == ([1, -1, 2.5], [b"a", b"b", b"c"])
