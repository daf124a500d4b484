"""The behaviour that is particular to each operation."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import tfrex
from tfrex import Field, Ragged


@pytest.fixture
def dataset(tmp_path):
    tfrex.write(tmp_path / "ids.tfrecord", {"id": np.arange(600), "x": np.arange(600) % 7})
    return tfrex.open(tmp_path / "ids.tfrecord")


def get_ids(dataset):
    return [int(row["id"]) for row in dataset]


def test_ordered_scan_evaluates_each_row_once_with_only_its_columns(dataset):
    batches = []
    filtered = dataset.filter(lambda batch: batches.append(batch) or batch["x"] == 0, columns=["x"])
    assert get_ids(filtered) == list(range(0, 600, 7))
    assert [sum(len(batch["x"]) for batch in batches), *{tuple(batch) for batch in batches}] == [600, ("x",)]


def test_filter_without_matches_is_empty(dataset):
    filtered = dataset.filter(pc.field("id") < 0)
    assert (filtered.to_arrow().num_rows, len(filtered), list(filtered)) == (0, 0, [])


def test_expression_decodes_only_its_columns(dataset, tmp_path):
    invalid = tfrex.open(tmp_path / "ids.tfrecord", {"id": "int64", "i": "float32"})
    assert len(invalid.filter(pc.field("id") < 5)) == 5


@pytest.mark.parametrize("predicate", [lambda batch: batch["id"], lambda batch: True, pc.field("id") + 1])
def test_predicate_must_return_mask(dataset, predicate):
    with pytest.raises(ValueError, match="one bool for each"):
        get_ids(dataset.filter(predicate))


def test_expression_with_unknown_column_is_refused(dataset):
    with pytest.raises(tfrex.SchemaError, match="label"):
        len(dataset.filter(pc.field("label") == 1))


@pytest.mark.parametrize(
    ("create_column", "field", "expected"),
    [
        (lambda ids: ids / 2, Field("float64"), [0, 0.5, 1]),
        (lambda ids: ids.astype(str), Field("string"), ["0", "1", "2"]),
        (lambda ids: [b"a\0" * i for i in ids], Field("bytes"), [b"", b"a\0", b"a\0a\0"]),
        (lambda ids: [[1] * i for i in ids], Field("int64", (None,)), [[], [1], [1, 1]]),
        (lambda ids: [["a"] * i for i in ids], Field("string", (None,)), [[], ["a"], ["a", "a"]]),
        (lambda ids: [np.ones(i, "i4") for i in ids], Field("int32", (None,)), [[], [1], [1, 1]]),
        (lambda ids: [int(i) or None for i in ids], Field("int64", optional=True), [None, 1, 2]),
        (lambda ids: np.ma.masked_equal(ids, 1), Field("int64", optional=True), [0, None, 2]),
        (lambda ids: pa.array(ids, mask=ids == 1), Field("int64", optional=True), [0, None, 2]),
        (lambda ids: np.stack([ids, ids], 1), Field("int64", 2), [[0, 0], [1, 1], [2, 2]]),
        (
            lambda ids: [np.ones((1, i + 1), "u1") for i in ids],
            Field("uint8", (None, None), encoding="tensor"),
            [[[1]], [[1, 1]], [[1, 1, 1]]],
        ),
    ],
)
def test_map_infers_field(dataset, create_column, field, expected):
    mapped = dataset[:3].map(lambda batch: {"y": create_column(batch["id"])})
    assert (mapped.schema["y"], mapped.to_arrow()["y"].to_pylist()) == (field, expected)


def test_map_converts_to_declared_schema(dataset):
    mapped = dataset.map(lambda batch: {"y": batch["id"][:, None]}, {"y": Field("int16", (None,))})
    column = next(mapped.batches(2))["y"]
    assert (type(column), column.values.dtype, column.to_list()) == (Ragged, np.int16, [[0], [1]])


@pytest.mark.parametrize(
    "create_result",
    [
        lambda ids: {"y": ids[1:]},
        lambda ids: {"y": ids + 0.5},
        lambda ids: {"y": ids[:, None]},
        lambda ids: {"y": [None] * len(ids)},
        lambda ids: {"y": ids, "z": ids},
        lambda ids: ids,
    ],
)
def test_later_batch_that_does_not_fit_is_an_error(dataset, create_result):
    mapped = dataset.map(lambda batch: create_result(batch["id"]) if batch["id"][0] else {"y": batch["id"]})
    with pytest.raises(tfrex.SchemaError, match="of map"):
        mapped[500]


@pytest.mark.parametrize("is_counted", [False, True])
def test_undecodable_row_is_skipped_and_reported_once(tmp_path, is_counted):
    tfrex.write(tmp_path / "bad.tfrecord", [{"id": [i, i] if i == 2 else [i]} for i in range(6)])
    errors = []
    part = tfrex.open(tmp_path / "bad.tfrecord", {"id": "int64"}, on_decode_error=errors.append)
    dataset = tfrex.concatenate([part[3:], part]).map(dict).filter(lambda batch: batch["id"] % 2 == 0)
    assert not is_counted or len(dataset) == 3
    assert (get_ids(dataset), [error.record for error in errors]) == ([4, 0, 4], [2])


def test_concatenate_refuses_other_columns(dataset):
    with pytest.raises(tfrex.SchemaError, match="dataset 1 has no such feature"):
        tfrex.concatenate([dataset, dataset.select_columns("id")])[0]


def test_concatenate_reads_payloads(dataset, tmp_path):
    payloads = list(tfrex.read_records(tmp_path / "ids.tfrecord"))
    part = tfrex.open(tmp_path / "ids.tfrecord", message=bytes)
    assert tfrex.concatenate([part[:2], part[5:]])[[2, 0, 3]] == [payloads[5], payloads[0], payloads[6]]


@pytest.mark.parametrize("function", [None, dict])
def test_images_are_copied_to_tfds(tmp_path, function):
    images = [np.full((2, width, 3), width, np.uint8) for width in (1, 2)]
    schema = {"image": Field("uint8", (None, None, 3), encoding="image")}
    tfrex.write(tmp_path / "images.tfrecord", [{"image": image} for image in images], schema)
    part = tfrex.open(tmp_path / "images.tfrecord", schema)
    combined = tfrex.concatenate([part, part.map(function) if function else part])[::-1]
    tfrex.write_tfds(tmp_path / "copy", {"train": combined})
    assert [row["image"].tolist() for row in tfrex.open(tmp_path / "copy")] == [i.tolist() for i in images[::-1]] * 2


@pytest.fixture
def episodes(tmp_path):
    schema = {"id": "int64", "steps": {"action": Field("int64", (None,))}}
    rows = [{"id": i, "steps": {"action": [10 * i, 10 * i + 1]}} for i in range(4)]
    for name, part in {"first": rows[:2], "second": rows[2:]}.items():
        tfrex.write_tfds(tmp_path / "robots" / name, {"train": part}, schema=schema)
    return tfrex.concatenate([tfrex.open(tmp_path / "robots" / name) for name in ("first", "second")])


def test_steps_of_filtered_concatenation(episodes):
    steps = episodes.filter(pc.field("id") != 1).steps({"action": [0, 1]})
    actions = [row["action"].tolist() for row in steps]
    assert actions == [[0, 1], [1, 1], [20, 21], [21, 21], [30, 31], [31, 31]]


def test_operations_on_steps_feed_loader(episodes):
    steps = episodes.steps().filter(lambda batch: batch["action"] % 2 == 1, ["action"]).select_columns("action")
    loader = tfrex.Loader(steps.map(lambda batch: {"y": -batch["action"]}), 3)
    assert sorted(value for batch in loader for value in batch["y"]) == [-31, -21, -11, -1]


@pytest.mark.parametrize("pattern", ["robots", "robots/*"])
def test_error_for_several_tfds_directories_names_concatenate(episodes, tmp_path, pattern):
    with pytest.raises(tfrex.SourceError, match=r"tfrex\.concatenate"):
        tfrex.open(tmp_path / pattern)


def test_indexed_mix_follows_weights(dataset):
    mixed = tfrex.mix([dataset[:3], tfrex.mix([dataset[3:]])], [1, 1], length=12, source_key="source")
    rows = [mixed[index] for index in range(-12, 0)]
    small, large = (get_ids(row for row in rows if row["source"] == source) for source in (0, 1))
    assert (sorted(small), len(set(large) - {0, 1, 2})) == ([0, 0, 1, 1, 2, 2], 6)
    assert list(mixed) == rows == mixed.__getitems__(range(12))
