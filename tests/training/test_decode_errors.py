"""`on_decode_error` through every interface of a Dataset."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tfrex
from tests.support import save_records, serialize_example
from tests.undecodable import FIXED_SCHEMA, JPEG, TRUNCATED_JPEG, VARIABLE_SCHEMA, save_images
from tfrex import Field, train
from tfrex.distributed.planner import plan_distributed_read

BAD_ROWS = [0, 7, 8, 29]
VALID_ROWS = [row for row in range(30) if row not in BAD_ROWS]


def read_with_polars(dataset, output_directory):
    import tfrex.polars

    return tfrex.polars.scan(dataset).select("id").collect()["id"].to_list()


def read_copy(dataset, output_directory):
    tfrex.write(output_directory / "copy", dataset, shards=2)
    return [row["id"][0] for row in tfrex.read(output_directory / "copy")]


def read_tfds_copy(dataset, output_directory):
    tfrex.write_tfds(output_directory / "copy", {"train": dataset}, name="copy", shards=2)
    return [row["id"] for row in tfrex.open(output_directory / "copy")]


def read_cluster_tasks(dataset, output_directory):
    reading, tasks = plan_distributed_read(dataset, 2, task_size=5000)
    return [row for task in tasks for batch in reading.select(["id"]).batches(task) for row in batch["id"].to_pylist()]


READERS = {
    "rows": lambda dataset, _: [row["id"] for row in dataset],
    "batches": lambda dataset, _: np.concatenate([batch["id"] for batch in dataset.batches(4)]).tolist(),
    "arrow_batches": lambda dataset, _: pa.Table.from_batches(dataset.arrow_batches(4))["id"].to_pylist(),
    "to_arrow": lambda dataset, _: dataset.to_arrow()["id"].to_pylist(),
    "to_pandas": lambda dataset, _: dataset.to_pandas()["id"].tolist(),
    "c_stream": lambda dataset, _: pa.table(dataset)["id"].to_pylist(),
    "shards": lambda dataset, _: [row["id"] for index in range(3) for row in dataset.shard(3, index)],
    "polars": read_with_polars,
    "write": read_copy,
    "write_tfds": read_tfds_copy,
    "cluster_tasks": read_cluster_tasks,
}


@pytest.fixture
def path(tmp_path):
    return save_images(tmp_path / "images", 30, BAD_ROWS)


@pytest.mark.parametrize("schema", [FIXED_SCHEMA, VARIABLE_SCHEMA], ids=["fixed", "variable"])
@pytest.mark.parametrize("reader", READERS)
def test_undecodable_rows_are_skipped_and_reported_in_order(path, tmp_path, reader, schema):
    errors = []
    assert READERS[reader](tfrex.open(path, schema, on_decode_error=errors.append), tmp_path) == VALID_ROWS
    assert [(e.path, e.record, e.feature) for e in errors] == [(str(path), row, "image") for row in BAD_ROWS]


def test_default_is_to_raise(path):
    with pytest.raises(tfrex.SchemaError, match="record 0, feature 'image'"):
        list(tfrex.open(path, FIXED_SCHEMA))


def test_unknown_policy_is_refused(path):
    with pytest.raises(ValueError, match=r"on_decode_error must be .* found 'ignore'"):
        tfrex.open(path, on_decode_error="ignore")


def test_skip_warns_also_after_pickling(path):
    dataset = pickle.loads(pickle.dumps(tfrex.open(path, overrides=FIXED_SCHEMA, on_decode_error="skip")[5:8]))
    with pytest.warns(tfrex.DataLossWarning, match="record 7, feature 'image'"):
        assert [row["id"] for row in dataset] == [5, 6]


def test_batches_stay_full(path):
    dataset = tfrex.open(path, FIXED_SCHEMA, on_decode_error=lambda error: None)
    assert [len(batch["id"]) for batch in dataset.batches(8)] == [8, 8, 8, 2]


def test_callback_can_stop_the_iteration(path):
    def stop_at_record_8(error):
        if error.record == 8:
            raise KeyError("too many")

    ids = []
    with pytest.raises(KeyError, match="too many"):
        ids.extend(row["id"] for row in tfrex.open(path, FIXED_SCHEMA, on_decode_error=stop_at_record_8))
    assert ids == [1, 2, 3, 4, 5, 6]


def test_indexing_keeps_row_numbers_and_gives_none(path):
    errors = []
    dataset = tfrex.open(path, FIXED_SCHEMA, on_decode_error=errors.append)
    assert (len(dataset), dataset[7], dataset[9]["id"]) == (30, None, 9)
    assert [row and row["id"] for row in dataset[[9, 8, 1, -1]]] == [9, None, 1, None]
    assert [error.record for error in errors] == [7, 8, 29]


def test_pytorch_batch_protocol_replaces_rows(path):
    errors = []
    ids = [row["id"] for row in tfrex.open(path, FIXED_SCHEMA, on_decode_error=errors.append).__getitems__([9, 8, 1])]
    assert ids[::2] == [9, 1] and ids[1] in VALID_ROWS and [error.record for error in errors] == [8]


@given(st.lists(st.sampled_from(["valid", "missing", "kind", "count", "text", "payload"]), max_size=40))
def test_every_kind_of_row_error_is_skipped(tmp_path_factory, kinds):
    def encode(row, kind):
        features = {"id": [row], "x": [1, 2], "s": [b"a"]}
        changes = {"missing": {"x": None}, "kind": {"x": [1.5, 2.5]}, "count": {"x": [1]}, "text": {"s": [b"\xff"]}}
        return b"\xff" if kind == "payload" else serialize_example(features | changes.get(kind, {}))

    path = save_records(tmp_path_factory.mktemp("rows") / "data", [encode(row, kind) for row, kind in enumerate(kinds)])
    errors = []
    dataset = tfrex.open(path, {"id": int, "x": Field(int, 2), "s": str}, on_decode_error=errors.append)
    assert [row["id"] for row in dataset] == [row for row, kind in enumerate(kinds) if kind == "valid"]
    assert [error.record for error in errors] == [row for row, kind in enumerate(kinds) if kind != "valid"]


def test_schema_is_inferred_without_the_payloads_that_are_no_examples(tmp_path):
    path, errors = (
        save_records(tmp_path / "a", [b"\xff", serialize_example(id=[1]), b"\xff", serialize_example(id=[3])]),
        [],
    )
    assert list(tfrex.open(path, on_decode_error=errors.append)) == [{"id": 1}, {"id": 3}]
    assert [error.record for error in errors] == [0, 2]


def test_file_corruption_is_not_skipped(path):
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(tfrex.CorruptRecordError, match="record 29"):
        list(tfrex.open(path, FIXED_SCHEMA, on_decode_error=lambda error: None))


def test_batch_memory_limit_is_not_skipped(tmp_path):
    dataset = tfrex.open(
        save_images(tmp_path / "a", 9, ()), VARIABLE_SCHEMA, max_record_bytes=2000, on_decode_error="skip"
    )
    with pytest.raises(tfrex.SchemaError, match="use smaller batches"):
        list(dataset.batches(9))


def test_messages_that_do_not_parse_are_skipped(tmp_path):
    payloads = [serialize_example(id=[0]), b"\xff", serialize_example(id=[2])]
    dataset = tfrex.open(
        save_records(tmp_path / "a", payloads), message=train.Example, on_decode_error=lambda error: None
    )
    tfrex.write(tmp_path / "copy", dataset)
    assert list(dataset) == [train.Example.FromString(payload) for payload in payloads[::2]]
    assert dataset.to_arrow()["payload"].to_pylist() == list(tfrex.read_records(tmp_path / "copy")) == payloads[::2]


def test_cluster_tasks_promise_no_row_count(path):
    _, tasks = plan_distributed_read(tfrex.open(path, FIXED_SCHEMA, on_decode_error="skip")[:20], 2)
    assert [task.rows for task in tasks] == [None]


def test_record_that_contradicts_a_sampled_schema_is_not_skipped(tmp_path):
    path = save_records(
        tmp_path / "a", [serialize_example(x=[bytes(100_000)])] * 50 + [serialize_example(x=[b""], rare=[1])]
    )
    reading, tasks = plan_distributed_read(tfrex.open(path, on_decode_error="skip"), 1, sample=1)
    with pytest.raises(tfrex.SchemaError, match="inferred from a sample"):
        [list(reading.batches(task)) for task in tasks]


@pytest.fixture
def open_episodes(tmp_path):
    """Step 11 has a truncated frame. Episode 2 lacks a frame, and episode 3 its own feature."""
    payloads = [
        serialize_example({"steps/id": [0, 1], "steps/image": [JPEG] * 2, "task": [0]}),
        serialize_example(
            {"steps/id": [10, 11, 12, 13], "steps/image": [JPEG, TRUNCATED_JPEG, JPEG, JPEG], "task": [1]}
        ),
        serialize_example({"steps/id": [20, 21], "steps/image": [JPEG], "task": [2]}),
        serialize_example({"steps/id": [30], "steps/image": [JPEG]}),
        serialize_example({"steps/id": [40], "steps/image": [JPEG], "task": [4]}),
    ]
    steps = {"id": Field(int, (None,)), "image": Field("uint8", (None, None, 3), encoding="image", outer=(None,))}
    path = save_records(tmp_path / "episodes", payloads)
    return lambda policy: tfrex.open(path, {"steps": steps, "task": int}, on_decode_error=policy)


@pytest.mark.parametrize("reader", ["rows", "batches", "to_arrow", "shards"])
def test_steps_skip_bad_frames_and_malformed_episodes(open_episodes, reader):
    errors = []
    assert READERS[reader](open_episodes(errors.append).steps(), None) == [0, 1, 10, 12, 13, 40]
    assert sorted(error.record for error in errors) == [1, 2, 3]


def test_loader_replaces_steps(open_episodes):
    loader = tfrex.Loader(open_episodes(lambda error: None).steps(), 7)
    (batch,) = loader
    assert len(batch["id"]) == 7 and set(batch["id"]) == {0, 1, 10, 12, 13, 40} and loader.replaced_row_count == 1


def test_steps_whose_window_reaches_a_bad_frame_are_skipped(open_episodes):
    steps = open_episodes(lambda error: None).steps({"image": [-1, 0]})
    assert [row["id"] for row in steps] == [0, 1, 10, 13, 40]


def test_malformed_episodes_get_no_step_numbers_also_from_the_cache(open_episodes, monkeypatch):
    monkeypatch.setattr("tfrex.records.index.cache.is_cacheable", lambda file: True)
    steps = open_episodes("skip").steps()
    for dataset in (steps, pickle.loads(pickle.dumps(steps))):
        with pytest.warns(tfrex.DataLossWarning) as warnings:
            assert [row and row["id"] for row in dataset[range(len(dataset))]] == [0, 1, 10, None, 12, 13, 40]
        assert len(warnings) == 3
