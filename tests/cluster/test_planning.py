"""The planner, with `map` in this process for a cluster. Work and tasks are pickled, as they are on a real one."""

import io
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tfrex
from tests.cluster import data
from tests.support import build_frames, compute_masked_crc, save_records, serialize_example
from tfrex import Field
from tfrex.distributed.planner import plan_distributed_read
from tfrex.records.split_points import InvalidSplitPointError
from tfrex.storage import files

SCHEMA = {"n": "int64"}


def pickle_round_trip(value):
    return pickle.loads(pickle.dumps(value))


def map_with_pickling(function, items):
    return [pickle_round_trip(pickle_round_trip(function)(pickle_round_trip(item))) for item in items]


def read_table(plan, tasks):
    batches = [batch for task in tasks for batch in pickle_round_trip(plan).batches(pickle_round_trip(task))]
    return pa.Table.from_batches(batches, plan.arrow_schema)


def read_numbers(planned):
    return read_table(*planned)["n"].to_pylist()


@pytest.fixture
def bytes_read(monkeypatch):
    sizes, read_into = [], files._LocalReader.read_into
    monkeypatch.setattr(files._LocalReader, "read_into", lambda *args: sizes.append(read_into(*args)) or sizes[-1])
    return sizes


@settings(max_examples=60)
@given(
    shards=st.lists(
        st.tuples(st.lists(st.integers(0, 3), max_size=12), st.sampled_from(["none", "none", "gzip"])),
        min_size=1,
        max_size=4,
    ),
    task_size=st.integers(30, 600),
    run=st.sampled_from([None, map_with_pickling]),
    indexed=st.booleans(),
)
def test_each_record_once_and_in_order(tmp_path_factory, shards, task_size, run, indexed):
    directory, count = tmp_path_factory.mktemp("data"), 0
    for index, (depths, compression) in enumerate(shards):
        blobs = [build_frames(serialize_example(n=[-1])) * (depth - 1) if depth else bytes(200) for depth in depths]
        save_records(
            directory / str(index),
            [serialize_example(n=[count + i], blob=[blob]) for i, blob in enumerate(blobs)],
            compression,
        )
        count += len(depths)
    if indexed:
        tfrex.write_index(directory)
    assert read_numbers(plan_distributed_read(tfrex.open(directory, SCHEMA), 2, task_size, run=run)) == list(
        range(count)
    )


def test_small_files_are_grouped_and_large_ones_split(tmp_path):
    for index in range(12):
        save_records(tmp_path / f"a{index:02}", data.serialize_numbered_examples(index, index + 1))
    tfrex.write(tmp_path / "b", {"n": np.arange(12, 100_000)})
    planned = plan_distributed_read(tfrex.open(tmp_path, SCHEMA), 2, "500kB")
    assert [len(task.paths) for task in planned[1]] == [4, 4, 4] + [1] * round((tmp_path / "b").stat().st_size / 5e5)
    assert all(abs(task.nbytes - 500_000) < 50_000 for task in planned[1][3:])
    assert read_numbers(planned) == list(range(100_000))


@pytest.mark.parametrize(("schema", "run"), [(SCHEMA, None), (None, None), (None, lambda function, items: [])])
def test_the_driver_reads_little(tmp_path, bytes_read, schema, run):
    tfrex.write(tmp_path / "a", {"n": np.arange(40_000), "blob": [bytes(1000)] * 40_000}, sidecar=run is not None)
    bytes_read.clear()
    _, tasks = plan_distributed_read(
        tfrex.open(tmp_path / "a", schema), 2, sample=None if run or schema else "1MB", run=run
    )
    assert len(tasks) == 3
    assert 0 < sum(bytes_read) < 5e6


def test_records_larger_than_a_probe(tmp_path):
    tfrex.write(tmp_path / "a", {"n": np.arange(12), "blob": [bytes(1_300_000)] * 12})
    planned = plan_distributed_read(tfrex.open(tmp_path / "a", SCHEMA), 2, "3MB")
    assert len(planned[1]) > 2
    assert read_numbers(planned) == list(range(12))


@pytest.mark.parametrize("schema", [SCHEMA, None])
def test_a_cluster_corrects_an_invalid_split_point(tmp_path, schema):
    planned = plan_distributed_read(
        tfrex.open(data.save_nested_frames(tmp_path / "a"), schema), 2, "3.5MB", run=map_with_pickling
    )
    assert len(planned[1]) == 2
    assert read_numbers(planned) == list(range(40_001))


def test_with_no_cluster_an_invalid_split_point_fails_on_both_sides(tmp_path, cache):
    path = data.save_nested_frames(tmp_path / "a")
    plan, tasks = plan_distributed_read(tfrex.open(path, SCHEMA), 2, "3.5MB")
    assert len(tasks) == 2
    for task in tasks:
        with pytest.raises(InvalidSplitPointError, match="tfrex index"):
            read_table(plan, [task])
    tfrex.write_index(path)
    assert read_numbers(plan_distributed_read(tfrex.open(path, SCHEMA), 2, "3.5MB")) == list(range(40_001))


def forge_checksum(model, before, after):
    """CRC-32C is linear, so elimination finds four bytes to put between two others that give them any checksum."""

    def compute_crc(payload):
        rotated = (int.from_bytes(compute_masked_crc(payload), "little") - 0xA282EAD8) % 2**32
        return (rotated >> 17 | rotated << 15) % 2**32

    def join_payload(bits):
        return before + bits.to_bytes(4) + after

    basis = []
    for payload, bits in [*((join_payload(1 << bit), 1 << bit) for bit in range(32)), (model, 0)]:
        change = compute_crc(payload) ^ compute_crc(join_payload(0))
        for known, known_bits in basis:
            change, bits = min((change, bits), (change ^ known, bits ^ known_bits))
        basis.append((change, bits))
    return join_payload(bits)


