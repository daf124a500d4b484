"""Specs as schemas, and schemas as source text."""

import io

import numpy as np
import pytest

import tfrex
from tests.support import build_frames, import_optional_dependency, serialize_example
from tfrex import Field, Schema
from tfrex.io import FixedLenFeature, FixedLenSequenceFeature, RaggedFeature, SparseFeature, VarLenFeature

ODD_NAME = 'it\'s "odd"\n\x1b\\ é'
SCHEMA = Schema(
    {
        "label": Field("uint8", labels=["cat", "dog"], metadata={"range": [0, 1.5]}),
        ODD_NAME: Field("string", default="it's"),
        "nested": {"score": Field("float32", (2, 2), default=np.nan), "id": Field("uint64", default=2**64 - 1)},
        "renamed": Field("bytes", optional=True, key="stored"),
        "boxes": Field("float32", (None, 4)),
        "columns": Field("int64", (2, None)),
        "nothing": Field("null"),
        "raw": Field("complex64", 2, encoding="raw", default=1j),
        "packed": Field("float16", (None,), encoding="zlib"),
        "shaped": Field("int8", (None, None), encoding="raw", with_shape=True),
        "lists": Field("int64", outer=(None, None)),
        "tensor": Field("float64", (None, None), encoding="tensor"),
        "frames": Field("uint8", (None, None, 3), encoding="image", resize=(4, 4), outer=(None,)),
        "steps": Field("int64", 2, sequence=True, optional=True),
        "words": Field("string", (None,), sequence=True),
        "gaps": Field("float32", sequence=True, optional_steps=True),
    }
)
ROW = {
    "label": 1,
    "boxes": np.ones((2, 4)),
    "columns": [[1], [2]],
    "packed": [1],
    "shaped": [[1]],
    "tensor": [[1]],
    "lists": [[1], []],
    "frames": [np.zeros((2, 2, 3), "u1")],
    "words": [["a", "b"], []],
    "gaps": [None, 1],
}


def run(source):
    exec(source, names := {})
    return names


def rows(payloads, schema):
    return tfrex.open(io.BytesIO(build_frames(*payloads)), schema=schema).to_arrow().to_pylist()


def test_specs_read_what_parse_example_reads():
    specs = {
        "fixed": FixedLenFeature([2], tfrex.int64, [8, 9]),
        "text": FixedLenFeature([], tfrex.string, "none"),
        "listed": VarLenFeature(tfrex.float32),
        "pairs": FixedLenSequenceFeature([2], tfrex.int64, allow_missing=True),
        "renamed": RaggedFeature(tfrex.int64, "fixed"),
    }
    assert rows([serialize_example(fixed=[1, 2], text=[b"\xff"], listed=[0.5], pairs=[1, 2, 3, 4]), b""], specs) == [
        {"fixed": [1, 2], "text": b"\xff", "listed": [0.5], "pairs": [[1, 2], [3, 4]], "renamed": [1, 2]},
        {"fixed": [8, 9], "text": b"none", "listed": [], "pairs": [], "renamed": []},
    ]


def test_a_spec_of_several_features_gives_each_of_them():
    specs = {
        "sparse": SparseFeature("i", "v", tfrex.float32, 9),
        "words": RaggedFeature(tfrex.string, partitions=[RaggedFeature.RowLengths("n")]),
    }
    payload, row = serialize_example(i=[3], v=[0.5], words=[b"a"], n=[1, 0]), {"i": [3], "v": [0.5]}
    expected = [{"sparse": row, "words": {"n": [1, 0], "words": [b"a"]}}]
    assert rows([payload], specs) == expected
    tfrex.write(stream := io.BytesIO(), expected, schema=specs)
    assert stream.getvalue() == build_frames(payload)


def test_specs_of_feature_lists():
    payload = serialize_example({"x": [1]}, {"x": [[2, 3], [4]], "y": [[0.5]]})
    assert rows([payload], {"y": FixedLenSequenceFeature([], tfrex.float32)}) == [{"y": [0.5]}]
    schema = Schema.from_specs({"x": FixedLenFeature([], tfrex.int64)}, {"x": VarLenFeature(tfrex.int64)})
    assert rows([payload], schema) == [{"x": 1, "feature_lists/x": [[2, 3], [4]]}]


def test_a_bad_spec_is_named():
    with pytest.raises(ValueError, match="feature 'x': default_value has 1 values, but shape"):
        Schema({"x": FixedLenFeature([2], tfrex.int64, 7)})


def test_python_source_gives_the_same_schema():
    source = SCHEMA.to_python()
    assert Schema(run(source)["schema"]).to_json() == SCHEMA.to_json()
    assert source.replace("\n", "").isprintable()


@pytest.mark.parametrize("library", ["tfrex", pytest.param("tensorflow", marks=pytest.mark.partner)])
def test_tensorflow_source_parses_what_the_schema_wrote(library):
    tf = import_optional_dependency(library)
    tfrex.write(stream := io.BytesIO(), [ROW], schema=SCHEMA)
    names = run(SCHEMA.to_tensorflow().replace("import tensorflow", f"import {library}"))
    payload = stream.getvalue()[12:-4]
    context, lists = tf.io.parse_single_sequence_example(payload, names["context_features"], names["sequence_features"])
    assert [context[name].numpy() for name in ("label", ODD_NAME, "nested/id")] == [1, b"it's", -1]
    assert np.isnan(context["nested/score"].numpy()).all() and context["boxes"].shape == (2, 4)
    assert context["lists/ragged_row_lengths_0"].values.numpy().tolist() == [1, 0]
    assert context["shaped/shape"].numpy().tolist() == [1, 1] and "stored" in context
    assert tf.io.parse_tensor(context["tensor"], tf.float64).numpy().tolist() == [[1]]
    assert (lists["steps"].shape, lists["words"].shape, lists["gaps"].shape) == ((0, 2), (2, 2), (2, 1))
