"""`threads` and `shuffle_bytes` bound a whole Loader, and its reads are sized by real bytes."""

import threading
import weakref

import numpy as np
import pytest

import tfrex
from tests.training.training_data import collect_rows, open_rows, write_rows
from tfrex.kernels.common.spans import Spans
from tfrex.records.block import BLOCK_BYTES, Block
from tfrex.records.file_source import FileSource


class ReadTracker:
    """Records the largest read, and the peak of the bytes that are read and still referenced."""

    def __init__(self, monkeypatch):
        self.max_read_bytes = self.peak_bytes = 0
        self._buffers = []
        take = FileSource.take
        monkeypatch.setattr(FileSource, "take", lambda records, rows: self._track(take(records, rows)))

    def _track(self, block):
        offsets, buffer = block.payloads.get_offsets(), block.payloads.join()
        self._buffers.append((weakref.ref(buffer), block.nbytes))
        self.max_read_bytes = max(self.max_read_bytes, block.nbytes)
        self.peak_bytes = max(self.peak_bytes, sum(size for ref, size in self._buffers if ref() is not None))
        return Block(Spans.within(buffer, offsets[:-1], offsets[1:]), block.locate)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_run_of_large_records_is_read_in_parts(tmp_path, monkeypatch, shuffle, is_mixed):
    blobs = [bytes(200_000 if 14_900 <= index < 15_100 else 10) for index in range(30_000)]
    tfrex.write(tmp_path / "data", {"n": np.arange(30_000), "blob": blobs})
    dataset, tracker = open_rows(tmp_path / "data"), ReadTracker(monkeypatch)
    rows = collect_rows(tfrex.Loader(tfrex.mix([dataset]) if is_mixed else dataset, 8, shuffle=shuffle))
    assert sorted(rows) == list(range(30_000))
    assert tracker.max_read_bytes < 3 * BLOCK_BYTES


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mix")
    return [write_rows(directory / str(index), 1, 400, ".gz", 400 * index, 10_000) for index in range(20)]


def test_shuffle_bytes_bounds_all_windows_of_a_mix(directories, monkeypatch):
    mixed, tracker = tfrex.mix(list(map(open_rows, directories))), ReadTracker(monkeypatch)
    rows = collect_rows(tfrex.Loader(mixed, 16, shuffle_bytes=8 << 20, threads=1))
    assert sorted(rows) == list(range(8000))
    # Of 80 MB: two windows, and the rows of one task, which are at most 8 MiB for a mix.
    assert 8 << 20 < tracker.peak_bytes < 3.2 * (8 << 20)


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_bounds_all_threads_of_a_mix(directories, threads):
    loader = tfrex.Loader(tfrex.mix(list(map(open_rows, directories[:6]))), 64, shuffle_bytes=4 << 20, threads=threads)
    other_threads = threading.active_count() - 1
    assert max(threading.active_count() for _ in loader) - other_threads == threads


def test_a_window_of_one_byte_delivers_every_row(directories):
    assert sorted(collect_rows(tfrex.Loader(open_rows(directories[:4]), 64, shuffle_bytes=1))) == list(range(1600))
