"""Ctrl-C stops any work, and leaves no thread, open file or partial output."""

import contextlib
import itertools
import os
import random
import signal
import threading
import time
from pathlib import Path
from unittest import mock

import pytest

import tfrex
from tests.faults.subprocess_helpers import READERS, build_numbered_columns, find_leaks, linux_only, run_in_subprocess
from tests.support import build_frames, serialize_example
from tfrex.storage.stores import LocalStore

pytestmark = linux_only
ROW_COUNT = 8000


def interrupt_after(function, delay_seconds):
    """Repeat some work until Ctrl-C comes."""
    timer = threading.Timer(delay_seconds, os.kill, (os.getpid(), signal.SIGINT))
    try:
        timer.start()
        while timer.is_alive():
            function()
        time.sleep(0.1)  # Python drops an exception that is raised inside a finalizer; the signal has come by now.
    except KeyboardInterrupt:
        return True
    finally:
        timer.join()
    return False


def interrupt_readers(path):
    rng, interrupted_count = random.Random(0), 0
    for name, reader in READERS.items():
        assert sorted(reader(path, threads=2)) == list(range(ROW_COUNT))
        for _ in range(6):
            interrupted_count += interrupt_after(
                lambda reader=reader: list(reader(path, threads=2)), rng.uniform(0.001, 0.03)
            )
            assert not (actual := find_leaks(path)), (name, actual)
        assert sorted(reader(path, threads=2)) == list(range(ROW_COUNT))
    assert interrupted_count > 3 * len(READERS)


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_readers_stop(compression, tmp_path):
    run_in_subprocess(
        interrupt_readers,
        *tfrex.write(tmp_path / "data", build_numbered_columns(ROW_COUNT), compression=compression).paths,
    )


def interrupt_writers(directory, compression):
    rng, columns, interrupted_count = random.Random(0), build_numbered_columns(ROW_COUNT), 0
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def write_data():
        data = rng.choice([columns, iter(rows)])
        return tfrex.write(f"{directory}/data", data, compression=compression, shards=2, overwrite=True, threads=2)

    names = sorted(Path(path).name for path in write_data().paths)
    for _ in range(20):
        interrupted_count += interrupt_after(write_data, rng.uniform(0.001, 0.05))
        assert not (actual := find_leaks(directory)), actual
        assert sorted(os.listdir(directory)) == names
        assert list(READERS["batches"](directory)) == list(range(ROW_COUNT))
    assert interrupted_count > 10


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_writers_stop_and_clean_up(compression, tmp_path):
    run_in_subprocess(interrupt_writers, tmp_path, compression)


@pytest.mark.parametrize("step", ["create", "finish", "rename", "sync_directory", "remove"])
def test_an_overwrite_that_is_interrupted_after_each_step(step, tmp_path):
    """A signal that comes during a system call is raised just after it, when its work is done."""
    original, dest = getattr(LocalStore, step), tmp_path / "data"
    for last_call in itertools.count():
        names = sorted(Path(path).name for path in tfrex.write(dest, {"n": [0, 1]}, shards=2, overwrite=True).paths)
        calls = itertools.count()

        def call_then_interrupt(*arguments, calls=calls, last_call=last_call, **options):
            result = original(*arguments, **options)
            if next(calls) == last_call:
                if step == "create":
                    result.close()
                raise KeyboardInterrupt
            return result

        with mock.patch.object(LocalStore, step, call_then_interrupt), contextlib.suppress(KeyboardInterrupt):
            tfrex.write(dest, {"n": [2, 3]}, shards=2, overwrite=True)
            break
        assert sorted(os.listdir(tmp_path)) == names
        assert list(READERS["read"](tmp_path)) in ([0, 1], [2, 3])
    assert last_call > 0


def interrupt_a_silent_pipe():
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, build_frames(serialize_example(n=[0])) * 500)
    with open(read_descriptor, "rb") as stream:
        assert interrupt_after(lambda: list(tfrex.read(stream, threads=2)), 0.2)


def test_a_reader_that_waits_on_a_pipe_stops():
    run_in_subprocess(interrupt_a_silent_pipe)
