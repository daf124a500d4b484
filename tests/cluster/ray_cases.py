"""Run by test_engines.py, inside a network namespace. Ray refuses to start anywhere else."""

import importlib
import os
from importlib.metadata import version

import fsspec
import numpy as np
import pyarrow as pa
import pytest

import tfrex
from benchmarks.libraries.local_cluster import start_ray
from tests.cluster import data
from tests.cluster.manual import find_skipped_blocks, get_first_block
from tests.remote.server import running_s3
from tests.support import build_frames, save_records, serialize_example
from tests.undecodable import VARIABLE_SCHEMA, save_images

needs_recent_ray = pytest.mark.skipif(
    tuple(map(int, version("ray").split(".")[:2])) < (2, 61),
    reason="needs projection pushdown and expressions",
)


@pytest.fixture(scope="module", autouse=True)
def ray(tmp_path_factory):
    module = start_ray(tmp_path_factory.mktemp("home"), core_count=2)
    importlib.import_module("tfrex.ray")
    module.data.DataContext.get_current().execution_options.preserve_order = True
    yield module
    module.shutdown()


def collect_table(dataset):
    return pa.concat_tables(dataset.iter_batches(batch_size=None, batch_format="pyarrow"))


def read_numbers(dataset):
    return collect_table(dataset)["n"].to_pylist()


def test_ray_stays_on_loopback(ray):
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]


def assert_round_trips(sources, directory):
    pairs = []
    for index, source in enumerate(sources):
        dataset = tfrex.ray.read(source, task_size="100kB")
        assert collect_table(dataset).equals(tfrex.open(source).to_arrow())
        written = tfrex.ray.write(dataset, directory / f"{index}.gz")
        assert written.records == len(tfrex.open(source))
        pairs.append((source, written.paths))
    data.assert_equal_in_tensorflow(pairs)


def test_real_files_round_trip(corpus, tmp_path):
    assert_round_trips([data.find_corpus_file(corpus, name) for name in data.CORPUS_FILES], tmp_path)


def test_made_files_round_trip(tmp_path):
    plain = save_records(tmp_path / "plain", data.serialize_numbered_examples(0, 10_000))
    assert_round_trips([data.save_sequence_examples(tmp_path / "sequences"), plain], tmp_path)
    assert len(list(tmp_path.glob("1.gz-*"))) == 3


@needs_recent_ray
def test_projection_decodes_only_its_columns(tmp_path):
    path = save_records(tmp_path / "a", [serialize_example(a=[n], b=[b"x"], c=[1.5]) for n in range(5)])
    dataset = tfrex.ray.read(path, schema={"a": "int64", "b": "int64", "c": "float32"})  # Decoding `b` fails.
    assert dataset.count() == 5
    assert list(dataset.select_columns(["c", "a"]).take(2)[1].items()) == [("c", 1.5), ("a", 1)]
    with pytest.raises(tfrex.SchemaError, match="record 0, feature 'b'"):
        dataset.take_all()
    with pytest.raises(tfrex.SchemaError, match="no such column"):
        dataset.select_columns(["d"]).take_all()
    assert tfrex.ray.read(path, columns=["b"]).columns() == ["b"]


@pytest.mark.parametrize("schema", [None, {"n": "int64"}])
def test_frames_inside_a_record_are_not_rows(tmp_path, schema):
    options = {"concurrency": 2, "ray_remote_args": {"num_cpus": 0.5}}
    dataset = tfrex.ray.read(data.save_nested_frames(tmp_path / "a"), schema=schema, task_size="1MB", **options)
    assert read_numbers(dataset) == list(range(40_001))


def test_errors_of_inference_keep_their_class(tmp_path):
    (tmp_path / "a").write_bytes(build_frames(*data.serialize_numbered_examples(0, 5))[:-1])
    with pytest.raises(tfrex.CorruptRecordError) as exc_info:
        tfrex.ray.read(tmp_path / "a")
    assert exc_info.value.record == 4


def test_tfds_splits(tmp_path):
    directory = data.save_tfds_directory(tmp_path)
    assert collect_table(tfrex.ray.read(directory, split="test")).equals(tfrex.open(directory, split="test").to_arrow())
    assert read_numbers(tfrex.ray.read(directory, split="train[5:25]", task_size=300)) == list(range(5, 25))


