"""An ordered, bounded parallel `map` on threads."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from types import GeneratorType
from typing import Generic, NamedTuple, TypeVar

from tfrex.concurrency.thread_pool import Job, JobQueue, is_worker_thread

Item = TypeVar("Item")
Result = TypeVar("Result")

_EXTENDED_PREFETCH_BYTES_PER_THREAD = 12 << 20
_EXTENDED_ITEMS_PER_THREAD = 8
_FIRST_TASK_RESULTS = 3


class Lookahead(NamedTuple):
    """Limits on the work ahead of the consumer.

    At most `items` are pending, or `extended_items` small ones while the consumer waits for a slow one. The first
    generator stays a few results ahead. The others pause while the buffered results take `buffered_bytes` or more.
    """

    items: int
    extended_items: int = 0
    buffered_bytes: int = 0
    min_items: int = 2  # Beyond these, the estimated sizes of the pending items must fit in `bytes_per_thread`.
    bytes_per_thread: int = 32 << 20
    is_eager: bool = False  # Whether the threads start before the first result is used.


def ordered_map(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int,
    estimate_bytes: Callable[[Item], int] | None = None,
    ahead: int = 0,
    is_eager: bool = False,
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each item in order, using up to `threads` threads. One thread advances `items`.

    An error from `function` or `items` is raised at its position. Pending results are limited to `ahead` (by default
    `threads + 2`, or more if their size is known) and by `estimate_bytes`. A call inside `function` or `items` shares
    the threads, which start after the first result unless `is_eager`. Closing the generator stops the threads and
    closes `items`.
    """
    extended_items = 0 if ahead or estimate_bytes is None else _EXTENDED_ITEMS_PER_THREAD * threads
    lookahead = Lookahead(ahead or threads + 2, extended_items, is_eager=is_eager)
    return ordered_flat_map(lambda item: [function(item)], items, threads, lookahead, estimate_bytes)


def ordered_flat_map(
    function: Callable[[Item], Sequence[Result] | Generator[Result, None, None]],
    items: Iterable[Item],
    threads: int,
    lookahead: Lookahead,
    estimate_bytes: Callable[[Item], int] | None = None,
    get_result_bytes: Callable[[Result], int] = lambda result: 0,
) -> Generator[Result, None, None]:
    """As `ordered_map`, but yield the elements of each `function(item)`. Several generators advance at once."""
    iterator = iter(items)
    try:
        if threads > 1:
            queue = _OrderedQueue(function, iterator, threads, lookahead, estimate_bytes, get_result_bytes)
            yield from queue.iter_results()
            return
        for item in iterator:
            if isinstance(results := function(item), GeneratorType):
                with closing(results):
                    yield from results
            else:
                yield from results
            del item, results
    finally:
        _close_generator(iterator)


def _close_generator(iterator: object) -> None:
    # In a forked child, or in one of the pool's own threads, a thread may seem to be inside the generator still.
    if isinstance(iterator, Generator) and not getattr(iterator, "gi_running", False):
        iterator.close()


class _Task(Generic[Result]):
    """The state of one item. `results` pairs each with its share of the queue's buffered bytes."""

    __slots__ = ("error", "generator", "is_done", "nbytes", "results")

    def __init__(self) -> None:
        self.results: deque[tuple[Result, int]] = deque()
        self.generator: Iterator[Result] | None = None  # None while it is running.
        self.error: BaseException | None = None
        self.is_done = False
        self.nbytes = 0


