"""What needs no TensorFlow: results as scripts use them, errors, and where tfrex differs on purpose."""

import pickle

import numpy as np
import pytest

import tfrex as tf
from tests.io.random_cases import PARTITIONS, partition
from tests.support import run_python, serialize_example
from tfrex.io import FixedLenFeature, FixedLenSequenceFeature, RaggedFeature, SparseFeature, VarLenFeature

NONE = np.empty(0, np.int64)


def ragged(*kinds, **options):
    partitions = [getattr(RaggedFeature, kind)(2 if kind == "UniformRowLength" else "p") for kind in kinds]
    return {"v": RaggedFeature(tf.int64, partitions=partitions, **options)}


def get_error_location(payloads, specs, match, parse=tf.io.parse_example):
    with pytest.raises(tf.SchemaError, match=match) as caught:
        parse(payloads, specs)
    return caught.value.record, caught.value.feature


def parse_lists(payloads, specs):
    return tf.io.parse_sequence_example(payloads, sequence_features=specs)[1]


def test_a_tensorflow_script_runs_without_tensorflow(tmp_path):
    script = """
import sys
import tfrex as tf

tensor = tf.io.serialize_tensor([[1.5, 2]])
feature = {
    "tensor": tf.train.Feature(bytes_list=tf.train.BytesList(value=[tensor.numpy()])),
    "raw": tf.train.Feature(bytes_list=tf.train.BytesList(value=[b"\\1\\0\\2\\0"])),
    "label": tf.train.Feature(int64_list=tf.train.Int64List(value=[7])),
}
record = tf.train.Example(features=tf.train.Features(feature=feature)).SerializeToString()
with tf.io.TFRecordWriter("data.tfrecord", options="GZIP") as writer:
    writer.write(record)
text = tf.io.FixedLenFeature([], tf.string)
parsed = tf.io.parse_single_example(record, {"tensor": text, "raw": text, "label": tf.io.FixedLenFeature([], tf.int64)})
print(tf.io.parse_tensor(parsed["tensor"], out_type=tf.float32).numpy().tolist(), parsed["label"].numpy() + 1)
print(tf.io.decode_raw(parsed["raw"], tf.int16).numpy(), parsed["raw"].numpy(), "tensorflow" in sys.modules)
"""
    assert run_python(script, cwd=tmp_path) == "[[1.5, 2.0]] 8\n[1 2] b'\\x01\\x00\\x02\\x00' False\n"


def test_dense_results_are_numpy_arrays():
    specs = {"x": FixedLenFeature([2], tf.float32), "s": FixedLenFeature([], tf.string)}
    parsed = pickle.loads(pickle.dumps(tf.io.parse_single_example(serialize_example(x=[1.0, 2.0], s=[b"a\0"]), specs)))
    assert isinstance(parsed["x"], np.ndarray) and type(parsed["x"].numpy()) is np.ndarray
    assert parsed["x"].dtype == tf.float32 and np.zeros(1, tf.uint8).dtype == tf.uint8.as_numpy_dtype == np.uint8
    assert parsed["s"].shape == () and parsed["s"].numpy() == bytes(parsed["s"]) == b"a\0"


def test_a_result_does_not_share_its_default():
    specs = {"x": FixedLenFeature([2], tf.int64, [1, 2])}
    tf.io.parse_single_example(b"", specs)["x"][0] = 9
    assert tf.io.parse_single_example(b"", specs)["x"].tolist() == [1, 2]


def test_sparse_and_ragged_results():
    payloads = [serialize_example(v=[b"a", b"b"]), b"", serialize_example(v=[b"c"])]
    sparse = tf.io.parse_example(payloads, {"v": VarLenFeature(tf.string)})["v"]
    assert (sparse.indices.tolist(), sparse.shape) == ([[0, 0], [0, 1], [2, 0]], (3, 2))
    assert sparse.to_dense("-").tolist() == [[b"a", b"b"], [b"-", b"-"], [b"c", b"-"]]
    rows = pickle.loads(pickle.dumps(tf.io.parse_example(payloads, {"v": RaggedFeature(tf.string)})["v"]))
    assert rows.to_list() == [row.tolist() for row in rows.numpy()] == [[b"a", b"b"], [], [b"c"]]
    assert (rows.shape, rows.row_splits.dtype, rows.row_lengths().tolist()) == ((3, None), np.int32, [2, 0, 1])
    assert rows.to_tensor().tolist() == [[b"a", b"b"], [b"", b""], [b"c", b""]]
    assert rows[2].numpy().tolist() == [b"c"] and rows[1:].row_splits.tolist() == [0, 0, 1]


