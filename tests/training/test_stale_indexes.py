"""An index that does not describe its file is rebuilt, or ends a pass with an error."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tfrex
from tests.support import save_records, serialize_example
from tfrex import tools
from tfrex.records.index import cache as index_cache
from tfrex.records.index import file_index
from tfrex.storage.source_resolution import find_files

PADDING = [bytes(100)] * 3000


def copy_rewritten_file(tmp_path, old_payloads, new_payloads, copy_function, removed_notes=()):
    (tmp_path / "original").mkdir()
    (sidecar,) = map(Path, tfrex.write_index(save_records(tmp_path / "original" / "t", old_payloads)))
    if removed_notes:
        notes, offsets = file_index.unpack_index(sidecar.read_bytes())
        sidecar.write_bytes(file_index.pack_index({key: notes[key] for key in notes.keys() - removed_notes}, offsets))
    save_records(tmp_path / "original" / "t", new_payloads)
    return shutil.copytree(tmp_path / "original", tmp_path / "copy", copy_function=copy_function)


def copy_with_unsampled_change(tmp_path, copy_function):
    before, after = PADDING, PADDING + PADDING[:100]
    return copy_rewritten_file(tmp_path, [*before, bytes(16), *after], [*before, b"", b"", *after], copy_function)


@pytest.mark.parametrize("removed_notes", [set(), {"sample_digest", "ctime"}], ids=["current", "0.1"])
def test_sampled_frames_reveal_a_stale_sidecar(tmp_path, removed_notes):
    payloads = [*PADDING, bytes(16), *PADDING], [*PADDING, b"", b"", *PADDING]
    directory = copy_rewritten_file(tmp_path, *payloads, shutil.copyfile, removed_notes)
    assert len(tfrex.open(directory, message=bytes)) == 6002


def test_sampled_content_reveals_a_stale_schema(tmp_path):
    first, second = ([serialize_example({name: [1]})] * 6000 for name in "ab")
    directory = copy_rewritten_file(tmp_path, first * 3, first + second + first, shutil.copyfile)
    assert list(tfrex.open(directory).schema) == ["a", "b"]


def test_preserved_times_reveal_a_stale_sidecar(tmp_path):
    assert len(tfrex.open(copy_with_unsampled_change(tmp_path, shutil.copy2), message=bytes)) == 6102


def test_count_reads_a_copied_file(tmp_path):
    assert tools.count(copy_with_unsampled_change(tmp_path, shutil.copyfile)).records == 6102


def test_length_after_a_scan_is_the_scanned_count(tmp_path):
    dataset = tfrex.open(copy_with_unsampled_change(tmp_path, shutil.copyfile), message=bytes)
    assert sum(1 for _ in dataset) == len(dataset) == 6102


@pytest.mark.parametrize("read_all", [list, lambda dataset: list(tfrex.Loader(dataset, 64))], ids=["scan", "loader"])
def test_pass_with_a_stale_index_fails_and_repairs_the_cache(tmp_path, read_all):
    directory = copy_with_unsampled_change(tmp_path, shutil.copyfile)
    with pytest.raises(tfrex.SourceError, match="does not fit"):
        read_all(tfrex.open(directory, message=bytes))
    assert len(tfrex.open(directory, message=bytes)) == 6102


def test_index_that_omits_the_last_compressed_records_fails_the_pass(tmp_path, cache):
    path = save_records(tmp_path / "t", [b"a", b"b", b"c"], "gzip")
    (sidecar,) = map(Path, tfrex.write_index(path))
    sidecar.write_bytes(file_index.pack_index(file_index.unpack_index(sidecar.read_bytes())[0], np.array([0, 17, 34])))
    shutil.rmtree(cache)
    with pytest.raises(tfrex.SourceError, match="more than its 2 records"):
        list(tfrex.Loader(tfrex.open(path, message=bytes), 1))


def test_dali_index_that_merges_records_is_refused(tmp_path):
    (tmp_path / "t.idx").write_text("0 34\n")
    with pytest.raises(tfrex.TFRecordError, match="does not match"):
        len(tfrex.open(save_records(tmp_path / "t", [b"a", b"b"]), message=bytes, dali_index=tmp_path / "t.idx"))


def test_releasing_one_cache_lock_keeps_another(tmp_path, cache):
    with open(tmp_path / "t", "wb") as stream:
        stream.truncate(1 << 27)
    files = find_files(tmp_path / "t")
    with index_cache.acquire_file_lock("outer", files):
        (lock_path,) = cache.glob("*.tfrex-lock")
        with index_cache.acquire_file_lock("inner", files):
            pass
        script = f"import filelock; filelock.FileLock({str(lock_path)!r}).acquire(timeout=0)"
        assert "Timeout" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
