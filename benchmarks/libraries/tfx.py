"""tfx-bsl's coders, on one thread or on all cores."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from benchmarks.process import CORE_COUNT

SETTINGS = {"threads": sorted({1, CORE_COUNT}, reverse=True), "batch": ["small", "large"]}


def get_batch_size(base_size: int, batch: str) -> int:
    return base_size // 4 if batch == "small" else base_size * 2


def map_in_threads(function: Callable, items: Iterable, threads: int) -> Iterator:
    """Map in order, with few items in flight: `Executor.map` would submit, and hold in memory, all of them at once."""
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        pending = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