def test_an_empty_batch():
    specs = {"x": FixedLenFeature([2], tf.int64)}, {"s": FixedLenSequenceFeature([3], tf.string)}
    context, lists, lengths = tf.io.parse_sequence_example([], *specs)
    assert (context["x"].shape, lists["s"].shape, lengths["s"].shape) == ((0, 2), (0, 0, 3), (0,))


@pytest.mark.parametrize("kind", PARTITIONS[:-1])
def test_partitions(kind):
    cells = [([1, 2, 3], [2, 0, 1]), (NONE, []), ([4], [0, 1])]
    expected = [[[1, 2], [], [3]], [], [[], [4]]]
    payloads = [serialize_example(v=values, p=partition(kind, lengths)) for values, lengths in cells]
    assert tf.io.parse_example([*payloads, b""], ragged(kind))["v"].to_list() == [*expected, []]
    assert tf.io.parse_single_example(payloads[0], ragged(kind))["v"].to_list() == expected[0]
    steps = serialize_example(lists={"v": [values for values, _ in cells], "p": [partition(kind, n) for _, n in cells]})
    assert parse_lists([steps], ragged(kind))["v"].to_list() == [expected]


@pytest.mark.parametrize(
    ("kind", "stored", "match"),
    [
        ("RowLengths", [1, 1], "exactly those"),
        ("RowLengths", [2, 2], "exactly those"),
        ("RowLengths", [4, -1], "negative"),
        ("RowLengths", [2**62] * 4 + [3], "past their end"),
        ("RowLengths", [2**32 + 3], "past their end"),
        ("RowSplits", [1, 3], "start at 0"),
        ("RowSplits", [0, 2], "exactly those"),
        ("RowSplits", [0, 2, 1, 3], "not fall"),
        ("RowStarts", [1], "exactly those"),
        ("RowStarts", NONE, "exactly those"),
        ("RowLimits", [4], "past their end"),
        ("ValueRowIds", [0, 0], "one id for each"),
        ("ValueRowIds", [1, 0, 1], "not fall"),
        ("ValueRowIds", [0, 0, 2**63 - 1], "rows"),
    ],
)
def test_a_partition_must_fit_its_own_record(kind, stored, match):
    good = partition(kind, [2, 1])
    payloads = [serialize_example(v=[1, 2, 3], p=p) for p in (good, stored, good)]
    assert get_error_location(payloads, ragged(kind), match) == (1, "p")
    steps = serialize_example(lists={"v": [[1, 2, 3]] * 2, "p": [good, stored]})
    assert get_error_location([b"", b"", steps], ragged(kind), f"step 1: .*{match}", parse_lists) == (2, "p")


def test_values_never_move_to_a_neighbouring_record():
    assert (
        get_error_location(
            [serialize_example(v=[1, 2], p=[1]), serialize_example(v=[3], p=[2])], ragged("RowLengths"), "RowLengths"
        )[1]
        == "p"
    )
    assert get_error_location(
        [serialize_example(v=[1]), serialize_example(v=[2])], ragged("UniformRowLength"), "does not divide"
    ) == (0, "v")
    steps = [serialize_example(lists={"v": [[1]], "p": []}), serialize_example(lists={"v": [], "p": [[1]]})]
    assert get_error_location(steps, ragged("RowLengths"), "expected 1 steps", parse_lists) == (0, "p")
    sparse = {"x": SparseFeature("i", "v", tf.int64, 5)}
    assert get_error_location(
        [serialize_example(i=[0, 1], v=[1]), serialize_example(i=NONE, v=[2])], sparse, "an index for each"
    ) == (0, "i")


@pytest.mark.parametrize("index", [-1, 5])
def test_a_sparse_index_must_be_in_range(index):
    payloads = [serialize_example(i=[4, 0], v=[1, 2]), serialize_example(i=[index], v=[3])]
    assert get_error_location(payloads, {"x": SparseFeature("i", "v", tf.int64, 5)}, f"index {index} lies outside") == (
        1,
        "i",
    )


def test_a_repeated_index_is_kept_but_not_made_dense():
    sparse = tf.io.parse_single_example(
        serialize_example(i=[1, 1], v=[7, 8]), {"x": SparseFeature("i", "v", tf.int64, 5)}
    )["x"]
    assert sparse.values.tolist() == [7, 8]
    with pytest.raises(ValueError, match="repeated"):
        sparse.to_dense()


