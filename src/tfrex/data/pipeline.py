"""A re-iterable sequence of elements, with the transformations of `tf.data.Dataset`.

Records are plain bytes inside a pipeline, and become tensors only when user code receives them singly.
"""

import itertools
import operator
import os
import random
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Any, TypeAlias

from tfrex.api import read_records
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.concurrency.thread_budget import resolve_thread_count
from tfrex.data.elements import stack_elements, to_arrays, to_tensors
from tfrex.errors import create_tensorflow_getattr

AUTOTUNE = -1

_Elements: TypeAlias = Generator[Any, None, None]
_Path: TypeAlias = str | bytes | os.PathLike[str]

_raise_missing_attribute = create_tensorflow_getattr("tfrex.data.Dataset")


class _PipelineType(type):
    def __getattr__(cls, name: str) -> object:
        return _raise_missing_attribute(name)


class Pipeline(metaclass=_PipelineType):
    """Each method returns a new pipeline. Elements stay in order, so every value of `deterministic` is satisfied."""

    def __init__(self, create_elements: Callable[[], _Elements]):
        self._create_elements = create_elements

    def __getattr__(self, name: str) -> object:
        return _raise_missing_attribute(name)

    def __iter__(self) -> Iterator[Any]:
        return _map_elements(to_tensors, self._create_elements())

    def as_numpy_iterator(self) -> Iterator[Any]:
        return _NumpyIterator(self._create_elements())

    def take(self, count: int, name: str | None = None) -> "Pipeline":
        return self._slice(0, None if operator.index(count) < 0 else count, 1)

    def skip(self, count: int, name: str | None = None) -> "Pipeline":
        return self.take(0) if operator.index(count) < 0 else self._slice(count, None, 1)

    def shard(self, num_shards: int, index: int, name: str | None = None) -> "Pipeline":
        if not 0 <= index < num_shards:
            raise ValueError(f"shard needs 0 <= index < num_shards, found num_shards={num_shards} and index={index}")
        return self._slice(index, None, num_shards)

    def map(
        self,
        map_func: Callable[..., object],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> "Pipeline":
        threads = _resolve_parallelism("num_parallel_calls", num_parallel_calls)
        return self._apply(lambda items: ordered_map(lambda item: to_tensors(_call(map_func, item)), items, threads))

    def filter(self, predicate: Callable[..., object], name: str | None = None) -> "Pipeline":
        return self._apply(lambda items: (item for item in items if _call(predicate, item)))

    def shuffle(
        self, buffer_size: int, seed: int | None = None, reshuffle_each_iteration: bool = True, name: str | None = None
    ) -> "Pipeline":
        _check_positive("buffer_size", buffer_size)
        first_seed = random.Random(None if seed is None else operator.index(seed)).getrandbits(64)
        seeds = itertools.count(first_seed, int(reshuffle_each_iteration))
        return self._apply(lambda items: _shuffle(items, buffer_size, random.Random(next(seeds))))

    def repeat(self, count: int | None = None, name: str | None = None) -> "Pipeline":
        def create_elements() -> _Elements:
            for _ in itertools.count() if count is None or count < 0 else range(count):
                is_empty = True
                with closing(self._create_elements()) as items:
                    for item in items:
                        is_empty = False
                        yield item
                if is_empty:
                    return

        return Pipeline(create_elements)

    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
    ) -> "Pipeline":
        _check_positive("batch_size", batch_size)
        threads = _resolve_parallelism("num_parallel_calls", num_parallel_calls)

        def iter_groups(items: _Elements) -> Iterator[list[object]]:
            while len(group := list(itertools.islice(items, batch_size))) >= (batch_size if drop_remainder else 1):
                yield group

        return self._apply(lambda items: ordered_map(stack_elements, iter_groups(items), threads))

    def prefetch(self, buffer_size: int, name: str | None = None) -> "Pipeline":
        if buffer_size == 0:
            return self
        ahead, threads = _resolve_parallelism("buffer_size", buffer_size) + 1, max(2, resolve_thread_count(None))
        return self._apply(lambda items: ordered_map(lambda item: item, items, threads, ahead=ahead))

    def _slice(self, start: int, stop: int | None, step: int) -> "Pipeline":
        return self._apply(lambda items: itertools.islice(items, start, stop, step))

    def _apply(self, transform: Callable[[_Elements], Iterable[object]]) -> "Pipeline":
        def create_elements() -> _Elements:
            with closing(self._create_elements()) as items:
                yield from transform(items)

        return Pipeline(create_elements)


