import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tfrex
from tests.support import build_frames, save_records, serialize_example


def get_numbers(rows):
    return [row["n"] for row in rows]


@pytest.fixture(params=["none", "gzip", "zlib", "mixed"])
def ds(request, tmp_path):
    for shard, (start, stop) in enumerate([(0, 0), (0, 1), (1, 60), (60, 60), (60, 100)]):
        compression = ["none", "gzip"][shard % 4 // 2] if request.param == "mixed" else request.param
        save_records(tmp_path / f"part{shard}", [serialize_example(n=[n]) for n in range(start, stop)], compression)
    return tfrex.open(tmp_path)


def test_indexing(ds):
    assert (ds[7], ds[np.int64(-1)], len(ds)) == ({"n": 7}, {"n": 99}, 100)
    assert (get_numbers(ds[[9, 2, 9, -40, 0]]), ds[[]]) == ([9, 2, 9, 60, 0], [])
    for index in (100, -101, [0, 100], [True], 2**70):
        with pytest.raises(IndexError):
            ds[index]
    for index in ("n", 1.5, [1.5]):
        with pytest.raises(TypeError):
            ds[index]


@pytest.mark.parametrize("part", [np.s_[10:70], np.s_[:1000], np.s_[-5:], np.s_[::-7], np.s_[3:90:4], np.s_[50:10]])
def test_slices_are_datasets(ds, part):
    expected, subset = list(range(100))[part], pickle.loads(pickle.dumps(ds[part]))
    assert get_numbers(subset) == subset.to_arrow()["n"].to_pylist() == expected
    assert (len(subset), get_numbers(subset[1::2])) == (len(expected), expected[1::2])
    assert sorted(n for batch in tfrex.Loader(subset, 8) for n in batch["n"]) == sorted(expected)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="evicts files with posix_fadvise")
def test_rows_are_read_from_a_cold_page_cache(tmp_path):
    payloads = [b"%d" % number * 600 for number in range(900)]
    paths = [save_records(tmp_path / f"part{shard}", payloads[300 * shard :][:300]) for shard in range(3)]
    dataset, rows = tfrex.open(paths, message=bytes), np.random.default_rng(0).permutation(900)
    assert dataset[[0, 300, 600]] == payloads[::300]
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    assert dataset[rows] == [payloads[row] for row in rows]


def test_take(ds):
    assert get_numbers(ds.take([5, 70, 5])) == [5, 70, 5]
    assert get_numbers(ds.take(np.arange(100) % 40 == 0)) == [0, 40, 80]


def test_shard(ds):
    assert [n for index in range(7) for n in get_numbers(ds.shard(7, index))] == list(range(100))
    assert {len(ds.shard(7, index)) for index in range(7)} == {14, 15}


def test_random_split(ds):
    train, test = map(get_numbers, ds.random_split([0.9, 0.1], seed=1))
    assert (len(test), sorted(train + test)) == (10, list(range(100)))
    assert (
        get_numbers(ds.random_split([90, 10], seed=1)[1]) == test != get_numbers(ds.random_split([0.9, 0.1], seed=2)[1])
    )


def test_other_messages(tmp_path):
    path = save_records(
        tmp_path / "data", [tfrex.train.Int64List(value=[n]).SerializeToString() for n in range(3)] + [b"\xff"]
    )
    assert tfrex.open(path, message=bytes)[3] == b"\xff"
    ds = tfrex.open(path, message=tfrex.train.Int64List)
    assert sorted(message.value[0] for batch in tfrex.Loader(ds[:3], 2) for message in batch) == [0, 1, 2]
    with pytest.raises(tfrex.SchemaError, match=r"record 3: not a tensorflow\.Int64List"):
        ds[3]


def test_rows_deep_in_a_compressed_file_do_not_inflate_from_the_start(tmp_path):
    class CountingFile:
        def __init__(self, file):
            self.count, self.seek, self.tell, self.seekable, self._read = (
                0,
                file.seek,
                file.tell,
                file.seekable,
                file.read,
            )

        def read(self, size):
            self.count += len(data := self._read(size))
            return data

    rng = np.random.default_rng(0)
    payloads = [rng.bytes(10_000) for _ in range(2000)]
    tfrex.write(tmp_path / "data.gz", payloads)
    with open(tmp_path / "data.gz", "rb") as file:
        ds = tfrex.open(source := CountingFile(file), message=bytes)
        assert len(ds) == 2000
        for row in rng.integers(2000, size=20).tolist():
            source.count = 0
            assert ds[row] == payloads[row]
            assert source.count < 1 << 20


def test_threads_share_a_dataset(ds):
    with ThreadPoolExecutor(8) as pool:
        assert get_numbers(pool.map(ds.__getitem__, list(range(100)) * 3)) == list(range(100)) * 3


def read_sample_rows(ds):
    return (
        get_numbers([ds[7], ds[-1], *ds[[9, 2, 9]]]),
        sum(get_numbers(ds[list(range(7000))])),
        len(os.listdir("/dev/fd")),
    )


def test_7000_shards_in_forked_and_spawned_workers(tmp_path):
    for shard in range(7000):
        (tmp_path / f"d-{shard:05}-of-07000").write_bytes(build_frames(serialize_example(n=[shard])))
    ds = tfrex.open(tmp_path)
    _, _, open_files = read_sample_rows(ds)
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            rows, total, files = pool.apply(read_sample_rows, (ds,))
        assert (rows, total) == ([7, 6999, 9, 2, 9], sum(range(7000)))
        assert files < open_files + 30 < 200


def test_a_dataset_pickles_small_and_keeps_its_repr(tmp_path):
    tfrex.write(tmp_path / "data", {"n": np.arange(100_000)})
    ds = tfrex.open(tmp_path / "data")
    name, part = repr(ds), ds.random_split([0.5, 0.5])[0]
    assert part[3] == pickle.loads(pickled := pickle.dumps(part))[3]
    assert (len(pickled) < 3000, repr(ds)) == (True, name)
