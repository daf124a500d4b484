"""A fork while readers and writers are at work harms neither the parent nor the child."""

import os
import signal
import sys
import threading
import traceback
from itertools import islice

import pytest

import tfrex
from tests.faults.subprocess_helpers import READERS, build_numbered_columns, find_leaks, linux_only, run_in_subprocess

pytestmark = linux_only
ROW_COUNT = 12_000


def assert_child_succeeds(function):
    if not (child_pid := os.fork()):
        signal.alarm(120)  # A lock that was held at the fork would hang it.
        try:
            function()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    assert os.waitpid(child_pid, 0)[1] == 0


def fork_with_live_iterators(path):
    for reader in READERS.values():
        rows = reader(path, threads=2)
        actual = list(islice(rows, 3000))

        def check_child(reader=reader, rows=rows, actual=actual):
            try:
                assert sorted([*actual, *rows]) == list(range(ROW_COUNT))
            except RuntimeError as error:  # Its threads stayed in the parent.
                assert "fork" in str(error)
            assert sorted(reader(path, threads=2)) == list(range(ROW_COUNT))

        assert_child_succeeds(check_child)
        assert sorted([*actual, *rows]) == list(range(ROW_COUNT))
    assert not find_leaks(path)


def fork_while_threads_use_a_dataset(path):
    stop, failures, datasets = threading.Event(), [], [tfrex.open(path, threads=2)]
    threading.excepthook = failures.append

    def assert_rows_readable(dataset):
        assert [dataset[row]["n"] for row in (ROW_COUNT - 1, 5)] == [ROW_COUNT - 1, 5]
        assert [row["n"] for row in dataset[[7000, 3]]] == [7000, 3]

    def read_until_stopped():
        while not stop.is_set():
            os.utime(path, ns=(0, os.stat(path).st_mtime_ns))  # The cache misses, so the locks are held for long.
            datasets[0] = tfrex.open(path, threads=2)
            assert_rows_readable(datasets[0])

    threads = [threading.Thread(target=read_until_stopped, daemon=True) for _ in range(2)]
    assert_rows_readable(datasets[0])  # No fork is safe in the middle of another thread's import.
    for thread in threads:
        thread.start()
    for _ in range(12):
        assert_child_succeeds(lambda: assert_rows_readable(datasets[0]))
    stop.set()
    for thread in threads:
        thread.join()
    assert not failures


@pytest.mark.parametrize("compression", ["none", "gzip"])
@pytest.mark.parametrize("scenario", [fork_with_live_iterators, fork_while_threads_use_a_dataset])
def test_fork_with_live_readers(scenario, compression, tmp_path):
    run_in_subprocess(
        scenario, *tfrex.write(tmp_path / "data", build_numbered_columns(ROW_COUNT), compression=compression).paths
    )


def fork_with_a_live_writer(path, compression, exit_mode):
    """The child ends as a program does, with its exit handlers and its flush of every open file."""
    writer = tfrex.Writer(path, compression=compression)
    writer.write_batch(build_numbered_columns(2000))
    writer.write_batch(build_numbered_columns(1, first=2000))  # Small enough to wait in a buffer.
    if exit_mode == "inside with":
        with writer:
            if not (child_pid := os.fork()):
                sys.exit(0)
            assert os.waitpid(child_pid, 0)[1] == 0
    else:
        if not (child_pid := os.fork()):
            sys.exit(0)
        assert os.waitpid(child_pid, 0)[1] == 0
        writer.close()
    assert list(READERS["read"](path)) == list(range(2001))


@pytest.mark.parametrize("exit_mode", ["inside with", "plain"])
@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_child_that_exits_leaves_its_parents_output_alone(compression, exit_mode, tmp_path):
    run_in_subprocess(fork_with_a_live_writer, tmp_path / "data", compression, exit_mode)
