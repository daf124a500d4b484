"""Measure one job at each thread count, against the same number of independent single-thread processes."""

import dataclasses
import multiprocessing
import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks import serial_share
from benchmarks.process import CORE_COUNT, create_temp_directory, get_peak_megabytes
from benchmarks.timing import check_count
from benchmarks.workloads import Workload

# Takes a workload, does the untimed setup, and returns `run_pass(threads, output_directory) -> record count`.
PrepareJob = Callable[[Workload], Callable[[int, Path], int]]

THREAD_COUNTS = sorted({1 << power for power in range(CORE_COUNT.bit_length())} | {CORE_COUNT})
_MIN_GIL_SAMPLING_SECONDS = 0.25


def measure_scaling(prepare: PrepareJob, workload: Workload) -> dict[str, object]:
    """Return the rates and peak memory at each of `THREAD_COUNTS`, and the job's GIL share and lock share."""
    job = _Job(prepare, workload)
    duration = job.measure_pass(_time_call, 1)  # Each rate is measured for at least as long as one thread's pass.
    points = []
    for threads in THREAD_COUNTS:  # In ascending order, because the peak memory of a process never falls.
        rate = job.measure_rate(threads, duration)
        points.append({"threads": threads, "rate": rate, "process_rate": rate, "megabytes": get_peak_megabytes()})
    gil_share = job.measure_gil_share()

    workload = dataclasses.replace(workload)  # A copy has no cached features, which cannot be pickled.
    with ExitStack() as stack:
        # One executor per process, so that each task is certain to run in a process of its own.
        context = multiprocessing.get_context("spawn")
        lock_process, *processes = (stack.enter_context(ProcessPoolExecutor(1, context)) for _ in range(1 + CORE_COUNT))
        setups = [process.submit(_prepare_process_job, prepare, workload) for process in processes]
        lock_share = lock_process.submit(_measure_lock_share, prepare, workload).result()
        for setup in setups:
            setup.result()
        for point in points[1:]:
            rates = [process.submit(_measure_process_rate, duration) for process in processes[: point["threads"]]]
            point["process_rate"] = sum(rate.result() for rate in rates)
    return {"points": points, "gil_share": gil_share, "lock_share": lock_share}


class _Job:
    """A job that is set up and has run once, which loads its imports and warms the caches."""

    def __init__(self, prepare: PrepareJob, workload: Workload) -> None:
        self._run_pass, self._record_count = prepare(workload), workload.record_count
        self.measure_pass(_time_call, 1)

    def measure_pass(self, measure: Callable[[Callable[[], None]], float | None], threads: int) -> float | None:
        """Return what `measure` reports for one pass. Removing the pass's output is not measured."""
        output_directory = Path(create_temp_directory())
        try:
            return measure(lambda: check_count(self._run_pass(threads, output_directory), self._record_count))
        finally:
            shutil.rmtree(output_directory)

    def measure_rate(self, threads: int, min_seconds: float) -> float:
        """Return the median records per second of passes that together take at least `min_seconds`."""
        pass_seconds = []
        while sum(pass_seconds) < min_seconds:
            pass_seconds.append(self.measure_pass(_time_call, threads))
        return self._record_count / statistics.median(pass_seconds)

    def measure_gil_share(self) -> float | None:
        shares, deadline = [], time.perf_counter() + _MIN_GIL_SAMPLING_SECONDS
        while time.perf_counter() < deadline:
            shares.append(self.measure_pass(serial_share.measure_gil_share, 1))
        known_shares = [share for share in shares if share is not None]
        return statistics.mean(known_shares) if known_shares else None


def _time_call(function: Callable[[], None]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


_process_job: _Job  # Set in each child process, and kept between its tasks.


def _prepare_process_job(prepare: PrepareJob, workload: Workload) -> None:
    global _process_job
    _process_job = _Job(prepare, workload)


def _measure_process_rate(min_seconds: float) -> float:
    return _process_job.measure_rate(1, min_seconds)


def _measure_lock_share(prepare: PrepareJob, workload: Workload) -> float:
    """Run on two threads, because a single-threaded job skips the locks of its thread pool."""
    serial_share.install_timed_locks()
    return _Job(prepare, workload).measure_pass(serial_share.measure_lock_share, 2)
