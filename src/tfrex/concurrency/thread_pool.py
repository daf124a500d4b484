"""Worker threads that nested parallel loops share, so that together they stay within one thread budget."""

import _thread
import atexit
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TypeAlias

Job: TypeAlias = Callable[[], None]
_Waiter: TypeAlias = _thread.LockType  # A thread blocks on its own lock, so that it can be woken individually.


class _Context(threading.local):
    queue: "JobQueue | None" = None  # The queue whose job this thread is running.
    is_worker = False


_context = _Context()


def is_job_cancelled() -> bool:
    """Return whether the result of the job that this thread is running, or of one around it, will be discarded."""
    queue = _context.queue
    while queue is not None and not (queue.is_closed or queue.pool.is_stopped):
        queue = queue.parent
    return queue is not None


class JobQueue(ABC):
    """A source of jobs, of which up to `threads` run at once. One consumer waits for the results.

    A queue that is created inside a job of another queue joins its pool. The consumer counts as a thread: it runs
    jobs whenever it would otherwise wait. The abstract methods are called with `pool.lock` held.
    """

    def __init__(self, threads: int):
        self.threads, self.running_count, self.is_closed = threads, 0, False
        self.waiter: _Waiter | None = None  # Set while the consumer is blocked.
        parent = _context.queue
        self.parent = parent if parent is not None and parent.pool.is_usable() else None
        self.pool: ThreadPool = ThreadPool() if self.parent is None else self.parent.pool

    @abstractmethod
    def has_job(self) -> bool: ...

    @abstractmethod
    def claim_job(self) -> Job:
        """Return the job that `has_job` has just found."""

    @abstractmethod
    def has_result(self) -> bool: ...

    def is_nested_in(self, other: "JobQueue") -> bool:
        return self.parent is not None and (self.parent is other or self.parent.is_nested_in(other))


