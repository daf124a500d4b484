"""One rank's endless, shuffled sequence of steps, which needs no step counts to start."""

from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

import numpy as np

from tfrex.columns.types import Array
from tfrex.concurrency.locks import Lock
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.loader.schedule import Shard
from tfrex.loader.window_overlap import WindowOverlap
from tfrex.records.permutation import derive_key, get_permutation
from tfrex.records.record_source import FingerprintPart, LayoutOptions, RecordSource, RowGroupLayout
from tfrex.rlds.lazy_strings import iter_runs
from tfrex.rlds.step_block import BEFORE, EPISODE_ROW, StepBlock
from tfrex.rlds.step_source import WINDOW_OVERLAP, StepSource

STREAM_LENGTH = 1 << 44

_MIN_EPISODES_PER_RANK = 8  # With fewer, the ranks' shares would differ too much, so they divide each episode.
_ASSUMED_EPISODE_STEPS = 128  # Only the size of a thread's task depends on it.

_Value = TypeVar("_Value")


class StepStream(RecordSource[StepBlock]):
    """The rank cycles through its own episodes, in a new order each time. Rows should be requested in order.

    The rows before a window are counted as they are read, or with the step index if `is_resumed`.
    """

    def __init__(self, steps: StepSource, shard: Shard, key: int, window_bytes: int, is_resumed: bool):
        self._steps, self._shard, self._key, self._needs_seek = steps, shard, derive_key(key, shard.rank), is_resumed
        self.files, self.threads, self.concurrency = steps.files, steps.threads, steps.concurrency
        episodes = get_permutation(steps.episodes.count(), key)
        self._divides_episodes = len(episodes) < _MIN_EPISODES_PER_RANK * shard.world_size
        self._episodes = episodes if self._divides_episodes else episodes[shard.rank :: shard.world_size]
        self._episode_bytes = steps.estimate_episode_bytes()
        self._slot_episodes = max(1, window_bytes // (WINDOW_OVERLAP * self._episode_bytes))
        self._overlap = WindowOverlap(max(1, -(-len(self._episodes) // self._slot_episodes)), WINDOW_OVERLAP)
        self._bounds = [0]  # Of the segments of all cycles so far.
        self._slots: dict[tuple[int, int], list[StepBlock]] = {}
        self._segments: dict[int, StepBlock | None] = {}
        self._lock = Lock()

    def count(self, at_most: int | None = None) -> int:
        return STREAM_LENGTH if at_most is None else min(at_most, STREAM_LENGTH)

    def take(self, rows: Array) -> StepBlock:
        with self._lock:
            while self._needs_seek and self._bounds[-1] <= rows[0]:
                self._append_segment(self._count_segment_rows(len(self._bounds) - 1))
            self._needs_seek = False
            while self._bounds[-1] <= rows[-1]:
                self._append_segment(len(self._get_segment(len(self._bounds) - 1) or ()))
            first_segment = bisect_right(self._bounds, rows[0]) - 1
            segments = first_segment + np.searchsorted(self._bounds[first_segment:], rows, "right") - 1
            first, *others = [
                block.take(rows[run] - self._bounds[segment])
                for segment, run in iter_runs(segments)
                if (block := self._get_segment(segment)) is not None
            ]
        return first.join(others)

    def take_one(self, row: int) -> StepBlock:
        """Return a random step as the replacement of an undecodable one, without reading the rows before `row`."""
        for episode in np.roll(self._episodes, -row % len(self._episodes)).tolist():
            for block in filter(len, self._read_episodes(np.array([episode]))):
                return block.take(np.array([row // len(self._episodes) % len(block)]))
        raise self._create_empty_error()

    def get_sizes(self, rows: Array) -> Array:
        return np.full(len(rows), 1 + self._episode_bytes // _ASSUMED_EPISODE_STEPS)

    def has_random_access(self) -> bool:
        return True

    def get_layout(self, options: LayoutOptions) -> RowGroupLayout:
        raise TypeError("a stream of steps is already shuffled, and has no row groups")

    def get_fingerprint(self) -> list[FingerprintPart]:
        return self._steps.episodes.get_fingerprint()

    def _append_segment(self, row_count: int) -> None:
        self._bounds.append(self._bounds[-1] + row_count)
        if not self._bounds[-1] and len(self._bounds) > self._overlap.segment_count:
            raise self._create_empty_error()

    def _create_empty_error(self) -> ValueError:
        rank, world_size = self._shard
        return ValueError(f"rank {rank} of {world_size} gets no step of a dataset, so it cannot fill num_batches")

    def _get_slot_episodes(self, cycle: int, slot: int) -> Array:
        order = _get_cycle_order(len(self._episodes), derive_key(self._key, cycle))
        return self._episodes[order[slot * self._slot_episodes : (slot + 1) * self._slot_episodes]]

    def _count_segment_rows(self, index: int) -> int:
        (cycle, segment), (rank, world_size) = divmod(index, self._overlap.segment_count), self._shard
        slot_sizes = []
        for slot in self._overlap.get_slots(segment):
            counts = self._steps.count_episode_steps(episodes := self._get_slot_episodes(cycle, slot))
            if self._divides_episodes:
                counts = (counts - (rank - episodes) % world_size + world_size - 1) // world_size
            slot_sizes.append(counts.sum())
        return len(self._overlap.select_rows(segment, np.array(slot_sizes)))

    def _get_segment(self, index: int) -> StepBlock | None:
        return _get_cached(self._segments, index, 2, lambda: self._load_segment(index))

    def _load_segment(self, index: int) -> StepBlock | None:
        cycle, segment = divmod(index, self._overlap.segment_count)
        slots = [self._get_slot(cycle, slot) for slot in self._overlap.get_slots(segment)]
        rows = self._overlap.select_rows(segment, np.array([sum(map(len, blocks)) for blocks in slots]))
        if not len(rows):
            return None
        first, *others = [block for blocks in slots for block in blocks if len(block)]
        return first.join(others).take(rows[get_permutation(len(rows), derive_key(self._key, "segment", index))])

    def _get_slot(self, cycle: int, slot: int) -> list[StepBlock]:
        def load_slot() -> list[StepBlock]:
            episodes, threads = self._get_slot_episodes(cycle, slot), max(self.threads, self.concurrency)
            parts = np.array_split(episodes, max(1, min(threads, len(episodes))))
            results = ordered_map(self._read_episodes, filter(len, parts), threads, is_eager=True)
            return [block for blocks in results for block in blocks]

        return _get_cached(self._slots, (cycle, slot), WINDOW_OVERLAP, load_slot)

    def _read_episodes(self, episodes: Array) -> list[StepBlock]:
        blocks, (rank, world_size) = self._steps.read_episodes(episodes), self._shard
        for position, block in enumerate(blocks if self._divides_episodes else ()):
            owners = (block.table.episode_indices[block.index[:, EPISODE_ROW]] + block.index[:, BEFORE]) % world_size
            blocks[position] = block.take(np.flatnonzero(owners == rank))
        return blocks


_get_cycle_order = lru_cache(maxsize=64)(get_permutation)
_Key = TypeVar("_Key")


def _get_cached(cache: dict[_Key, _Value], key: _Key, max_size: int, load: Callable[[], _Value]) -> _Value:
    """Return `cache[key]`. Before loading a missing value, evict the oldest if `cache` has `max_size` entries."""
    if key not in cache:
        if len(cache) >= max_size:
            del cache[next(iter(cache))]
        cache[key] = load()
    return cache[key]