def test_a_context_key_without_a_kind_takes_its_default():
    context, _ = tf.io.parse_single_sequence_example(serialize_example(x=None), {"x": FixedLenFeature([], tf.int64, 3)})
    assert context["x"] == 3


@pytest.mark.parametrize(
    ("payload", "match"),
    [
        (serialize_example(X=[1]), "did you mean 'X'.*default_value"),
        (serialize_example(x=[1, 2]), "expected 1 value, found 2; correct the spec's shape; VarLenFeature"),
        (serialize_example(x=[1.0]), "expected int64 values, found float32; correct the spec's dtype"),
        (serialize_example(lists={"x": [[1]]}), "sequence_features"),
    ],
)
def test_errors_refer_to_specs_and_name_the_record(payload, match):
    with pytest.raises(tf.SchemaError, match=f"^second, record 1, feature 'x': .*{match}"):
        tf.io.parse_example(
            [serialize_example(x=[1]), payload], {"x": FixedLenFeature([], tf.int64)}, ["first", "second"]
        )


def test_errors_about_feature_lists_refer_to_specs():
    specs = {"x": FixedLenSequenceFeature([], tf.int64)}
    assert get_error_location([b""], specs, "allow_missing=True", parse_lists) == (0, "x")
    assert get_error_location([serialize_example(x=[1])], specs, "context_features", parse_lists) == (0, "x")
    assert get_error_location(
        [serialize_example(lists={"x": [None]})], specs, "step 0: .*use VarLenFeature", parse_lists
    ) == (
        0,
        "x",
    )


def test_wrong_arguments():
    specs = {"x": VarLenFeature(tf.int64)}
    assert get_error_location([b"", b"not an Example"], specs, "not an Example") == (1, None)
    with pytest.raises(TypeError, match="SerializeToString"):
        tf.io.parse_example([tf.train.Example()], specs)
    with pytest.raises(ValueError, match="takes no list"):
        tf.io.parse_single_example([b""], specs)
    with pytest.raises(ValueError, match=r"feature 'x': .* found uint8"):
        tf.io.parse_example([b""], {"x": VarLenFeature(tf.uint8)})


@pytest.mark.parametrize(
    "form", [list, tuple, iter, lambda items: np.array(items, object), lambda i: map(bytearray, i)]
)
def test_payloads_come_in_any_container(form):
    parsed = tf.io.parse_example(
        form([serialize_example(x=[1]), serialize_example(x=[0])]), {b"x": FixedLenFeature([], tf.int64)}
    )
    assert parsed[b"x"].tolist() == [1, 0]


def test_remembered_specs_are_never_taken_for_others():
    specs, payload = {}, serialize_example(v=[1, 2], p=[0, 2])
    for _ in range(2):
        for kind, expected in {"RowStarts": [[1, 2], []], "RowLimits": [[], [1, 2]], "RowSplits": [[1, 2]]}.items():
            specs |= ragged(kind)
            assert tf.io.parse_single_example(payload, specs)["v"].to_list() == expected
    for default in (0.0, -0.0, *range(300), np.float32(0.5), np.array(1.5)):
        found = tf.io.parse_single_example(b"", {"x": FixedLenFeature([], tf.float32, default)})["x"]
        assert found.tobytes() == np.float32(default).tobytes()


def test_decode_raw_says_which_string_is_wrong():
    with pytest.raises(tf.SchemaError, match=r"record 1: expected 2 bytes .* found 4"):
        tf.io.decode_raw([b"ab", b"abcd"], tf.int16)
    assert tf.io.decode_raw([b"\1", b"\0\2\3"], tf.int16, False, fixed_length=2).tolist() == [[256], [2]]


@pytest.mark.parametrize("make_default", [list, np.array])
def test_a_mutated_default_takes_effect(make_default):
    default = make_default([1, 2])
    specs = {"x": tf.io.FixedLenFeature([2], tf.int64, default)}
    tf.io.parse_single_example(b"", specs)
    default[0] = 7
    assert tf.io.parse_single_example(b"", specs)["x"].tolist() == [7, 2]


def test_a_mutated_shape_takes_effect():
    specs = {"x": tf.io.FixedLenFeature([2], tf.int64)}
    tf.io.parse_single_example(serialize_example(x=[1, 2]), specs)
    specs["x"].shape.append(1)
    assert tf.io.parse_single_example(serialize_example(x=[1, 2]), specs)["x"].tolist() == [[1], [2]]