def test_a_nested_frame_that_ends_with_its_record(tmp_path, cache):
    """Every checksum from the hidden frame to the end of the file holds, so only the part before it can tell."""
    inner = build_frames(b"hidden")[:-4]
    outer = forge_checksum(b"hidden", bytes(400), inner)
    assert build_frames(outer).endswith(build_frames(b"hidden"))
    before, after = build_frames(bytes(100)) * 10_000, build_frames(bytes(100)) * 10_000
    (tmp_path / "a").write_bytes(before + build_frames(outer) + after)
    with pytest.raises(InvalidSplitPointError):
        read_table(*plan_distributed_read(tfrex.open(tmp_path / "a", message=bytes), 2, "1MB"))
    shutil.rmtree(cache)  # It now holds an index, which would save the guess.
    table = read_table(
        *plan_distributed_read(tfrex.open(tmp_path / "a", message=bytes), 2, "1MB", run=map_with_pickling)
    )
    assert table["payload"].to_pylist() == [bytes(100)] * 10_000 + [outer] + [bytes(100)] * 10_000


@pytest.mark.parametrize("run", [None, map_with_pickling])
def test_errors_in_a_range_give_the_record_index_in_the_file(tmp_path, run):
    payloads = data.serialize_numbered_examples(1000, 2000)
    path = save_records(tmp_path / "a", [*payloads[:700], serialize_example(n=[0.5]), *payloads[700:]])
    with pytest.raises(tfrex.SchemaError, match="record 700, feature 'n'"):
        read_table(*plan_distributed_read(tfrex.open(path, SCHEMA), 2, "5kB", run=run))
    with pytest.raises(tfrex.SchemaError, match=r"record 700, feature 'n': holds float32, but int64 .* record 0"):
        plan_distributed_read(tfrex.open(path), 2, "5kB", run=run)
    offset = len(build_frames(*payloads[:700]))
    for byte in (2, 14):  # In the length, and in the payload.
        corrupted = bytearray(build_frames(*payloads))
        corrupted[offset + byte] ^= 1
        (path := tmp_path / str(byte)).write_bytes(corrupted)
        with pytest.raises(tfrex.CorruptRecordError) as exc_info:
            read_table(*plan_distributed_read(tfrex.open(path, SCHEMA), 2, "5kB", run=run))
        assert (exc_info.value.record, exc_info.value.offset) == (700, offset)
        with pytest.warns(tfrex.DataLossWarning):
            assert (
                len(read_numbers(plan_distributed_read(tfrex.open(path, SCHEMA, on_corrupt="skip"), 2, "5kB", run=run)))
                == 999
            )


def test_the_cluster_infers_from_every_record_once(tmp_path):
    path = save_records(
        tmp_path / "a", [*data.serialize_numbered_examples(0, 500), serialize_example(n=[1, 2], late=[b"x"])]
    )
    plan, tasks = plan_distributed_read(tfrex.open(path), 2, "4kB", run=map_with_pickling)
    assert plan.decoder.schema == {"late": Field("string", optional=True), "n": Field("int64", (None,))}
    assert len(tasks) > 1 and sum(task.rows for task in tasks) == 501
    jobs = []
    again, _ = plan_distributed_read(tfrex.open(path), 2, run=lambda function, items: jobs.extend(items) or [])
    assert (again.decoder.schema, jobs) == (plan.decoder.schema, [])


@pytest.mark.parametrize("overrides", [None, {"v": Field("int32", (None,))}])
@pytest.mark.parametrize("late", [{"n": [1], "late": [1]}, {"n": [1, 2]}, {"n": [0.5]}])
def test_what_a_sample_missed_is_an_error(tmp_path, late, overrides):
    path = save_records(
        tmp_path / "a",
        [*[serialize_example(n=[1], v=[1, 2])] * 5000, serialize_example(v=[1]), serialize_example(late, v=[1, 2])],
    )
    with pytest.raises(tfrex.SchemaError, match=r"record 5001, .*inferred from a sample"):
        read_table(*plan_distributed_read(tfrex.open(path, overrides=overrides), 2, sample="1kB"))


def test_a_sample_reaches_the_last_file_and_skips_empty_ones(tmp_path):
    for index in range(400):
        rows = {7: [serialize_example(n=[1])] * 5, 398: [serialize_example(late=[1])] * 5}.get(index, [])
        save_records(tmp_path / f"{index:03}", rows)
    assert read_table(*plan_distributed_read(tfrex.open(tmp_path), 2, sample="1kB")).column_names == ["late", "n"]


def test_chosen_rows_and_tfds_splits(tmp_path):
    directory = data.save_tfds_directory(tmp_path)
    whole = plan_distributed_read(tfrex.open(directory, split="train"), 2, 300)
    assert [task.rows for task in whole[1]] == [10, 10, 10]
    assert read_numbers(whole) == list(range(30))
    sliced = plan_distributed_read(tfrex.open(directory, split="train[5:25]+test"), 2, 300, run=map_with_pickling)
    assert len(sliced[1]) > 1
    assert read_numbers(sliced) == [*range(5, 25), *range(100, 105)]
    assert read_numbers(plan_distributed_read(tfrex.open(directory, split="train").take([9, 2, 29]), 2, 1)) == [
        9,
        2,
        29,
    ]


def test_a_file_object_is_refused():
    with pytest.raises(TypeError, match="pass a path"):
        plan_distributed_read(tfrex.open(io.BytesIO(build_frames(b""))), 2)
