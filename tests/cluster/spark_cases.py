"""Run by test_engines.py, inside a network namespace."""

import datetime
import importlib
from decimal import Decimal

import numpy as np
import pytest

import tfrex
from benchmarks.libraries.local_cluster import start_spark
from tests.cluster import data
from tests.cluster.manual import find_skipped_blocks, get_first_block
from tests.support import save_records, serialize_example
from tests.undecodable import VARIABLE_SCHEMA, save_images
from tfrex import Field, Schema


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    session = start_spark(tmp_path_factory.mktemp("warehouse"), "local[1,2]")  # A task gets two attempts.
    session.sparkContext.setLogLevel("OFF")
    importlib.import_module("tfrex.spark").register(session)
    yield session
    session.stop()


def load_frame(spark, path, columns=None, **options):
    return spark.read.load(path if isinstance(path, list) else str(path), "tfrex", columns, **options)


def save_frame(frame, path, mode="overwrite", **options):
    frame.write.save(str(path), "tfrex", mode, **options)
    return sorted(path.glob("part-*"))


def collect_rows(frame):
    return frame.toArrow().to_pylist()


def assert_round_trips(spark, sources, directory):
    pairs = []
    for index, source in enumerate(sources):
        frame = load_frame(spark, source, taskSize="200kB")
        assert collect_rows(frame) == tfrex.open(source).to_arrow().to_pylist()
        pairs.append((source, save_frame(frame, directory / str(index), compression="gzip")))
    data.assert_equal_in_tensorflow(pairs)


def test_real_files_round_trip(spark, corpus, tmp_path):
    assert_round_trips(spark, [data.find_corpus_file(corpus, name) for name in data.CORPUS_FILES], tmp_path)


def test_made_files_round_trip(spark, tmp_path):
    plain = save_records(tmp_path / "plain", data.serialize_numbered_examples(0, 20_000))
    assert_round_trips(spark, [data.save_sequence_examples(tmp_path / "sequences"), plain], tmp_path)
    assert len(list(tmp_path.glob("1/part-*-of-00003.tfrecord.gz"))) == 3


def test_types_that_spark_lacks_round_trip(spark, tmp_path):
    schema = Schema(
        {
            "big": Field("uint64"),
            "grid": Field("uint8", (2, 2), optional=True),
            "half": Field("float16", (2,), encoding="raw"),
            "inner": {"flag": Field("bool")},
        }
    )
    row = {"big": 2**64 - 1, "grid": [[1, 2], [3, 255]], "half": np.float16([0.5, 2]), "inner": {"flag": True}}
    tfrex.write(tmp_path / "a", [row, {**row, "grid": None}], schema)
    frame = spark.read.format("tfrex").option("schema", schema.to_json()).load(f"file:{tmp_path}/a")
    assert collect_rows(frame)[0] == {**row, "big": Decimal(2**64 - 1), "half": [0.5, 2.0]}
    (copy,) = save_frame(frame, tmp_path / "out")
    assert copy.read_bytes() == (tmp_path / "a").read_bytes()


def test_a_schema_given_to_spark(spark, tmp_path):
    path = str(data.save_sequence_examples(tmp_path / "a"))
    frame = load_frame(spark, [path, path], "reward array<double>, id int, tokens array<array<long>>, other string")
    first = {"reward": [0.5, 1.5], "id": 1, "tokens": [[1, 2, 3], [], [2]], "other": None}
    assert collect_rows(frame) == 2 * [first, {"reward": [2.5], "id": 2, "tokens": None, "other": None}]


def test_sparks_own_types(spark, tmp_path):
    when = datetime.datetime(1970, 1, 1, 0, 0, 1, tzinfo=datetime.UTC)
    columns = "t timestamp, d date, s struct<x: double>, steps array<array<int>>"
    frame = spark.createDataFrame([(when, when.date(), (0.5,), [[1], [2, 3]])], columns)
    (path,) = save_frame(frame, tmp_path)
    expected = serialize_example({"t": [1_000_000], "d": [b"1970-01-01"], "s/x": [0.5]}, {"steps": [[1], [2, 3]]})
    assert list(tfrex.read_records(path)) == [expected]
    assert load_frame(spark, tmp_path, columns).collect() == frame.collect()


