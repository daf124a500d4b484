"""Helpers for the fault tests. A scenario is a function that needs its own process, to be killed, forked or limited."""

import contextlib
import gc
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import tfrex
from tests.support import ROOT, run_python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, fork and Linux's resource limits")

_RUNNER = """
import faulthandler, importlib, signal, sys
faulthandler.enable()
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs start with it ignored.
module, name, *arguments = sys.argv[1:]
getattr(importlib.import_module(module), name)(*arguments)
"""


def run_in_subprocess(scenario, *arguments):
    """Run `scenario` with `arguments` as strings, and return its output. Fails on an exception, a signal or a hang."""
    return run_python(_RUNNER, scenario.__module__, scenario.__name__, *arguments, cwd=ROOT)


def find_leaks(directory):
    """Return the tfrex threads that are still running, and the files under `directory` that are still open."""
    gc.collect()
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("tfrex")]
    for thread in threads:  # One that Ctrl-C caught as it started is not waited for, and ends by itself.
        with contextlib.suppress(RuntimeError):
            thread.join(5)
    leaks = [thread.name for thread in threads if thread.is_alive()]
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            if (target := os.readlink(link)).startswith(str(directory)) and not link.is_dir():
                leaks.append(target)
    return leaks


def build_numbered_columns(count, first=0):
    """Return columns of `count` distinct rows, each about 1 kB and incompressible."""
    noise = np.random.default_rng(first).random((count, 250), np.float32)
    return {"n": np.arange(first, first + count), "noise": noise}


def _read_sequentially(path, **options):
    return (int(row["n"][0]) for row in tfrex.read(path, **options))


def _read_by_index(path, **options):
    dataset = tfrex.open(path, **options)
    return (dataset[row]["n"] for row in range(len(dataset)))


def _read_by_index_lists(path, **options):
    dataset = tfrex.open(path, **options)
    count = len(dataset)
    return (row["n"] for start in range(0, count, 64) for row in dataset[list(range(start, min(start + 64, count)))])


def _flatten_batches(batches):
    return (n for batch in batches for n in np.asarray(batch["n"]).tolist())


# Each way to read, as a generator of the feature "n". Only the loader changes the order.
READERS = {
    "read": _read_sequentially,
    "rows": lambda path, **options: (row["n"] for row in tfrex.open(path, **options)),
    "batches": lambda path, **options: _flatten_batches(tfrex.open(path, **options).batches(64)),
    "arrow": lambda path, **options: _flatten_batches(tfrex.open(path, **options).arrow_batches(64)),
    "by index": _read_by_index,
    "by lists": _read_by_index_lists,
    "loader": lambda path, **options: _flatten_batches(tfrex.Loader(tfrex.open(path, **options), 64)),
}