class TFRecordDataset(Pipeline):
    """The records of `filenames`, file by file, or interleaved from `num_parallel_reads` files as in TensorFlow.

    The compression of each file is detected, and reads are sized automatically, so `compression_type` and
    `buffer_size` are only validated.
    """

    def __init__(
        self,
        filenames: _Path | Iterable[_Path],
        compression_type: str | None = None,
        buffer_size: int | None = None,
        num_parallel_reads: int | None = None,
        name: str | None = None,
    ):
        if compression_type not in (None, "", "GZIP", "ZLIB"):
            raise ValueError(f'compression_type must be "GZIP", "ZLIB", "" or None, found {compression_type!r}')
        if buffer_size is not None and buffer_size < 0:
            raise ValueError(f"buffer_size must not be negative, found {buffer_size}")
        names: Any = filenames.ravel().tolist() if hasattr(filenames, "ravel") else filenames
        paths = list(map(os.fsdecode, [names] if isinstance(names, str | bytes | os.PathLike) else names))
        is_sequential = num_parallel_reads == AUTOTUNE
        cycle_length = 1 if is_sequential else _resolve_parallelism("num_parallel_reads", num_parallel_reads)
        super().__init__(lambda: _interleave_files(paths, cycle_length))


class _NumpyIterator:
    """An iterator that also has TensorFlow's `next()` method."""

    def __init__(self, elements: _Elements):
        self._elements = elements

    def __iter__(self) -> "_NumpyIterator":
        return self

    def __next__(self) -> Any:
        return to_arrays(next(self._elements))

    next = __next__


def _interleave_files(paths: list[str], cycle_length: int) -> _Elements:
    """Yield one record from each of `cycle_length` files in turn. An exhausted file gives its slot to the next."""
    # As in TensorFlow, any subset of a shard set can be named, and a file that is named twice is read twice.
    files = (read_records(path, partial=True) for path in paths)
    if cycle_length == 1:
        for records in files:
            yield from records
        return
    cycle = deque(itertools.islice(files, cycle_length))
    while cycle:
        if (record := next(cycle[0], None)) is None:
            cycle.popleft()
            cycle.extend(itertools.islice(files, 1))
        else:
            cycle.rotate(-1)
            yield record


def _map_elements(function: Callable[[object], object], elements: _Elements) -> _Elements:
    with closing(elements):
        yield from map(function, elements)


def _call(function: Callable[..., object], element: object) -> object:
    """Call `function` with `element`, or with its items if it is a plain tuple."""
    return function(*element) if type(element) is tuple else function(to_tensors(element))


def _shuffle(items: _Elements, buffer_size: int, rng: random.Random) -> _Elements:
    buffer = list(itertools.islice(items, buffer_size))
    for item in items:
        index = int(rng.random() * len(buffer))
        yield buffer[index]
        buffer[index] = item
    rng.shuffle(buffer)
    yield from buffer


def _resolve_parallelism(name: str, value: int | None) -> int:
    if value is None or value == AUTOTUNE:
        return 1 if value is None else resolve_thread_count(None)
    _check_positive(name, value)
    return int(value)


def _check_positive(name: str, value: int) -> None:
    if operator.index(value) < 1:
        raise ValueError(f"{name} must be at least 1, found {value}")