def test_no_rows(ray, tmp_path):
    dataset = tfrex.ray.read(save_records(tmp_path / "a", []), schema={"n": "int64"})
    assert (dataset.count(), dataset.columns()) == (0, ["n"])
    for name, empty in {"b": dataset, "c": ray.data.from_items([])}.items():
        assert tfrex.ray.write(empty, tmp_path / name) == ([str(tmp_path / f"{name}-00000-of-00001")], 0)


def test_a_failed_task_leaves_the_older_output(ray, tmp_path):
    def fail_last(batch):
        if batch["id"][0] >= 75:
            raise KeyError("on purpose")
        return batch

    tfrex.write(tmp_path / "out", {"n": [1]}, shards=1)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    dataset = ray.data.range(100, override_num_blocks=4).map_batches(fail_last, batch_size=None)
    with pytest.raises(Exception, match="on purpose"):
        tfrex.ray.write(dataset, tmp_path / "out", overwrite=True, concurrency=1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_task_that_dies_after_staging_is_not_counted_twice(ray, tmp_path):
    class DiesOnce(tfrex.ray.TFRexDatasink):
        def write(self, blocks, ctx):
            result = super().write(blocks, ctx)
            if ctx.task_idx == 1 and not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                os._exit(1)
            return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfrex.ray, "TFRexDatasink", DiesOnce)
        written = tfrex.ray.write(ray.data.range(100, override_num_blocks=4), tmp_path / "out" / "t")
    assert (tmp_path / "died").exists()
    assert sorted(map(str, (tmp_path / "out").iterdir())) == written.paths
    assert tfrex.open(tmp_path / "out").to_arrow()["id"].to_pylist() == list(range(100))


def test_tasks_must_agree_on_kinds(ray, tmp_path):
    dataset = ray.data.from_arrow([pa.table({"x": [1]}), pa.table({"x": [2.0]})])
    with pytest.raises(tfrex.SchemaError, match="must have one kind"):
        tfrex.ray.write(dataset, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_rays_own_column_types(ray, tmp_path):
    def add_arrays(row):
        return {"fixed": np.full((2, 2), row["id"]), "ragged": np.ones((row["id"] + 1, 2), np.float32)}

    tfrex.ray.write(ray.data.range(3, override_num_blocks=1).map(add_arrays), tmp_path / "out")
    expected = [{"fixed": [n] * 4, "ragged": [1.0] * 2 * (n + 1)} for n in range(3)]
    assert tfrex.open(tmp_path / "out").to_arrow().to_pylist() == expected
    with pytest.raises(Exception, match="holds Python objects"):
        tfrex.ray.write(ray.data.from_items([{"x": range(3)}, {"x": object()}], override_num_blocks=1), tmp_path / "o")


def test_undecodable_rows_are_skipped_in_counts_and_projections(tmp_path):
    dataset = tfrex.ray.read(save_images(tmp_path / "a", 5, {1, 4}), overrides=VARIABLE_SCHEMA, on_decode_error="skip")
    assert dataset.count() == 3
    assert collect_table(dataset.select_columns(["id"]))["id"].to_pylist() == [0, 2, 3]


def test_a_directory_on_s3(ray):
    with running_s3() as s3:
        fsspec.filesystem("s3", **s3.options).mkdir("bucket")
        dataset = ray.data.range(10, override_num_blocks=2).rename_columns({"id": "n"})
        tfrex.ray.write(dataset, "s3://bucket/out/", storage_options=s3.options)
        tfrex.ray.write(dataset, "s3://bucket/out", append=True, storage_options=s3.options)
        assert read_numbers(tfrex.ray.read("s3://bucket/out", storage_options=s3.options)) == 2 * list(range(10))


@needs_recent_ray
def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in [get_first_block("ray-spark-sql.md"), *find_skipped_blocks("ray-spark-sql.md", "Ray")]:
        exec(block, names)
    assert len(tfrex.open("long-trips")) == 899


def test_dataset_operations_run_in_tasks(tmp_path):
    tfrex.write(tmp_path / "numbers.tfrecord", {"n": np.arange(100)})
    numbers = tfrex.open(tmp_path / "numbers.tfrecord")
    combined = tfrex.concatenate([numbers.map(lambda batch: {"n": -batch["n"]}), numbers])
    dataset = tfrex.ray.read(combined.filter(lambda batch: batch["n"] % 40 == 0))
    assert read_numbers(dataset) == [0, -40, -80, 0, 40, 80]
