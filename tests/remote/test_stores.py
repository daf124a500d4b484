"""What holds on any store. Each test runs on memory:// and on S3."""

import gzip
import multiprocessing
import pickle
import tarfile
import threading
import zipfile

import numpy as np
import pytest

import tfrex
from tests.cluster.data import serialize_numbered_examples
from tests.support import COMPRESSORS, build_frames, save_records
from tfrex.distributed.planner import plan_distributed_read


def read_numbers(dataset):
    return dataset.to_arrow()["n"].to_pylist()


def three_shards(bucket):
    for index, compression in enumerate(COMPRESSORS):
        bucket.save(
            f"data/t-{index:05}-of-00003", serialize_numbered_examples(100 * index, 100 * index + 100), compression
        )


@pytest.mark.parametrize("source", ["data", "data/", "data/*", "data/t-*-of-*", "data/t@3", "data/t", "*/t*", "**/t*"])
def test_every_kind_of_source(bucket, source):
    three_shards(bucket)
    for name in ("data/_SUCCESS", "data/.t.tmp", "data/notes.json", "data/.staging/t-00000-of-00001"):
        bucket.fs.pipe_file(f"{bucket.name}/{name}", b"no records")
    assert read_numbers(bucket.open(source)) == list(range(300))


def test_missing_data_is_named(bucket):
    with pytest.raises(tfrex.SourceError, match=f"{bucket.url}/nothing"):
        bucket.open("nothing")
    three_shards(bucket)
    bucket.fs.rm_file(f"{bucket.name}/data/t-00001-of-00003")
    with pytest.raises(tfrex.SourceError, match="shard 1 "):
        bucket.open("data")


def test_listings_show_what_others_have_added(bucket):
    bucket.save("d/a", serialize_numbered_examples(0, 2))
    assert len(bucket.open("d")) == 2
    bucket.save("d/b", serialize_numbered_examples(2, 5))
    bucket.save("d/c", [])
    assert read_numbers(bucket.open("d")) == [0, 1, 2, 3, 4]


def test_random_rows(bucket):
    three_shards(bucket)
    dataset = bucket.open("data")
    assert (len(dataset), dataset[7]["n"], dataset[-1]["n"]) == (300, 7, 299)
    assert [row["n"] for row in dataset[[250, 9, 120, 9]]] == [250, 9, 120, 9]
    assert read_numbers(dataset[95:205]) == list(range(95, 205))


def test_loader_shuffles_each_row_once_and_resumes(bucket):
    three_shards(bucket)
    loader = tfrex.Loader(bucket.open("data"), batch_size=32, seed=1)
    order = []
    for batch in loader:
        order.append(batch["n"].tolist())
        if len(order) == 3:
            state = loader.state_dict()
    flat = [n for batch in order for n in batch]
    assert sorted(flat) == list(range(300)) != flat
    resumed = tfrex.Loader(bucket.open("data"), batch_size=32, seed=1)
    resumed.load_state_dict(state)
    assert [batch["n"].tolist() for batch in resumed] == order[3:]


def _send_rows(dataset, pipe):
    pipe.send([dataset[201]["n"], len(read_numbers(dataset))])


def test_truncated_objects_give_each_row_once(bucket):
    bucket.write("t", {"n": np.arange(200_000)})
    reading, tasks = plan_distributed_read(bucket.open("t"), 2, "1MB")
    batches = [batch for task in pickle.loads(pickle.dumps(tasks)) for batch in reading.batches(task)]
    assert len(tasks) > 3
    assert [n for batch in batches for n in batch["n"].to_pylist()] == list(range(200_000))


def test_fork_and_pickle(bucket):
    three_shards(bucket)
    dataset = bucket.open("data")
    assert dataset[0]["n"] == 0
    assert read_numbers(pickle.loads(pickle.dumps(dataset))) == list(range(300))
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=_send_rows, args=(dataset, theirs), daemon=True)
    child.start()
    assert ours.poll(60) and ours.recv() == [201, 300]
    child.join()
    assert (child.exitcode, dataset[1]["n"]) == (0, 1)


