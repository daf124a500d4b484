"""What an overwrite by Ray or Spark may delete."""

import gzip
import os

import pyarrow as pa
import pytest

from tests.support import build_frames
from tests.tfds.by_hand import make_directory
from tfrex.distributed.commit_protocol import DistributedWriteJob

PARQUET = b"PAR1" + bytes(40)


def write_files(directory, contents_by_name):
    for name, content in contents_by_name.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("part-00000-c000.snappy.parquet", PARQUET),
        ("part-00000", b"the text output of a Hadoop job\n"),
        ("d-00000-of-00001", PARQUET),
        ("make_tfrecords.sh", b"#!/bin/sh\n"),
        ("tfrecords.tar.gz", gzip.compress(bytes(1024))),
        ("dataset_info.json", b"{}"),
        ("__init__.py", b""),
        ("old.index", b"IxF2 a vector index"),
        ("other.idx", b"0 17\n"),
        ("old.tfrecord.bak", build_frames(b"a")),
        ("_silence_/a.tfrecord", build_frames(b"a")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_any_other_file_is_refused_before_work_starts(tmp_path, name, content):
    write_files(tmp_path, {"old.tfrecord": build_frames(b"a"), name: content})
    paths_before = sorted(tmp_path.rglob("*"))
    with pytest.raises(FileExistsError, match=f"{name} cannot be overwritten"):
        DistributedWriteJob(tmp_path, is_directory=True, overwrite=True)
    assert sorted(tmp_path.rglob("*")) == paths_before


def test_tfrecord_files_are_deleted_with_their_markers_and_sidecars(tmp_path):
    write_files(tmp_path, dict.fromkeys(["a", "_0.tfrecord", "b.log"], build_frames(b"a")))
    write_files(
        tmp_path, {"c": gzip.compress(build_frames(b"a")), "part-r-00001": b"", "part-2.gz": gzip.compress(b"")}
    )
    write_files(tmp_path, dict.fromkeys(["a.idx", ".a.crc", ".a.tfrex-index", "_SUCCESS", "_committed_1"], b"0 17\n"))
    write_files(tmp_path, {".gitignore": b"*"})
    job = DistributedWriteJob(tmp_path, is_directory=True, overwrite=True)
    (path,) = job.commit([job.stage([pa.table({"n": [1]})])]).paths
    assert sorted(os.listdir(tmp_path)) == [".gitignore", "_SUCCESS", os.path.basename(path)]


def test_a_file_that_appears_during_the_job_is_not_deleted(tmp_path):
    job = DistributedWriteJob(tmp_path, is_directory=True, overwrite=True)
    staged = job.stage([pa.table({"n": [1]})])
    write_files(tmp_path, {"part-0.parquet": PARQUET})
    with pytest.raises(FileExistsError, match="not a TFRecord"):
        job.commit([staged])
    assert os.listdir(tmp_path) == ["part-0.parquet"]


def test_a_symlink_is_refused_before_work_starts(tmp_path):
    write_files(tmp_path, {"target": build_frames(b"a"), "out/_SUCCESS": b""})
    (tmp_path / "out" / "link").symlink_to(tmp_path / "target")
    with pytest.raises(FileExistsError, match="symbolic link"):
        DistributedWriteJob(tmp_path / "out", is_directory=True, overwrite=True)


@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_a_directory_does_not_hide_a_shard_set_of_its_name(tmp_path, mode):
    write_files(tmp_path, {"t-00000-of-00001": build_frames(b"a")})
    with pytest.raises(FileExistsError, match="would hide the existing shard set"):
        DistributedWriteJob(tmp_path / "t", is_directory=True, **{mode: True})


def test_appending_to_a_tfds_directory_is_refused(tmp_path):
    with pytest.raises(FileExistsError, match="TFDS directory"):
        DistributedWriteJob(make_directory(tmp_path / "data" / "1.0.0", {"train": [[1]]}), append=True)


@pytest.mark.parametrize("name", ["table", "table-00000-of-00001"])
def test_a_shard_set_does_not_replace_another_format(tmp_path, name):
    write_files(tmp_path, {name: PARQUET})
    with pytest.raises(FileExistsError, match="not a TFRecord"):
        DistributedWriteJob(tmp_path / "table", overwrite=True)
