"""A sidecar stores the fields that the writer declared."""

from unittest import mock

import numpy as np
import pytest

import tfrex
from tfrex import Field
from tfrex.inference import write_index

SCHEMA = {
    "boxes": Field("int64", (None, None), encoding="raw", with_shape=True),
    "flag": Field("bool", optional=True),
    "label": Field("uint8", key="class/label"),
    "time": Field("float64", encoding="raw"),
    "tokens": Field("int64", (None,)),
}
ROWS = [{"boxes": np.eye(2, dtype=np.int64), "label": 3, "time": 0.1, "tokens": [7]}] * 2


@pytest.fixture
def path(tmp_path):
    tfrex.write(tmp_path / "data", ROWS, SCHEMA, shards=3, sidecar=True)
    return tmp_path / "data"


@pytest.mark.parametrize("on_corrupt", ["raise", "skip"])
def test_rows_read_back_as_declared(path, on_corrupt):
    np.testing.assert_equal(list(tfrex.open(path, on_corrupt=on_corrupt)), [{**row, "flag": None} for row in ROWS])
    assert tfrex.open(path, on_corrupt=on_corrupt).schema == SCHEMA


def test_overrides_and_columns_apply_to_declared_fields(path):
    dataset = tfrex.open(path, overrides={"tokens": "int32"}, columns=["tokens", "label"])
    assert dataset.schema == {"tokens": Field("int32"), "label": SCHEMA["label"]}


def test_undeclared_features_are_inferred(tmp_path):
    tfrex.write(tmp_path / "data", [{"a": [1], "b": [1]}], overrides={"a": Field("int64", (None,))}, sidecar=True)
    assert tfrex.open(tmp_path / "data").schema == {"a": Field("int64", (None,)), "b": Field("int64")}


def test_files_that_disagree_on_a_field_have_it_inferred(tmp_path):
    tfrex.write(tmp_path / "a", [{"x": 1}], {"x": "uint8"}, sidecar=True)
    tfrex.write(tmp_path / "b", [{"x": 1000}], sidecar=True)
    assert list(tfrex.open([tmp_path / "a", tmp_path / "b"])) == [{"x": 1}, {"x": 1000}]


def test_indexing_again_keeps_the_declared_fields(path):
    tfrex.write_index(path)
    assert tfrex.open(path).schema == SCHEMA


def test_a_copy_keeps_the_declared_fields(path, tmp_path):
    tfrex.write(tmp_path / "copy", tfrex.open(path), sidecar=True)
    assert tfrex.open(tmp_path / "copy").schema == SCHEMA


@pytest.mark.parametrize("threads", [1, 3])
def test_the_sidecar_pass_uses_the_threads_of_the_writer(tmp_path, threads):
    collect = write_index.collect_block_statistics
    with mock.patch.object(write_index, "collect_block_statistics", wraps=collect) as spy:
        tfrex.write(tmp_path / "data", ROWS, SCHEMA, sidecar=True, threads=threads)
    assert spy.call_args.args[2] == threads