@pytest.mark.parametrize(
    "change",
    [
        serialize_numbered_examples(10, 20),
        serialize_numbered_examples(10, 25),
        serialize_numbered_examples(10, 12),
        None,
    ],
)
def test_a_changed_object_is_never_read_as_the_old_one(bucket, change):
    bucket.save("d/a", serialize_numbered_examples(0, 10))
    dataset = bucket.open("d")
    assert dataset[3]["n"] == 3
    if change is None:
        bucket.fs.rm_file(f"{bucket.name}/d/a")
    else:
        bucket.save("d/a", change)
    for use in (lambda: dataset[3], dataset.to_arrow):
        with pytest.raises(tfrex.SourceError, match="has changed"):
            use()
    if change is not None:
        assert (len(again := bucket.open("d")), again[1]["n"]) == (len(change), 11)


def test_corruption_is_located(bucket):
    bucket.fs.pipe_file(f"{bucket.name}/a", build_frames(*serialize_numbered_examples(0, 5))[:-1])
    with pytest.raises(tfrex.CorruptRecordError, match="truncated") as caught:
        bucket.open("a").to_arrow()
    assert (caught.value.path, caught.value.record) == (f"{bucket.url}/a", 4)


def test_sharded_and_overwriting_writes(bucket):
    written = bucket.write("out/t.gz", {"n": np.arange(6)}, shards=3, sidecar=True)
    assert written.paths == [f"{bucket.url}/out/t.gz-0000{index}-of-00003" for index in range(3)]
    assert gzip.decompress(bucket.contents()["out/t.gz-00001-of-00003"]) == build_frames(
        *serialize_numbered_examples(2, 4)
    )
    assert len(bucket.contents()) == 6
    with pytest.raises(FileExistsError):
        bucket.write("out/t.gz", {"n": [1]})
    bucket.write("out/t.gz", {"n": [8]}, shards=2, overwrite=True, compression="none")
    assert bucket.contents() == {
        "out/t.gz-00000-of-00002": build_frames(*serialize_numbered_examples(8, 9)),
        "out/t.gz-00001-of-00002": b"",
    }


@pytest.mark.parametrize("name", ["out", "out/", "new/"])
def test_a_directory_is_not_a_destination(bucket, name):
    bucket.save("out/a", serialize_numbered_examples(0, 1))
    with pytest.raises(IsADirectoryError):
        bucket.write(name, {"n": [1]})


@pytest.mark.parametrize("options", [{}, {"shard_size": "1MB"}])
def test_a_failed_write_leaves_the_older_output(bucket, options):
    def rows():
        yield from [{"data": bytes(500_000)}] * 6
        raise KeyError("the source failed")

    bucket.write("t", {"n": [1]}, **options)
    before = bucket.contents()
    with pytest.raises(KeyError):
        bucket.write("t", rows(), overwrite=True, **options)
    assert bucket.contents() == before


def test_leaving_a_scan_early_stops_its_threads(bucket):
    bucket.write("t", {"data": [bytes(100_000)] * 80})
    records = tfrex.read_records(f"{bucket.url}/t", storage_options=bucket.options)
    for _ in zip(range(30), records, strict=False):
        pass
    records.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tfrex")]


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_files_in_an_archive(tmp_path, kind):
    """These file systems read through one open file, which threads must not share."""
    with (zipfile.ZipFile if kind == "zip" else tarfile.open)(tmp_path / "all", "w") as archive:
        for index in range(12):
            path = save_records(tmp_path / "part", serialize_numbered_examples(200 * index, 200 * index + 200))
            (archive.write if kind == "zip" else archive.add)(path, f"d/{index:02}.tfrecord")
    dataset = tfrex.open(f"{kind}://d/*::file://{tmp_path}/all")
    assert read_numbers(dataset) == list(range(2400))
    assert read_numbers(pickle.loads(pickle.dumps(dataset))[::700]) == [0, 700, 1400, 2100]