class ThreadPool:
    """Starts threads on demand, up to the largest `threads` of its queues, and stops them with its last queue."""

    def __init__(self) -> None:
        self.lock = _thread.RLock()  # Entered directly, not through a Condition: see `locks.Lock`.
        self.is_started = False  # Until it is set, the consumer runs every job.
        self.is_stopped = False
        self._queues: list[JobQueue] = []  # The innermost is first, since the others wait for its results.
        self._idle: dict[_Waiter, None] = {}  # The blocked threads that accept a job of any queue.
        self._workers: list[threading.Thread] = []
        self._max_workers = 0
        self._pid = os.getpid()
        _pools.add(self)

    def is_usable(self) -> bool:
        return not self.is_stopped and self._pid == os.getpid()

    def add_queue(self, queue: JobQueue) -> None:
        with self.lock:
            self._queues = [queue, *self._queues]
            self._max_workers = max(self._max_workers, queue.threads - 1)

    def wait_for_result(self, queue: JobQueue) -> None:
        """Run jobs until `queue` has a result. Inside another job, only those of `queue`, as it may hold locks."""
        if os.getpid() != self._pid:
            raise RuntimeError("this iterator was started before a fork; start a new one in the child process")
        is_inside_job = _context.queue is not None
        try:
            while True:
                with self.lock:
                    if self.is_stopped:
                        raise RuntimeError("this iterator's threads were stopped")
                    if queue.has_result():
                        return
                    step = self._claim_step([queue] if is_inside_job else self._queues)
                    if step is None:
                        queue.waiter = waiter = self._create_waiter(is_idle=not is_inside_job)
                if step is None:
                    waiter.acquire()
                else:
                    self._run_job(*step)
        except BaseException:  # KeyboardInterrupt propagates immediately, and may leave a claimed job unfinished.
            self._signal_stop()
            raise

    def wake_for_job(self) -> None:
        """Wake or start one thread if a job is available. That thread wakes the next. The caller holds `lock`."""
        if not self.is_started or self.is_stopped:
            return
        can_start_worker = len(self._workers) < self._max_workers
        for queue in self._queues:
            if (self._idle or can_start_worker or queue.waiter is not None) and _can_run_job(queue):
                if self._idle:
                    self._wake(next(reversed(self._idle)))
                elif not (can_start_worker and self._start_worker()):
                    self._wake_consumer(queue)
                return

    def close_queue(self, queue: JobQueue) -> None:
        """Start no more jobs of `queue`, and wait for the running ones."""
        if os.getpid() != self._pid:
            return
        # The garbage collector can call this inside a job that the running ones depend on, or with the lock held.
        current = _context.queue
        can_wait = current is None or current.pool is not self or queue.is_nested_in(current)
        can_wait = can_wait and not self.lock._is_owned()  # type: ignore[attr-defined]
        try:
            while True:
                with self.lock:
                    queue.is_closed = True
                    if not (can_wait and queue.running_count) or self.is_stopped:
                        break
                    queue.waiter = waiter = self._create_waiter(is_idle=False)
                waiter.acquire()
        finally:
            with self.lock:
                self._queues = [other for other in self._queues if other is not queue]
                if not self._queues:
                    self._signal_stop()
        if self.is_stopped and can_wait and (queue.parent is None or not self._queues):
            self.stop()

    def stop(self) -> None:
        if os.getpid() == self._pid:
            self._signal_stop()
            if threading.current_thread() not in self._workers:
                for worker in self._workers:
                    if worker.is_alive():
                        worker.join()

    def _signal_stop(self) -> None:
        with self.lock:
            self.is_stopped = True
            for queue in self._queues:
                self._wake_consumer(queue)
            for waiter in list(self._idle):
                self._wake(waiter)

    def _start_worker(self) -> bool:
        self._workers.append(worker := threading.Thread(target=self._run_worker, name="tfrex", daemon=True))
        try:
            worker.start()
        except RuntimeError:  # The system's thread limit is reached, so the existing threads do the work.
            self._max_workers = 0
            return False
        return True

    def _run_worker(self) -> None:
        _context.is_worker = True
        while True:
            with self.lock:
                if self.is_stopped:
                    return
                if (step := self._claim_step(self._queues)) is None:
                    waiter = self._create_waiter(is_idle=True)
            if step is None:
                waiter.acquire()
            else:
                self._run_job(*step)
                del step

    def _claim_step(self, queues: list[JobQueue]) -> tuple[JobQueue, Job] | None:
        for queue in queues:
            if _can_run_job(queue):
                queue.running_count += 1
                job = queue.claim_job()
                self.wake_for_job()
                return queue, job
        return None

    def _run_job(self, queue: JobQueue, job: Job) -> None:
        outer_queue = _context.queue
        try:
            _context.queue = queue
            job()
        finally:
            _context.queue = outer_queue
        with self.lock:
            queue.running_count -= 1
            if queue.waiter is not None and (queue.is_closed or queue.has_result()):
                self._wake_consumer(queue)

    def _create_waiter(self, is_idle: bool) -> _Waiter:
        waiter = _thread.allocate_lock()
        waiter.acquire()
        if is_idle:
            self._idle[waiter] = None
        return waiter

    def _wake_consumer(self, queue: JobQueue) -> None:
        if queue.waiter is not None:
            self._wake(queue.waiter)
            queue.waiter = None

    def _wake(self, waiter: _Waiter) -> None:
        if waiter.locked():
            waiter.release()
        self._idle.pop(waiter, None)


def is_worker_thread() -> bool:
    return _context.is_worker


def _can_run_job(queue: JobQueue) -> bool:
    return queue.running_count < queue.threads and not queue.is_closed and queue.has_job()


_pools: weakref.WeakSet[ThreadPool] = weakref.WeakSet()


@atexit.register
def _stop_pools() -> None:
    """A thread that is still inside compiled code when the interpreter shuts down can abort the process."""
    for pool in list(_pools):
        pool.stop()
