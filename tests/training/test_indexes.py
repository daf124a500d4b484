import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tfrex
from tests.support import build_frames, run_python, save_records, serialize_example
from tfrex.records.index import cache as index_cache

# Prints what an expression gives, and how many bytes of files the process read for it.
MEASURE_SCRIPT = """
import sys, tfrex, platformdirs
def bytes_read():
    return int(open("/proc/self/io").read().split()[1])
ds = tfrex.open(sys.argv[1])
before = bytes_read()
print(eval(sys.argv[2]), bytes_read() - before)
"""
needs_proc = pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="counts reads as Linux reports them")


def measure_bytes_read(source, expression):
    value, count = run_python(MEASURE_SCRIPT, source, expression).split()
    return value, int(count)


@needs_proc
def test_len_reads_headers_and_the_cache_avoids_even_those(tmp_path, cache):
    tfrex.write(tmp_path / "d", [{"blob": bytes(500_000)}] * 40, shards=4)
    length, count = measure_bytes_read(tmp_path, "len(ds)")
    assert length == "40" and count < 500_000
    assert measure_bytes_read(tmp_path, "len(ds.schema)")[1] > 20_000_000
    value, count = measure_bytes_read(tmp_path, "len(ds) + len(ds.schema)")
    assert value == "41" and count < 4096


def test_the_first_rows_index_only_their_files(tmp_path):
    save_records(tmp_path / "a", [b"a"] * 10)
    (tmp_path / "b").write_text("never looked at")
    ds = tfrex.open(tmp_path, message=bytes)
    assert (ds[7], list(ds[:2]), ds[[1, 9]]) == (b"a", [b"a"] * 2, [b"a"] * 2)


def test_the_cache_is_private_and_nothing_goes_beside_the_data(tmp_path, monkeypatch):
    monkeypatch.setenv("TFREX_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    assert tfrex.open(save_records(tmp_path / "data" / "a", [serialize_example(x=[1])]))[0] == {"x": 1}
    entries = [tmp_path / "cache", *(tmp_path / "cache").iterdir()]
    assert len(entries) > 2 and not any(entry.stat().st_mode & 0o077 for entry in entries)
    assert os.listdir(tmp_path / "data") == ["a"]


def test_eight_processes_and_a_rewrite_at_the_same_size(tmp_path, cache):
    path = save_records(tmp_path / "data", [serialize_example(a=[1]), serialize_example(a=[2])])
    code = "import sys, tfrex; ds = tfrex.open(sys.argv[1]); print(len(ds), *ds.schema)"
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(run_python, [code] * 8, [path] * 8)) == {"2 a\n"}
    before = path.stat()
    path.write_bytes(build_frames(serialize_example(b=[bytes(before.st_size - 16 - 13)])))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert run_python(code, path) == "1 b\n"


@pytest.mark.parametrize(
    "replace", [lambda path: save_records(path, [b"new", b"!"]), lambda p: tfrex.write(p, [b"new"], overwrite=True)]
)
def test_an_open_dataset_never_serves_a_replaced_file(tmp_path, replace):
    ds = tfrex.open(path := save_records(tmp_path / "data", [b"old"]), message=bytes)
    assert ds[0] == ds[0] == b"old"
    replace(path)
    for read_row in (lambda: ds[0], lambda: ds[[0]], lambda: next(iter(ds))):
        with pytest.raises(tfrex.SourceError, match="has changed"):
            read_row()


def test_an_unwritable_or_corrupt_cache_is_ignored(tmp_path, cache, monkeypatch):
    path = save_records(tmp_path / "data", [serialize_example(x=[1]), serialize_example(x=[2])])
    assert tfrex.open(path)[1] == {"x": 2}
    for entry in cache.glob("*.tfrex-cache"):
        entry.write_bytes(entry.read_bytes()[:-9] + b"\1" * 9)
    assert tfrex.open(path)[1] == {"x": 2}
    monkeypatch.setenv("TFREX_CACHE", str(path / "below a file"))
    assert tfrex.open(path)[1] == {"x": 2}


def test_the_cache_is_capped(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(index_cache, "MAX_CACHE_BYTES", 1 << 20)
    (cache / "someone else's").write_text("stays")
    tfrex.write(tmp_path / "d", {"n": np.arange(400_000)}, shards=8)
    assert tfrex.open(tmp_path)[[0, -1]] == [{"n": 0}, {"n": 399_999}]
    assert 0 < sum(entry.stat().st_size for entry in cache.iterdir()) < 1 << 20
    assert (cache / "someone else's").exists()


@needs_proc
def test_a_copied_sidecar_is_used_only_while_it_matches(tmp_path, cache):
    tfrex.write(tmp_path / "here" / "d", {"n": np.arange(10_000), "pad": [bytes(1000)] * 10_000}, sidecar=True)
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copyfile)
    value, count = measure_bytes_read(tmp_path / "there", "ds[-1]['n']")
    assert value == "9999" and count < 1_000_000
    save_records(tmp_path / "there" / "d", [serialize_example(other=[1])])
    assert list(tfrex.open(tmp_path / "there")) == [{"other": 1}]


def test_a_sidecar_is_invalidated_by_a_change_in_the_middle_of_its_file(tmp_path):
    (path,) = tfrex.write(tmp_path / "d", [bytes(200_000), bytes(16), bytes(200_000)], sidecar=True).paths
    with open(path, "r+b") as file:
        file.seek(200_016)
        file.write(build_frames(b"", b""))
    assert len(tfrex.open(path, message=bytes)) == 4


@needs_proc
def test_workers_that_start_together_infer_once(tmp_path, cache):
    tfrex.write(tmp_path / "d", {"n": np.arange(3_000_000)})
    with ThreadPoolExecutor(4) as pool:
        counts = [count for _, count in pool.map(measure_bytes_read, [tmp_path] * 4, ["len(ds.schema)"] * 4)]
    assert sum(counts) < 1.5 * (tmp_path / "d").stat().st_size


def test_dali_indexes(tmp_path, cache):
    path = save_records(tmp_path / "data", [b"abc", b"", b"hello"])
    assert tfrex.write_index(path, dali=True) == [f"{path}.idx"]
    assert (tmp_path / "data.idx").read_text() == "0 19\n19 16\n35 21\n"
    shutil.rmtree(cache)
    (tmp_path / "saved.idx").write_bytes(b"0\t19\r\n19 16\r\n\r\n35 21")
    for index in (tmp_path / "saved.idx", lambda name: f"{name}.idx"):
        assert tfrex.open(path, message=bytes, dali_index=index)[[2, 0]] == [b"hello", b"abc"]


@pytest.mark.parametrize("text", ["0 19\n", "0 19\n19 x\n", "0 20\n20 36\n"])
def test_an_invalid_dali_index_is_an_error(tmp_path, text):
    path = save_records(tmp_path / "data", [b"abc", b"", b"hello"])
    (tmp_path / "data.idx").write_text(text)
    with pytest.raises(tfrex.TFRecordError, match="index"):
        tfrex.open(path, message=bytes, dali_index=f"{path}.idx")[0]


def test_a_compressed_file_has_no_dali_index(tmp_path):
    with pytest.raises(tfrex.TFRecordError, match="only plain files"):
        tfrex.write_index(save_records(tmp_path / "packed", [b"a"], "gzip"), dali=True)
