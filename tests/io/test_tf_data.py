"""`import tfrex as tf` for `tf.data` scripts."""

import threading

import numpy as np
import pytest

import tfrex
from tests.io.tf_data_scripts import SCRIPTS, build_specs, encode_image, open_ids, open_shards, write_inputs
from tests.support import import_optional_dependency


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    write_inputs(directory := tmp_path_factory.mktemp("inputs"))
    return directory


def describe_value(value):
    if isinstance(value, dict):
        return {key: describe_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(describe_value, value))
    if hasattr(value, "dense_shape"):
        return "sparse", describe_value([value.indices, value.values, value.dense_shape])
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    return hasattr(value, "numpy"), array.dtype, array.shape, array.tolist()


@pytest.mark.partner
@pytest.mark.parametrize("name", SCRIPTS)
def test_script_gives_tensorflows_result(name, directory):
    expected = SCRIPTS[name](import_optional_dependency("tensorflow"), directory)
    assert describe_value(SCRIPTS[name](tfrex, directory)) == describe_value(expected)


@pytest.mark.partner
@pytest.mark.parametrize("channels", [0, 1, 3])
def test_decode_jpeg_matches_the_accurate_dct(channels):
    jpeg = encode_image(0, "JPEG", (24, 40, 3))
    expected = import_optional_dependency("tensorflow").io.decode_jpeg(jpeg, channels, dct_method="INTEGER_ACCURATE")
    np.testing.assert_array_equal(tfrex.io.decode_jpeg(jpeg, channels), expected)


def test_records_before_corruption_are_delivered(directory):
    assert SCRIPTS["catch_data_loss"](tfrex, directory) == 2


@pytest.mark.parametrize("reshuffle", [True, False])
def test_seeded_shuffle_repeats_between_runs_and_optionally_between_passes(directory, reshuffle):
    def read_two_passes():
        shuffled = open_ids(tfrex, directory).shuffle(100, seed=3, reshuffle_each_iteration=reshuffle)
        return [list(shuffled.as_numpy_iterator()) for _ in range(2)]

    first, second = read_two_passes()
    assert [first, second] == read_two_passes()
    assert sorted(first) == list(range(11)) != first
    assert (first != second) == reshuffle


def test_shuffle_lookahead_is_bounded_by_buffer_size(directory):
    ids = list(open_ids(tfrex, directory).shuffle(3, seed=0).as_numpy_iterator())
    assert all(value < position + 3 for position, value in enumerate(ids))


def test_take_stops_the_threads_of_an_endless_pipeline(directory):
    threads_before = set(threading.enumerate())
    assert len(list(open_shards(tfrex, directory).repeat().map(len, 3).prefetch(2).take(50))) == 50
    assert set(threading.enumerate()) <= threads_before


def test_batching_different_shapes_names_the_feature(directory):
    specs = {"tokens": tfrex.io.RaggedFeature(tfrex.int64)}
    batches = open_shards(tfrex, directory).map(lambda record: tfrex.io.parse_single_example(record, specs)).batch(2)
    with pytest.raises(ValueError, match=r"element\['tokens'\]: row 0 is int64 of shape \(0,\), but row 1"):
        list(batches)


def test_elements_of_a_result_have_numpy_and_stay_hashable(directory):
    parsed = tfrex.io.parse_example(next(iter(open_shards(tfrex, directory).batch(2))), build_specs(tfrex))
    assert {parsed["id"][1]: parsed["name"][1]} == {1: b"row 1"}
    assert [type(parsed[name][1].numpy()) for name in ("id", "name")] == [np.int64, bytes]


@pytest.mark.parametrize(
    "name",
    [
        *("tf.function", "tf.keras", "tf.io.read_file", "tf.io.gfile.GFile", "tf.image.resize", "tf.train.Checkpoint"),
        *("tf.sparse.reorder", "tf.errors.OutOfRangeError", "tf.data.Options", "tf.data.Dataset.from_tensor_slices"),
        "tf.data.TFRecordDataset([]).cache",
    ],
)
def test_other_tensorflow_names_point_to_the_migration_guide(name):
    with pytest.raises(AttributeError, match=rf"'{name.rpartition('.')[2]}'.*docs/migration\.md"):
        eval(name, {"tf": tfrex})


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda: tfrex.data.TFRecordDataset("x", "LZ4"), ValueError, "compression_type .* found 'LZ4'"),
        (lambda: tfrex.data.TFRecordDataset("x").batch(0), ValueError, "batch_size must be at least 1, found 0"),
        (lambda: tfrex.data.TFRecordDataset("x").shard(2, 2), ValueError, "num_shards=2 and index=2"),
        (lambda: tfrex.constant(1.5, tfrex.int64), TypeError, "dtype=int64"),
        (lambda: tfrex.cast(b"1", tfrex.int64), TypeError, "only numbers"),
        (lambda: tfrex.io.decode_image(b"plain text"), tfrex.SchemaError, "starts with b'plain text'"),
        (lambda: tfrex.io.decode_jpeg(encode_image(0, "JPEG", (64, 64, 3))[:900]), tfrex.SchemaError, "cannot decode"),
    ],
)
def test_invalid_argument_is_refused(call, error_type, message):
    with pytest.raises(error_type, match=message):
        call()
