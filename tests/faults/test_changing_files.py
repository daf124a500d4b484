"""A file that changes under a reader gives an error that says so: never a signal, a wrong record or an early end."""

import os
import shutil
from itertools import islice
from pathlib import Path

import pytest

import tfrex
from tests.faults.subprocess_helpers import READERS, build_numbered_columns, find_leaks, linux_only, run_in_subprocess
from tests.support import COMPRESSORS

ROW_COUNT = 40_000  # More than two threads read ahead.


def truncate_file(path):
    os.truncate(path, os.path.getsize(path) * 3 // 4)


def empty_file(path):
    os.truncate(path, 0)


def rewrite_in_place(path):
    """With other records of the same sizes, so that every checksum still holds."""
    with open(path, "r+b") as stream:
        stream.write(Path(f"{path}-other").read_bytes())


def replace_file(path):
    shutil.copy(f"{path}-other", f"{path}-new")
    os.replace(f"{path}-new", path)


def change_while_reading(directory, compression):
    first, path = 1 << 21, Path(directory, "data")
    tfrex.write(f"{path}-original", build_numbered_columns(ROW_COUNT, first), compression=compression)
    tfrex.write(f"{path}-other", build_numbered_columns(ROW_COUNT, 2 * first), compression=compression)
    failures = []
    for change in (truncate_file, empty_file, rewrite_in_place, replace_file, os.unlink):
        for name, reader in READERS.items():
            shutil.copy(f"{path}-original", path)
            rows = reader(path, threads=2)
            actual, error = list(islice(rows, 10)), None
            change(path)
            try:
                actual.extend(rows)
            except (tfrex.SourceError, FileNotFoundError) as source_error:
                error = str(source_error)
            # What was read before the change, or from the file that was open already, is still right.
            expected = set(range(first, first + ROW_COUNT))
            if not set(actual) <= expected or (error is None and sorted(actual) != sorted(expected)):
                failures.append((change.__name__, name))
            assert error is None or str(path) in error
            assert (
                error or change not in (truncate_file, empty_file) or (name, compression != "none") == ("loader", True)
            )
            del rows
    assert not failures, failures
    assert not find_leaks(directory)


@linux_only
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_file_that_changes_while_it_is_read(compression, tmp_path):
    run_in_subprocess(change_while_reading, tmp_path, compression)
    shutil.rmtree(tmp_path)


def test_a_cache_that_is_removed_under_a_dataset_changes_nothing(tmp_path, cache):
    path = tmp_path / "data"
    tfrex.write(path, {"n": range(100_000)})  # Enough for its index to be mapped into memory.
    dataset = tfrex.open(path)
    assert len(dataset) == 100_000 and list(cache.glob("*.tfrex-cache"))
    shutil.rmtree(cache)
    assert dataset[[99_999, 0]] == [{"n": 99_999}, {"n": 0}]
