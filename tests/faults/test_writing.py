"""A writer that is killed, or runs out of disk space, never leaves a partial or mixed output under a final name."""

import errno
import itertools
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

import tfrex
from tests.faults.subprocess_helpers import build_numbered_columns, find_leaks, linux_only, run_in_subprocess
from tests.support import COMPRESSORS

pytestmark = linux_only
OLD_COLUMNS = build_numbered_columns(30, first=100_000)


def read_visible_rows(directory):
    """The feature "n" of all that a reader of `directory` gets, or None if it is told that files are missing."""
    try:
        return [int(row["n"][0]) for row in tfrex.read(directory)]
    except tfrex.SourceError:
        return None


def run_in_child(function):
    if not (child_pid := os.fork()):
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return child_pid


def was_killed(child_pid):
    code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def kill_at_random_moments(directory, compression):
    new_columns, rng = build_numbered_columns(4000), random.Random(0)

    def write_data():
        tfrex.write(f"{directory}/data", new_columns, compression=compression, shards=3)

    write_data()
    shutil.rmtree(directory)
    start = time.perf_counter()
    assert not was_killed(run_in_child(write_data))
    seconds, killed_count = time.perf_counter() - start, 0
    for attempt in range(25):
        shutil.rmtree(directory, ignore_errors=True)
        child_pid = run_in_child(write_data)
        time.sleep(rng.uniform(0, seconds) if attempt else 0)
        os.kill(child_pid, signal.SIGKILL)
        killed_count += was_killed(child_pid)
        assert read_visible_rows(directory) in (None, new_columns["n"].tolist())
        for shard in Path(directory).glob("data*"):
            assert len(list(tfrex.read_records(shard))) in (1333, 1334)
    assert killed_count


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_writer_that_is_killed_at_random_moments(compression, tmp_path):
    run_in_subprocess(kill_at_random_moments, tmp_path / "out", compression)


def kill_at_each_step(directory, old_shards, new_shards):
    """Random moments would seldom fall between two renames."""
    new_columns, old_shards, new_shards = build_numbered_columns(40), int(old_shards) or None, int(new_shards) or None

    def write_until(last_step):
        steps = itertools.count()

        def count_step(event, arguments):
            is_step = event in ("open", "os.rename", "os.remove") and str(arguments[0]).startswith(directory)
            if is_step and next(steps) == last_step:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count_step)
        tfrex.write(f"{directory}/data", new_columns, shards=new_shards, overwrite=True, sidecar=True)

    for step in itertools.count():
        shutil.rmtree(directory, ignore_errors=True)
        old_paths = tfrex.write(f"{directory}/data", OLD_COLUMNS, shards=old_shards, sidecar=True).paths
        old_files = {Path(path).read_bytes() for path in old_paths}
        if not was_killed(run_in_child(lambda step=step: write_until(step))):
            break
        if (actual := read_visible_rows(directory)) is None:  # One file replaces another in a single step.
            assert old_shards or new_shards
            assert old_files <= {path.read_bytes() for path in Path(directory).iterdir()}
        else:
            assert actual in (OLD_COLUMNS["n"].tolist(), new_columns["n"].tolist())
            dataset = tfrex.open(directory)  # This would trust a sidecar that was left behind.
            assert [dataset[row]["n"] for row in range(len(dataset))] == actual
    assert step > 3 and read_visible_rows(directory) == new_columns["n"].tolist()


@pytest.mark.parametrize(("old_shards", "new_shards"), [(0, 0), (3, 3), (3, 2), (0, 2), (2, 0)])
def test_an_overwrite_that_is_killed_at_each_step(old_shards, new_shards, tmp_path):
    run_in_subprocess(kill_at_each_step, tmp_path / "out", old_shards, new_shards)


def exhaust_disk_space(directory, compression):
    """A cap on file size fails a write as a full disk does, with a short write first, and needs no privileges."""
    import resource

    new_columns, dest = build_numbered_columns(3000), f"{directory}/data"
    rows = [dict(zip(new_columns, values, strict=True)) for values in zip(*new_columns.values(), strict=True)]
    for shards, is_stream in itertools.product([None, 2], [False, True]):
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        paths = tfrex.write(dest, new_columns, compression=compression, shards=shards, overwrite=True).paths
        required_bytes = max(map(os.path.getsize, paths))
        tfrex.write(dest, OLD_COLUMNS, overwrite=True)
        for max_bytes in (0, 5, required_bytes // 2, required_bytes - 5000, required_bytes - 1):
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, resource.RLIM_INFINITY))
            with pytest.raises(OSError) as exc_info:
                data = iter(rows) if is_stream else new_columns
                tfrex.write(dest, data, compression=compression, shards=shards, overwrite=True)
            assert exc_info.value.errno == errno.EFBIG
            assert os.listdir(directory) == ["data"] and read_visible_rows(directory) == OLD_COLUMNS["n"].tolist()
            assert not find_leaks(directory)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_full_disk_leaves_the_old_output_and_nothing_else(compression, tmp_path):
    run_in_subprocess(exhaust_disk_space, tmp_path, compression)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_full_device_is_reported(compression):
    with open("/dev/full", "wb", buffering=0) as device, pytest.raises(OSError) as exc_info:
        tfrex.write(device, OLD_COLUMNS, compression=compression)
    assert exc_info.value.errno == errno.ENOSPC


def read_with_full_cache_disk(path, cache):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
    assert tfrex.open(path)[-1]["n"] == OLD_COLUMNS["n"][-1]
    assert not list(Path(cache).glob("*.tfrex-cache"))


def test_a_full_disk_does_not_stop_reading(tmp_path, cache):
    run_in_subprocess(read_with_full_cache_disk, *tfrex.write(tmp_path / "data", OLD_COLUMNS).paths, cache)