class _OrderedQueue(JobQueue, Generic[Item, Result]):
    """The thread that fetches an item also processes it, while it is still in that core's cache."""

    def __init__(
        self,
        function: Callable[[Item], Sequence[Result] | Generator[Result, None, None]],
        items: Iterator[Item],
        threads: int,
        lookahead: Lookahead,
        estimate_bytes: Callable[[Item], int] | None,
        get_result_bytes: Callable[[Result], int],
    ):
        super().__init__(threads)
        self._function, self._items, self._lookahead = function, items, lookahead
        self._estimate_bytes, self._get_result_bytes = estimate_bytes, get_result_bytes
        self._tasks: deque[_Task[Result]] = deque()
        self._items_lock = threading.Lock()  # Never waited for: other threads look for another job.
        self._is_exhausted = False
        self._estimated_bytes = self._buffered_bytes = self._paused_count = 0

    def iter_results(self) -> Iterator[Result]:
        pool, tasks = self.pool, self._tasks
        try:
            pool.add_queue(self)
            pool.is_started |= self._lookahead.is_eager
            while True:
                pool.wait_for_result(self)
                with pool.lock:
                    task = tasks[0]
                    results = [task.results.popleft()] if task.results else []
                    if is_finished := task.is_done and not task.results:
                        self._estimated_bytes -= tasks.popleft().nbytes
                    self._buffered_bytes -= results[0][1] if results else 0
                    pool.wake_for_job()
                if results:
                    yield results.pop()[0]
                    pool.is_started = True  # The first result has no delay, and may be the only one that is used.
                if is_finished and task.error is not None:
                    if isinstance(task.error, _EndOfItems):
                        return
                    raise task.error
        finally:
            pool.close_queue(self)
            for task in list(tasks):
                _close_generator(task.generator)
            if not self.running_count:
                tasks.clear()

    def has_result(self) -> bool:
        return bool(self._tasks) and (self._tasks[0].is_done or bool(self._tasks[0].results))

    def has_job(self) -> bool:
        if self._paused_count and self._find_resumable_task() is not None:
            return True
        if self._is_exhausted or self._items_lock.locked():
            return False
        count, lookahead = len(self._tasks), self._lookahead
        if count < lookahead.min_items:
            return True
        if count < lookahead.items:
            is_buffer_full = 0 < lookahead.buffered_bytes <= self._buffered_bytes
            return self._estimated_bytes < self.threads * lookahead.bytes_per_thread and not is_buffer_full
        return (
            count < lookahead.extended_items
            and self._estimated_bytes < self.threads * _EXTENDED_PREFETCH_BYTES_PER_THREAD
            and not self._tasks[0].is_done
        )

    def claim_job(self) -> Job:
        if self._paused_count and (task := self._find_resumable_task()) is not None:
            generator, task.generator = task.generator, None
            self._paused_count -= 1
            return partial(self._run_task, task, generator)
        self._items_lock.acquire()
        self._tasks.append(task := _Task())
        return partial(self._run_task, task, None)

    def _find_resumable_task(self) -> _Task[Result] | None:
        first = self._tasks[0]
        if first.generator is not None and len(first.results) < _FIRST_TASK_RESULTS:
            return first
        if self._buffered_bytes >= self._lookahead.buffered_bytes:
            return None
        return next((task for task in self._tasks if task.generator is not None and task is not first), None)

    def _run_task(self, task: _Task[Result], generator: Iterator[Result] | None) -> None:
        """Start the next item, or else advance `generator` by one result."""
        results: list[tuple[Result, int]] = []
        error = None
        try:
            if generator is None:
                if isinstance(output := self._function(self._fetch_item(task)), GeneratorType):
                    generator = output
                else:
                    results = [(result, 0) for result in output]
            if generator is not None:
                for result in generator:
                    results.append((result, self._get_result_bytes(result)))
                    break
                else:
                    generator = None
        except BaseException as task_error:
            if not isinstance(task_error, Exception) and not is_worker_thread():
                raise
            error, generator = task_error, None
        with self.pool.lock:
            task.results.extend(results)
            task.generator, task.error, task.is_done = generator, error, generator is None
            self._is_exhausted |= error is not None
            if generator is not None:
                self._buffered_bytes += results[0][1]
                self._paused_count += 1

    def _fetch_item(self, task: _Task[Result]) -> Item:
        """Return the next item, and release `_items_lock` unless there is none."""
        try:
            item = next(self._items)
        except StopIteration:
            raise _EndOfItems from None
        task.nbytes = 0 if self._estimate_bytes is None else self._estimate_bytes(item)
        with self.pool.lock:
            self._estimated_bytes += task.nbytes
            self._items_lock.release()
            self.pool.wake_for_job()
        return item


class _EndOfItems(Exception):
    """The error of the task after the last item."""
