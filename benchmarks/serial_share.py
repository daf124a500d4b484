"""Estimate the share of a job that only one thread can run at a time: under the GIL, or under one lock.

Both estimates instrument only the interpreter and the standard library,
so they do not depend on how the job is implemented.
"""

import _thread
import ctypes
import os
import struct
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable

from benchmarks import gil_sampler

_MEMORY_PATH = "/proc/self/mem"
_GIL_SEARCH_BYTES = 1 << 19
_held_seconds: Counter[object] = Counter()  # CPU time under each lock.


def measure_gil_share(run_job: Callable[[], object]) -> float | None:
    """Return the share of its wall time for which the single-threaded `run_job` holds the GIL, or None if unknown.

    A separate process samples the GIL's state from this process's memory, so the job runs undisturbed.
    """
    if not os.access(_MEMORY_PATH, os.R_OK):
        return None
    with open(_MEMORY_PATH, "rb", buffering=0) as memory:
        descriptor = memory.fileno()
        if (address := _find_gil_flag(descriptor)) is None:
            return None
        command = [sys.executable, "-IS", gil_sampler.__file__, str(descriptor), str(address)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[descriptor]) as sampler:
            sampler.stdout.readline()
            run_job()
            return float(sampler.communicate()[0])


def _find_gil_flag(descriptor: int) -> int | None:
    """Return the address of `locked` in CPython's `_gil_runtime_state`, or None if that struct is not found.

    The flag follows the switch interval in microseconds and the last holder's thread state, whose values are known.
    The struct is in the runtime state in Python 3.11, and in the interpreter state from 3.12.
    """
    api = ctypes.PyDLL(None)
    api.PyThreadState_Get.restype = api.PyInterpreterState_Get.restype = ctypes.c_void_p
    signature = struct.pack("LP", round(sys.getswitchinterval() * 1e6), api.PyThreadState_Get())
    runtime_address = ctypes.addressof(ctypes.c_char.in_dll(api, "_PyRuntime"))
    start = api.PyInterpreterState_Get() if sys.version_info >= (3, 12) else runtime_address
    offset = os.pread(descriptor, _GIL_SEARCH_BYTES, start).find(signature)
    return start + offset + len(signature) if offset >= 0 else None


class _TimedRLock(_thread.RLock):
    """A reentrant lock that adds its owner's CPU time to `_held_seconds`."""

    _depth = 0

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if acquired := super().acquire(blocking, timeout):
            self._depth += 1
            if self._depth == 1:
                self._acquired_at = time.thread_time()
        return acquired

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            _held_seconds[self] += time.thread_time() - self._acquired_at
        super().release()

    __enter__ = acquire

    def __exit__(self, *exception: object) -> None:
        self.release()

    # `Condition.wait` releases and reacquires its lock through these two methods.
    def _release_save(self) -> int:
        depth = self._depth
        for _ in range(depth):
            self.release()
        return depth

    def _acquire_restore(self, depth: int) -> None:
        for _ in range(depth):
            self.acquire()


class _TimedLock:
    """A `threading.Lock` with the same timing. A hold that another thread releases is a signal, and is not counted."""

    def __init__(self) -> None:
        self._lock = _thread.allocate_lock()
        self.locked, self._at_fork_reinit = self._lock.locked, self._lock._at_fork_reinit

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        if acquired := self._lock.acquire(blocking, timeout):
            self._owner, self._acquired_at = threading.get_ident(), time.thread_time()
        return acquired

    def release(self) -> None:
        if self._owner == threading.get_ident():
            _held_seconds[self] += time.thread_time() - self._acquired_at
        self._lock.release()

    __enter__ = acquire

    def __exit__(self, *exception: object) -> None:
        self.release()


def install_timed_locks() -> None:
    """Time every lock that this process creates from now on. Call it before importing the code to measure."""
    threading.Lock = _TimedLock
    threading.RLock = _thread.RLock = _TimedRLock


def measure_lock_share(run_job: Callable[[], object]) -> float:
    """Return the share of the CPU time of `run_job` that is spent holding its busiest lock.

    Different locks can be held concurrently, so only the busiest limits the speedup. CPU time excludes waiting, so the
    result depends little on other load on the machine. It needs `install_timed_locks`.
    """
    _held_seconds.clear()
    start = time.process_time()
    run_job()
    return max(_held_seconds.values(), default=0) / (time.process_time() - start)
