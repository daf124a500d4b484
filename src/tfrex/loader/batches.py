"""Produce one rank's batches from a position."""

import copy
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from functools import lru_cache, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from tfrex.columns.types import take_rows
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.concurrency.thread_budget import resolve_thread_count
from tfrex.dataset.dataset import Dataset
from tfrex.errors import TFRecordError
from tfrex.loader.cursor import BatchReader, Cursor, PrefetchTask
from tfrex.loader.mixing import Mix, as_row_source
from tfrex.loader.ranges import RangeList
from tfrex.loader.replacement import ReplacedBatch, deliver_batch, take_batch_rows
from tfrex.loader.schedule import Schedule, Shard, find_undelivered, validate_division
from tfrex.loader.state import EpochOrder, LoaderSettings, Position, StateSerializer
from tfrex.loader.window_shuffle import WindowOptions
from tfrex.records.permutation import derive_key
from tfrex.records.shard_writer import parse_size

if TYPE_CHECKING:
    from tfrex.image.stage import ImageStage

# Takes a batch and a seed that depends only on the batch's position. It runs in the worker threads.
Postprocess: TypeAlias = Callable[[object, int], object]
# The batches that precede the first error of a task, and that error.
TaskResult: TypeAlias = tuple[list[object], Exception | None]
_FinishBatch: TypeAlias = Callable[[object, int], object]  # Takes a batch and its index.

_MAX_TASK_ROWS = 1 << 15
_MAX_TASK_BATCHES = 1024
_MAX_SLOW_TASK_BATCHES = 4  # Small tasks spread a slow transform over all threads.

_find_undelivered_cached = lru_cache(maxsize=4)(find_undelivered)


class Task(NamedTuple):
    """Work for one thread. `byte_count` estimates the memory that its result takes."""

    run: Callable[[], TaskResult]
    byte_count: int