@pytest.mark.parametrize("columns", [None, "id long"])
def test_undecodable_rows_are_skipped(spark, tmp_path, columns):
    path, overrides = save_images(tmp_path / "a", 5, {1, 4}), Schema({"image": VARIABLE_SCHEMA["image"]}).to_json()
    frame = load_frame(spark, path, columns, overrides=overrides, onDecodeError="skip")
    assert [row["id"] for row in collect_rows(frame)] == [0, 2, 3]


def test_a_feature_beyond_the_sample_is_an_error(spark, tmp_path):
    path = save_records(
        tmp_path / "a", [*data.serialize_numbered_examples(0, 5000), serialize_example(n=[1], late=[2])]
    )
    with pytest.raises(Exception, match=r"record 5000, feature 'late'.*inferred from a sample"):
        load_frame(spark, path, sample="1kB").collect()
    tfrex.write_index(path)
    assert load_frame(spark, path, sample="1kB").columns == ["late", "n"]


def test_tfds_splits(spark, tmp_path):
    directory = data.save_tfds_directory(tmp_path)
    expected = tfrex.open(directory, split="train").to_arrow().to_pylist()[5:25]
    assert collect_rows(load_frame(spark, directory, split="train[5:25]")) == expected


def test_append_and_overwrite(spark, tmp_path):
    def read_ids():
        return tfrex.open(tmp_path).to_arrow()["id"].to_pylist()

    save_frame(spark.range(0, 2, numPartitions=3), tmp_path, "append")
    assert len(save_frame(spark.range(2, 5), tmp_path, "append")) == 3
    assert read_ids() == [0, 1, 2, 3, 4] and (tmp_path / "_SUCCESS").exists()
    assert (
        len(save_frame(load_frame(spark, tmp_path).where("id > 2").coalesce(1), tmp_path)) == 1
    )  # Over its own input.
    assert read_ids() == [3, 4]


@pytest.mark.parametrize("retry_works", [False, True])
def test_a_failed_task(spark, tmp_path, retry_works):
    def fail_late(batches):
        from pyspark import TaskContext

        yield from batches
        task = TaskContext.get()
        if task.partitionId() == 1 and not (retry_works and task.attemptNumber()):
            raise KeyError("on purpose")

    tfrex.write(tmp_path / "part-old", {"id": [-1]})
    frame = spark.range(0, 60_000, numPartitions=2).mapInArrow(fail_late, "id long")
    if retry_works:
        save_frame(frame, tmp_path)
    else:
        with pytest.raises(Exception, match="on purpose"):
            save_frame(frame, tmp_path)
    assert tfrex.open(tmp_path).to_arrow()["id"].to_pylist() == (list(range(60_000)) if retry_works else [-1])
    assert not list(tmp_path.glob(".*"))


def test_wrong_options_are_named(spark, tmp_path):
    with pytest.raises(Exception, match="did you mean 'columns'"):
        load_frame(spark, tmp_path, colums="a")


def test_the_manual(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"spark": spark}
    for block in [get_first_block("ray-spark-sql.md"), *find_skipped_blocks("ray-spark-sql.md", "Spark")]:
        exec(block.replace('("trips")', f'("{tmp_path}/trips")').replace('("long', f'("{tmp_path}/long'), names)
    assert len(tfrex.open("long-trips")) == 899


def test_overwrite_refuses_a_parquet_table(spark, tmp_path):
    spark.range(10).write.parquet(str(tmp_path / "table"))
    paths_before = sorted((tmp_path / "table").iterdir())
    with pytest.raises(Exception, match="not a TFRecord file"):
        spark.range(3).write.format("tfrex").mode("overwrite").save(str(tmp_path / "table"))
    assert sorted((tmp_path / "table").iterdir()) == paths_before


def test_partition_by_is_refused_and_not_ignored(spark, tmp_path):
    frame = spark.range(4).selectExpr("id", "id % 2 AS parity")
    with pytest.raises(Exception, match=r"(?i)partition"):
        frame.write.format("tfrex").partitionBy("parity").mode("append").save(str(tmp_path / "out"))
