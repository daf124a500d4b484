"""The commit protocol, with pickled copies of a job for its tasks."""

import gzip
import pickle
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest

import tfrex
from tests.cluster.data import serialize_numbered_examples
from tests.support import build_frames
from tfrex.distributed.commit_protocol import DistributedWriteJob


def stage_task(job, *values, name="n"):
    return pickle.loads(pickle.dumps(job)).stage([pa.table({name: [value]}) for value in values])


def run_write_job(dest, *tasks, **options):
    job = DistributedWriteJob(dest, **options)
    return job.commit([stage_task(job, *values) for values in tasks])


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_numbers(source):
    return tfrex.open(source).to_arrow()["n"].to_pylist()


def test_only_the_successful_attempts_are_published(tmp_path):
    job = DistributedWriteJob(tmp_path / "t")
    last, _, first, empty = stage_task(job, 2), stage_task(job, 0, 1), stage_task(job, 0, 1), stage_task(job)
    assert all(name.startswith(".") for name in read_files(tmp_path))
    assert job.commit([first, empty, last]).records == 3
    assert read_files(tmp_path) == {
        "t-00000-of-00002": build_frames(*serialize_numbered_examples(0, 2)),
        "t-00001-of-00002": build_frames(*serialize_numbered_examples(2, 3)),
    }


@pytest.mark.parametrize("directory", [False, True])
@pytest.mark.parametrize("failure", ["task", "kinds", "lost file"])
def test_a_failure_leaves_the_older_output(tmp_path, directory, failure):
    run_write_job(tmp_path / "t", [1], [2], is_directory=directory)
    before = read_files(tmp_path)
    job = DistributedWriteJob(tmp_path / "t", is_directory=directory, overwrite=True)
    tasks = [stage_task(job, 3), stage_task(job, 0.5 if failure == "kinds" else 4)]
    if failure == "task":
        with pytest.raises(tfrex.SchemaError):
            stage_task(job, 5, "text")
        job.abort()
    else:
        if failure == "lost file":
            next(tmp_path.rglob(tasks[1].names[0])).unlink()
        with pytest.raises(tfrex.SchemaError if failure == "kinds" else FileNotFoundError):
            job.commit(tasks)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("store", ["local", "memory"])
@pytest.mark.parametrize("end", [DistributedWriteJob.abort, lambda job: job.commit([])])
def test_a_task_that_outlives_its_job_leaves_nothing(tmp_path, store, end):
    directory = str(tmp_path) if store == "local" else f"memory:/{tmp_path}"
    job = DistributedWriteJob(f"{directory}/t")

    def end_job_while_yielding():
        yield pa.table({"n": [bytes(3 << 20)] * 3})
        end(job)

    for tables in end_job_while_yielding(), [pa.table({"n": [1]})]:
        with pytest.raises(FileNotFoundError, match="the write has ended"):
            pickle.loads(pickle.dumps(job)).stage(tables)
    files, path = fsspec.url_to_fs(directory)
    assert not files.glob(f"{path}/.*")


def test_a_declared_kind_unites_the_tasks(tmp_path):
    run_write_job(tmp_path / "t", [1], [2.0], overrides={"n": "int64"})
    assert list(tfrex.read_records(tmp_path / "t")) == serialize_numbered_examples(1, 3)


def test_no_rows_make_one_valid_shard(tmp_path):
    (path,) = run_write_job(tmp_path / "t.gz", [], []).paths
    assert gzip.decompress(Path(path).read_bytes()) == b""


def test_shard_size(tmp_path):
    assert len(run_write_job(tmp_path / "t", [0, 1, 2], [3], shard_size=70).paths) == 3
    assert read_numbers(tmp_path / "t") == [0, 1, 2, 3]


@pytest.mark.parametrize("store", ["local", "memory"])
def test_a_directory_is_added_to_or_replaced(tmp_path, store):
    directory = tmp_path / "out" if store == "local" else f"memory:/{tmp_path}/out"
    one, other = (
        DistributedWriteJob(directory, append=True),
        DistributedWriteJob(directory, append=True, compression="gzip"),
    )  # At the same time.
    tasks = [stage_task(one, 0), stage_task(one, 1)], [stage_task(other, 2)]
    one.commit(tasks[0])
    assert other.commit(tasks[1]).paths[0].endswith("-00000-of-00001.tfrecord.gz")
    assert read_numbers(directory) == [0, 1, 2]
    with pytest.raises(FileExistsError, match="append=True"):
        DistributedWriteJob(directory, is_directory=True)
    with pytest.raises(tfrex.SchemaError, match="the directory contains int64"):
        run_write_job(directory, [0.5], append=True)
    run_write_job(directory, [7], is_directory=True, overwrite=True)
    assert read_numbers(directory) == [7]


@pytest.mark.parametrize("name", ["photo.jpg", "year=2020/part-0"])
def test_overwriting_a_directory_keeps_other_files(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(b"precious")
    with pytest.raises(FileExistsError, match="cannot be overwritten"):
        DistributedWriteJob(tmp_path, is_directory=True, overwrite=True)
    with pytest.raises(NotADirectoryError):
        DistributedWriteJob(tmp_path / name, is_directory=True, overwrite=True)