class BatchProducer:
    """The batches of a Dataset or a mix, as a pure function of a position and a shard.

    One pool of threads loads the shuffle windows of all datasets, decodes and postprocesses.
    """

    def __init__(
        self,
        dataset: Dataset | Mix,
        *,
        batch_size: int,
        shuffle: bool,
        seed: int,
        remainder: str,
        shuffle_bytes: int | str | None,
        threads: int | None,
        image_stage: "ImageStage | None",
    ):
        self._source = as_row_source(dataset).prepare_decoding(image_stage, derive_key("images", seed))
        self.schema = self._source.schema
        self._row_limit: int | None = None
        validate_division(len(self._source), batch_size, Shard(0, 1), remainder)
        records = [dataset.records for dataset, _ in self._source.list_datasets()]
        default_bytes = max(item.shuffle_bytes for item in records)
        window_bytes = default_bytes if shuffle_bytes is None else parse_size(shuffle_bytes)
        self._settings = LoaderSettings(batch_size, shuffle, seed, remainder, window_bytes)
        self._serializer = StateSerializer(self._source, self._settings)
        self._shuffle_key = derive_key("loader", seed) if shuffle else None
        default_threads = max(max(item.threads, item.concurrency) for item in records)
        self._threads = default_threads if threads is None else resolve_thread_count(threads)

    def limit_rows(self, row_count: int) -> "BatchProducer":
        """Return a producer whose epochs end after `row_count` rows, so that it prefetches no later ones."""
        producer = copy.copy(self)
        producer._row_limit = row_count
        return producer

    def count_batches(self, position: Position, shard: Shard) -> int:
        """Return the number of batches from `position` to the end of its epoch. It is the same on every rank."""
        return self._divide_epoch(position, shard)[1].batch_count - position.batch

    def save_state(self, position: Position, shard: Shard) -> dict[str, object]:
        return self._serializer.save_state(position, shard.world_size)

    def load_state(self, state: Mapping[str, object], shard: Shard) -> Position:
        """Return the position of `state`, which may have been saved with another world size or batch size."""
        return self._serializer.load_state(state, shard.world_size)

    def iter_batches(
        self,
        position: Position,
        shard: Shard,
        postprocess: Postprocess,
        count_replacements: Callable[[int], None],
        *,
        is_postprocess_slow: bool,
    ) -> Generator[object, None, None]:
        """Yield the batches from `position` to the end of its epoch. After `n`, the position is `advance(n)`."""
        undelivered, schedule = self._divide_epoch(position, shard)
        base = position.epoch * len(self._source)
        ranges = [
            range(base + item.start, base + item.stop) for item in schedule.get_positions(undelivered, position.batch)
        ]
        order = self._serializer.get_order(position)
        cursor = self._source.open_cursor(ranges, self._shuffle_key, iter(self._allocate_windows(order)))

        def finish_batch(batch: object, index: int) -> object:
            seed = self._derive_batch_seed(position, shard, index)
            if not isinstance(batch, ReplacedBatch):
                return postprocess(_mark_padding(batch, schedule, index), seed)
            rows, reports = _mark_padding(batch.batch, schedule, index), batch.reports
            if schedule.remainder == "pad":
                reports = reports[rows["_valid"]]  # Padding rows, which come last, are not reported.
                rows["_valid"][: len(reports)] &= ~reports.astype(bool)
            elif index >= schedule.row_count:
                reports = reports[:0]
            return ReplacedBatch(postprocess(rows, seed), reports)

        max_batches = get_max_task_batches(is_postprocess_slow)
        tasks = self._plan_tasks(cursor, schedule, position.batch, max_batches, finish_batch)
        return self._run_tasks(tasks, order, count_replacements)

    def _derive_batch_seed(self, position: Position, shard: Shard, index: int) -> int:
        earlier_batches = sum(phase.batch_count for phase in position.phases)
        return derive_key("transform", self._settings.seed, position.epoch, shard.rank, earlier_batches + index)

    def _run_tasks(
        self, tasks: Generator[Task, None, None], order: EpochOrder, count_replacements: Callable[[int], None]
    ) -> Generator[object, None, None]:
        # Prefetch tasks take about half of the queue.
        queue_size = (self._threads + 2) * (2 if self._settings.shuffle and any(order.is_windowed) else 1)
        results = ordered_map(lambda task: task.run(), tasks, self._threads, lambda task: task.byte_count, queue_size)
        with closing(results):
            for batches, error in results:
                while batches:
                    yield deliver_batch(batches.pop(0), count_replacements)
                if error is not None:
                    raise error

    def _divide_epoch(self, position: Position, shard: Shard) -> tuple[RangeList, Schedule]:
        batch_size, remainder = self._settings.batch_size, self._settings.remainder
        validate_division(len(self._source), batch_size, shard, remainder)
        undelivered = _find_undelivered_cached(len(self._source), position.phases, remainder)
        if self._row_limit is not None:
            undelivered = RangeList(undelivered.get_slice(0, self._row_limit))
        return undelivered, Schedule.create(len(undelivered), batch_size, shard, remainder)

    def _allocate_windows(self, order: EpochOrder) -> list[WindowOptions | None]:
        """Divide `shuffle_bytes` among the datasets that have windows: by weight, or equally in order version 1."""
        shares = [
            is_windowed * (1 if order.version == 1 else fraction)
            for (_, fraction), is_windowed in zip(self._source.list_datasets(), order.is_windowed, strict=True)
        ]
        total_bytes, total_share = self._settings.shuffle_bytes, sum(shares)
        return [
            WindowOptions(order.version, max(1, total_bytes * share // total_share), total_bytes) if share else None
            for share in shares
        ]

    def _plan_tasks(
        self, cursor: Cursor, schedule: Schedule, batch: int, max_batches: int, finish_batch: _FinishBatch
    ) -> Generator[Task, None, None]:
        """Yield the tasks from `batch` on. The first has one batch, and later ones grow to the source's limits."""
        source = self._source
        max_batches = max(1, min(max_batches, min(source.max_task_rows, _MAX_TASK_ROWS) // schedule.batch_size))
        batch_count = 1
        while batch < schedule.batch_count:
            batch_count = min(batch_count, schedule.batch_count - batch)
            start = schedule.get_batch_start(batch)
            row_count = schedule.get_batch_start(batch + batch_count) - start
            byte_count = cursor.estimate_bytes(row_count)
            fitting_count = max(1, batch_count * source.max_task_bytes // max(1, byte_count))
            if 2 * fitting_count <= batch_count:
                batch_count = fitting_count
                continue
            bounds = [schedule.get_batch_start(index) - start for index in range(batch, batch + batch_count + 1)]
            prefetch_tasks: list[PrefetchTask] = []
            read_batch = cursor.select_rows(row_count, prefetch_tasks)
            while prefetch_tasks:
                yield create_prefetch_task(prefetch_tasks.pop(0))
            byte_count = max(byte_count, row_count * source.decoded_row_bytes)
            yield Task(partial(_run_batch_task, read_batch, batch, bounds, finish_batch), byte_count)
            del read_batch
            batch, batch_count = batch + batch_count, min(4 * batch_count, fitting_count, max_batches)


def get_max_task_batches(is_postprocess_slow: bool) -> int:
    return _MAX_SLOW_TASK_BATCHES if is_postprocess_slow else _MAX_TASK_BATCHES


def create_prefetch_task(prefetch: PrefetchTask) -> Task:
    return Task(partial(_run_prefetch_task, prefetch), 0)


def _run_prefetch_task(prefetch: PrefetchTask) -> TaskResult:
    prefetch()
    return [], None


def _run_batch_task(
    read_batch: BatchReader, first_batch: int, bounds: list[int], finish_batch: _FinishBatch
) -> TaskResult:
    """Read the batches between `bounds` in one call, or one at a time if that fails, to deliver the valid ones."""
    batches: list[object] = []
    try:
        try:
            combined = read_batch(0, bounds[-1]) if len(bounds) > 2 else None
        except TFRecordError:
            combined = None
        for index, (start, stop) in enumerate(pairwise(bounds), first_batch):
            batch = read_batch(start, stop) if combined is None else take_batch_rows(combined, slice(start, stop))
            batches.append(finish_batch(batch, index))
    except Exception as error:
        return batches, error
    return batches, None


def _mark_padding(batch: object, schedule: Schedule, index: int) -> Any:
    """Add the `_valid` mask for `remainder="pad"`, or else remove the padding row of an empty batch."""
    if schedule.remainder == "pad":
        batch = batch if isinstance(batch, dict) else {"payload": batch}
        batch["_valid"] = np.arange(schedule.batch_size) < schedule.row_count - index * schedule.batch_size
    elif index >= schedule.row_count:
        return take_rows(batch, slice(0, 0))
    return batch
