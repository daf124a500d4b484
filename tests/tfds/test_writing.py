"""`write_tfds`, as far as it can be checked without TFDS."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import tfrex
from tests.support import serialize_example
from tests.tfds.reference import plain
from tfrex import Field


def contents(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def test_the_metadata_describes_the_shards(tmp_path):
    written = tfrex.write_tfds(tmp_path, {"train": ({"n": n} for n in range(5)), "empty": []}, "few", shards=2)
    assert (written["train"].records, written["empty"].records) == (5, 0)
    train, _ = json.loads((tmp_path / "dataset_info.json").read_text())["splits"]
    payloads = [serialize_example(n=[n]) for n in range(5)]
    assert (train["shardLengths"], train["numBytes"]) == (["3", "2"], str(sum(map(len, payloads))))
    assert list(tfrex.read_records(tmp_path / "few-train.tfrecord-00001-of-00002")) == payloads[3:]
    assert list(tfrex.open(tmp_path, split="empty")) == []


@pytest.mark.parametrize(
    ("values", "field"),
    [
        ([1, 2], Field("int64")),
        ([0.5, 1], Field("float32")),
        ([1e300, 0.1], Field("float64", encoding="raw")),
        ([np.array([0.1])] * 2, Field("float64", 1, encoding="raw")),
        ([np.int8(1), None], Field("int8", optional=True)),
        ([[], ["a"]], Field("string", (None,))),
        ([[[1], [2, 3]], []], Field("int64", outer=(None, None))),
        ([np.ones((1, 2), "i4"), np.ones((2, 1), "i4")], Field("int32", (None, None), encoding="raw", with_shape=True)),
        ([np.ones((1, 2, 3), "u1"), np.ones((2, 2, 3), "u1")], Field("uint8", (None, 2, 3), encoding="image")),
        ([np.ones((2, 1, 1, 3), "u1")], Field("uint8", (1, 1, 3), encoding="image", outer=(None,))),
    ],
)
def test_features_are_told_from_rows(tmp_path, values, field):
    tfrex.write_tfds(tmp_path, {"train": [{"x": value} for value in values]}, "told")
    ds = tfrex.open(tmp_path)
    assert ds.schema["x"] == field
    assert [plain(row["x"]) for row in ds] == plain(values)


def test_lists_of_dicts_nest(tmp_path):
    rows = [{"a": [{"b": [{"c": 1}, {"c": 2}], "d": 3}, {"b": [], "d": 4}]}, {"a": []}]
    tfrex.write_tfds(tmp_path / "told", {"train": rows})
    tfrex.write_tfds(tmp_path / "given", {"train": rows}, schema=tfrex.open(tmp_path / "told").schema)
    expected = [{"a": {"b": {"c": [[1, 2], []]}, "d": [3, 4]}}, {"a": {"b": {"c": []}, "d": []}}]
    assert plain(list(tfrex.open(tmp_path / "told"))) == plain(list(tfrex.open(tmp_path / "given"))) == expected


def test_a_generator_may_reuse_its_array(tmp_path):
    def rows():
        array = np.zeros(1, np.int64)
        for array[0] in range(3):
            yield {"x": array}

    tfrex.write_tfds(tmp_path, {"train": rows()}, "reused")
    assert [row["x"][0] for row in tfrex.open(tmp_path)] == [0, 1, 2]


@pytest.mark.parametrize("table", [dict, pa.table, pd.DataFrame])
def test_tables(tmp_path, table):
    columns = {"n": [1, 2], "text": ["a", "é"], "tokens": [[1], [2, 3]]}
    tfrex.write_tfds(tmp_path, {"train": table(columns)}, "table")
    assert tfrex.open(tmp_path).to_arrow().to_pydict() == columns


@pytest.mark.parametrize("form", ["dataset", "arrow", "rows", "rows without a schema"])
def test_episodes_can_be_saved_again(robot, tmp_path, form):
    ds = tfrex.open(robot)[3:]
    data = {"dataset": ds, "arrow": ds.to_arrow()}.get(form, iter(ds))
    tfrex.write_tfds(tmp_path / "again", {"train": data}, schema=ds.schema if form == "rows" else None)
    assert list(tfrex.read_records(tmp_path / "again")) == list(tfrex.read_records(robot))[3:]
    features = [json.loads((directory / "features.json").read_text()) for directory in (robot, tmp_path / "again")]
    assert features[0] == features[1]


def test_overwriting_in_place_leaves_nothing_stale(tmp_path):
    schema = {"n": "int64", "label": Field("int64", labels=["a"])}
    rows = [{"n": n, "label": 0} for n in range(4)]
    tfrex.write_tfds(tmp_path, {"train": rows, "test": rows}, "old", schema, shards=2)
    (tmp_path / "notes.txt").write_text("mine")
    subset = {"train": tfrex.open(tmp_path, split="train[1:]", columns=["n"])}
    with pytest.raises(FileExistsError, match="overwrite=True"):
        tfrex.write_tfds(tmp_path, subset, "new")
    tfrex.write_tfds(tmp_path, subset, "new", overwrite=True)
    names = {"dataset_info.json", "features.json", "new-train.tfrecord-00000-of-00001", "notes.txt"}
    assert contents(tmp_path).keys() == names
    assert list(tfrex.open(tmp_path)) == [{"n": 1}, {"n": 2}, {"n": 3}]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"steps": [{"a": 1, "b": 2}, {"a": 1}], "label": 0}, "'steps/b'"),
        ({"steps": [{"a": 1, "b": 2, "c": 3}], "label": 0}, "'steps/c'.*no such feature"),
        ({"steps": {"a": [1, 2], "b": [1]}, "label": 0}, "'steps/b'.*1 steps, but 'steps/a' has 2"),
        ({"steps": [], "label": "cta"}, "did you mean 'cat'"),
        ({"steps": [], "label": 2}, "found 2"),
    ],
)
def test_a_bad_row_changes_nothing(robot, row, message):
    before, good = contents(robot), {"steps": [], "label": -1}
    schema = {"steps": {"a": "int64", "b": "int64"}, "label": Field("int64", labels=["cat", "dog"])}
    with pytest.raises(tfrex.SchemaError, match=f"split test, record 1.*{message}"):
        tfrex.write_tfds(robot, {"train": [good], "test": [good, row]}, schema=schema, overwrite=True)
    assert contents(robot) == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "../up"}, "needs a name="),
        ({"version": "1"}, "version must be"),
        ({"splits": {"a/b": []}}, "a split's name"),
        ({"splits": [{"n": 1}]}, "by split"),
        ({"splits": {"train": []}}, "no features"),
        ({"splits": {"train": [{"n": []}]}}, "pass schema="),
        ({"splits": {"train": [{"n": 1}, {"n": "a"}]}}, "mix strings and numbers"),
        ({"schema": {"n": Field("int64", labels=["two\nlines"])}}, "each one line"),
        ({"schema": {"n": Field("uint8", (1, 1, 3), encoding="image", optional=True)}}, "missing image"),
        ({"schema": {"n": Field("int64", (None,), optional=True)}}, "list of free length"),
    ],
)
def test_refusals(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfrex.write_tfds(tmp_path, **{"splits": {"train": [{"n": 1}]}, "name": "refused", **options})
    assert not contents(tmp_path)
