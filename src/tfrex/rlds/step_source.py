"""The steps of RLDS episodes, as the rows of a Dataset."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from tfrex.codec.decode_errors import DecodeErrorHandler
from tfrex.codec.decoders import decode_block
from tfrex.codec.ordered_decode import decode_in_order
from tfrex.columns.types import Array
from tfrex.concurrency.locks import Lock
from tfrex.concurrency.progress import Progress, ProgressCallback
from tfrex.errors import SchemaError
from tfrex.records.block import BLOCK_BYTES
from tfrex.records.record_source import (
    BlockLoadTask,
    FingerprintPart,
    LayoutOptions,
    RecordSource,
    RowGroupLayout,
    plan_blocks,
)
from tfrex.rlds.column_spool import ColumnSpool
from tfrex.rlds.episode_reader import EpisodeReader
from tfrex.rlds.lazy_strings import expand_ranges
from tfrex.rlds.step_block import EpisodeBlock, StepBlock, StepReader, StepTable
from tfrex.rlds.step_counts import CountByReading, StepCounts, count_with_cache
from tfrex.rlds.step_schema import StepSchema

WINDOW_OVERLAP = 4  # A shuffle window of steps is replaced in this many parts.

_MAX_CONCURRENT_BYTES = 256 << 20  # Of the episodes that threads read at the same time.
_MAX_RECENT_BYTES = 64 << 20
_MAX_READERS = 64
_MAX_SMALL_BYTES = 1 << 20  # Of the mean episode without its frames. Larger ones are read whole, into windows.
_MAX_TABLE_BYTES = 128 << 20  # A larger table of all steps is built only if reading single steps is expensive.
_REFERENCE_BYTES = 128  # An estimate of the frame references of a step.


class StepSource(RecordSource[StepBlock]):
    """With the step index, the small features of an episode are read together, and each frame when it is needed.

    Once reading episodes for single steps has cost as much as reading them all, a table of all steps is built from the
    small features and the frame references. Compressed files are read an episode at a time.
    """

    shuffle_bytes = 192 << 20
    is_cheap_to_count = False

    def __init__(
        self, episodes: RecordSource, step_schema: StepSchema, max_bytes: int, error_handler: DecodeErrorHandler | None
    ):
        self.episodes, self._step_schema, self._max_bytes = episodes, step_schema, max_bytes
        self._error_handler = error_handler
        self.files, self.threads, self.concurrency = episodes.files, episodes.threads, episodes.concurrency
        self._split = StepReader(step_schema, max_bytes)
        self._reader = EpisodeReader(episodes, step_schema.stored_schema, step_schema)
        self._is_remote = any(file.is_remote for file in self.files)
        self._counts: StepCounts | None = None
        self._table: StepTable | None = None
        self._loaded_episode_count = 0
        self._recent: dict[int, StepBlock] = {}
        self._count_lock, self._cache_lock, self._table_lock = Lock(), Lock(), Lock()
        self._read_locks = [Lock() for _ in range(_MAX_READERS)]

    def __reduce__(self) -> tuple[object, ...]:
        return StepSource, (self.episodes, self._step_schema, self._max_bytes, self._error_handler)

    def count(self, at_most: int | None = None) -> int:
        total = int(self._get_counts(at_most).bounds[-1])
        return total if at_most is None else min(total, at_most)

    def plan_reads(self, multiple: int, max_rows: int) -> Generator[BlockLoadTask, None, None]:
        """Needs no step counts."""
        return plan_blocks(self.scan(), multiple, max_rows)

    def scan(self, on_progress: ProgressCallback | None = None) -> Generator[StepBlock, None, None]:
        """Local files that have a step index are read through it, so that unused frames are not read."""
        if not self._is_remote and self._reader.find_indexes() and self._can_read_features:
            tasks = self._plan_feature_reads(np.arange(self.episodes.count()))
        else:
            tasks = _plan_record_scan(self.episodes)
        with closing(decode_in_order(self._split, tasks, self.threads, error_handler=self._error_handler)) as parts:
            for part in parts:
                if on_progress is not None:
                    on_progress(part.result.nbytes)
                yield part.result
                del part

    def take(self, rows: Array) -> StepBlock:
        counts = self._get_counts(int(rows.max()) + 1)
        episodes = np.searchsorted(counts.bounds, rows, "right") - 1
        if (table := self._get_table(counts)) is None:
            block = self._take_from_episodes(counts, rows, episodes)
        else:
            before, after = rows - counts.bounds[episodes], counts.bounds[episodes + 1] - 1 - rows
            index = np.stack([rows, before, after, np.searchsorted(table.episode_indices, episodes)], axis=1)
            block = StepBlock(table, index)
        return block.prefetch_frames() if self._is_remote else block

    def get_sizes(self, rows: Array) -> Array:
        counts = self._get_counts(int(rows.max()) + 1)
        episodes = np.searchsorted(counts.bounds, rows, "right") - 1
        return counts.nbytes[episodes] // (counts.bounds[episodes + 1] - counts.bounds[episodes])

    def has_random_access(self) -> bool:
        return self._has_step_access and not self._is_remote

    def get_layout(self, options: LayoutOptions) -> RowGroupLayout:
        """A group is a run of small episodes, or else one episode, or a run of its steps if those can be read."""
        counts = self._get_counts(None)
        episodes = np.flatnonzero(np.diff(counts.bounds))
        splits_episodes = not options.is_version_1 and self._has_step_access
        sizes = counts.nbytes[episodes] if splits_episodes else self.episodes.get_sizes(episodes)
        firsts = _find_run_starts(sizes, options.group_bytes)
        bounds = np.append(counts.bounds[episodes[firsts]], counts.bounds[-1])
        nbytes, lanes = np.add.reduceat(counts.nbytes[episodes], firsts), np.arange(len(firsts))
        if splits_episodes:
            lengths = np.diff(bounds)
            run_counts = np.minimum(-(-nbytes // options.group_bytes), lengths)
            groups, runs = lanes.repeat(run_counts), expand_ranges(0 * run_counts, run_counts)
            bounds = np.append(bounds[groups] + lengths[groups] * runs // run_counts[groups], bounds[-1])
            nbytes, lanes = (nbytes // run_counts)[groups], np.arange(len(groups))
        else:
            has_lanes = not (options.is_version_1 and self.episodes.has_random_access())
            if has_lanes and (stored := self.episodes.get_layout(options)).order is None:
                lanes = stored.lanes[np.searchsorted(stored.bounds, episodes[firsts], "right") - 1]
        return RowGroupLayout(bounds, nbytes, lanes, overlap=1 if options.is_version_1 else WINDOW_OVERLAP)

    def get_fingerprint(self) -> list[FingerprintPart]:
        """The selected columns are included, since their sizes determine the shuffle windows."""
        counts = self._get_counts(None)
        steps = FingerprintPart("columns", f".steps({counts.bounds[-1]}, {counts.nbytes.sum()})")
        return [*self.episodes.get_fingerprint(), steps]

    def read_episodes(self, episodes: Array) -> list[StepBlock]:
        """Read the steps of the valid ones of `episodes` from their records, without the step index."""
        tasks = self._plan_episode_reads(self._reader.read_records, episodes, self.episodes.get_sizes(episodes))
        return [part.result for part in decode_in_order(self._split, tasks, 1, error_handler=self._error_handler)]

    def estimate_episode_bytes(self) -> int:
        """Return the mean stored size of an episode, without reading any."""
        return 1 + (self._reader.files.total_size or 0) // max(1, self._reader.files.count())

    def count_episode_steps(self, episodes: Array) -> Array:
        """Return the step count of each of `episodes`. Only their files are indexed."""
        counts = self._get_counts(0)
        with self._count_lock:
            return counts.count_episodes(episodes, self._error_handler and self._error_handler.report)

    def _get_counts(self, step_count: int | None) -> StepCounts:
        if self._counts is None or self._counts.needs_more_files(step_count):
            with self._count_lock:
                if step_count is None and self.episodes is self._reader.files and not self.is_one_pass:
                    self._reader.load_indexes(range(len(self.files)))  # This pass also counts the records.
                self._counts = self._counts or StepCounts(self._reader, self._step_schema, self._select_counter())
                self._counts.count_until(step_count, self._error_handler and self._error_handler.report)
        return self._counts

    def _select_counter(self) -> CountByReading | None:
        """The result of a transform is never cached, since nothing identifies the behaviour of a function."""
        if self._step_schema.transform is not None:
            return self._count_by_reading
        if self._error_handler is None:
            return None
        settings = self._step_schema.stored_schema.to_json(), self._max_bytes
        return partial(count_with_cache, self._reader, settings, self._count_by_reading)

    @cached_property
    def _can_read_features(self) -> bool:
        return self._reader.can_read_features(np.arange(self.episodes.count()))

    @cached_property
    def _has_step_access(self) -> bool:
        """Whether a step can be read without most of its episode. It is the same in any store."""
        episodes = np.arange(self.episodes.count())
        small_bytes = self._reader.count_small_bytes(self._reader.get_entries(episodes).features)
        return self._can_read_features and int(small_bytes.sum()) <= _MAX_SMALL_BYTES * len(episodes)

    def _count_by_reading(self, episodes: Array) -> tuple[Array, list[SchemaError]]:
        errors: list[SchemaError] = []
        handler = self._error_handler and DecodeErrorHandler(errors.append)
        keeps_table = len(episodes) == self.episodes.count() and self._has_step_access
        return self._read_all(episodes, handler, keeps_table), errors

    def _get_table(self, counts: StepCounts) -> StepTable | None:
        episode_count, step_count = len(counts.nbytes), int(counts.bounds[-1])
        if self._table is None and self._loaded_episode_count > episode_count and not counts.needs_more_files(None):
            with self._table_lock:
                self._loaded_episode_count, small_bytes = 0, int(counts.small_bytes.sum())
                is_small = small_bytes + _REFERENCE_BYTES * step_count <= _MAX_TABLE_BYTES
                is_step_expensive = small_bytes / episode_count > 4 * counts.nbytes.sum() / step_count
                is_useful = is_small or is_step_expensive or self._step_schema.transform is not None
                if self._table is None and is_useful and self._has_step_access:
                    self._read_all(np.flatnonzero(np.diff(counts.bounds)), None, keeps_table=True)
        return self._table

    def _read_all(self, episodes: Array, handler: DecodeErrorHandler | None, keeps_table: bool) -> Array:
        """Return the step counts of ascending `episodes`, which must include all valid ones if `keeps_table`."""
        spool, locations, nbytes = ColumnSpool(self._reader.files), [], 0
        step_counts = np.zeros(len(episodes), np.int64)
        parts = decode_in_order(self._split, self._plan_feature_reads(episodes), self.threads, error_handler=handler)
        with Progress("Reading episodes", None) as progress, closing(parts):
            for block, _, _ in parts:
                table = block.table
                step_counts[np.searchsorted(episodes, table.episode_indices)] = block.count_episode_rows()
                if keeps_table and len(block):
                    spool.append(
                        {"steps": table.steps, "episodes": table.episode_columns, "rows": table.episode_indices}
                    )
                    locations += table.locations
                    nbytes += table.nbytes
                progress.advance(table.nbytes)
        if locations:
            steps, episode_columns, indices = spool.finish().values()
            length = int(step_counts.sum())
            self._table = StepTable(steps, episode_columns, locations, length, nbytes, self._step_schema, indices)
        return step_counts

    def _plan_feature_reads(self, episodes: Array) -> Generator[BlockLoadTask, None, None]:
        return self._plan_episode_reads(self._reader.read_features, episodes, self._get_read_sizes(episodes))

    def _get_read_sizes(self, episodes: Array) -> Array:
        if not self._reader.can_read_features(episodes):
            return self.episodes.get_sizes(episodes)
        return self._reader.estimate_memory(self._reader.get_entries(episodes).features)

    @staticmethod
    def _plan_episode_reads(
        read: Callable[[Array], EpisodeBlock], episodes: Array, sizes: Array
    ) -> Generator[BlockLoadTask, None, None]:
        for low, high in pairwise([*_find_run_starts(sizes, BLOCK_BYTES).tolist(), len(episodes)]):
            yield BlockLoadTask(high - low, int(sizes[low:high].sum()), partial(read, episodes[low:high]))

    def _take_from_episodes(self, counts: StepCounts, rows: Array, row_episodes: Array) -> StepBlock:
        bounds, order = counts.bounds, np.argsort(rows, kind="stable")
        rows, row_episodes = rows[order], row_episodes[order]
        episodes, firsts, inverse = np.unique(row_episodes, return_index=True, return_inverse=True)
        lengths = bounds[episodes + 1] - bounds[episodes]
        if self._reader.can_read_features(episodes):
            sizes = 1 + counts.small_bytes[episodes] + _REFERENCE_BYTES * lengths
        else:
            sizes = self.episodes.get_sizes(episodes)
        starts, row_bounds = lengths.cumsum() - lengths, np.append(firsts, len(rows))
        positions = rows - bounds[row_episodes] + starts[inverse]  # Among the steps of `episodes`.
        parts = []
        for low, high in pairwise([*_find_run_starts(sizes, BLOCK_BYTES).tolist(), len(episodes)]):
            selected = positions[row_bounds[low] : row_bounds[high]] - starts[low]
            is_partial_episode = high - low == 1 and len(selected) < lengths[low]
            block = self._load_episodes(episodes[low:high], int(sizes[low:high].sum()), is_partial_episode)
            if not np.array_equal(block.count_episode_rows(), lengths[low:high]):
                reason = "an episode's step count changed after it was counted; a transform must be deterministic"
                raise SchemaError(reason, *block.table.locations[0])
            parts.append(block.take(selected).trim_table() if len(episodes) > 1 else block.take(selected))
        return parts[0].join(parts[1:]).take(np.argsort(order))

    def _load_episodes(self, episodes: Array, nbytes: int, should_cache: bool) -> StepBlock:
        """Threads that need the same episode share a lock, and so do those whose episodes are very large."""
        first = int(episodes[0])
        lock_count = min(_MAX_READERS, 1 << (max(1, _MAX_CONCURRENT_BYTES // nbytes).bit_length() - 1))
        with self._read_locks[first % lock_count]:
            block = self._recent.get(first) if len(episodes) == 1 else None
            if block is None:
                records: Any = self._reader.read_features(episodes)
                block = decode_block(self._split, records).get_result()
                self._loaded_episode_count += len(episodes)
            if should_cache:
                self._cache_block(first, block)
        return block

    def _cache_block(self, episode: int, block: StepBlock) -> None:
        with self._cache_lock:
            self._recent.pop(episode, None)
            self._recent[episode] = block
            while len(self._recent) > _MAX_READERS or (
                len(self._recent) > 2 and sum(cached.nbytes for cached in self._recent.values()) > _MAX_RECENT_BYTES
            ):
                del self._recent[next(iter(self._recent))]


def _plan_record_scan(episodes: RecordSource) -> Generator[BlockLoadTask, None, None]:
    start = 0
    with closing(plan_blocks(episodes.scan(), 1, 1 << 16)) as tasks:
        for task in tasks:
            yield task._replace(load=partial(EpisodeBlock, task.load(), np.arange(start, start + task.rows)))
            start += task.rows
            del task


def _find_run_starts(sizes: Array, nbytes: int) -> Array:
    """Return the indices that split items into runs of about `nbytes`. An item of that size starts a run."""
    is_first = (np.diff((sizes.cumsum() - sizes) // nbytes, prepend=-1) > 0) | (sizes >= nbytes)
    return np.flatnonzero(is_first)
