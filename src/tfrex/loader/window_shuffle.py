"""Shuffle data that is slow to read at random: order its row groups, cut them into windows, and permute each window.

Saved states depend on these orders. A change needs a new order version, and the old version must keep working.
"""

from collections.abc import Generator, Iterable
from typing import NamedTuple

import numpy as np

from tfrex.columns.types import Array
from tfrex.concurrency.locks import Lock
from tfrex.loader.cursor import PrefetchTask, RowSequence, Segment
from tfrex.loader.window_overlap import WindowOverlap
from tfrex.records.block import Block
from tfrex.records.permutation import derive_key, get_permutation, hash_integers, permute
from tfrex.records.record_source import LayoutOptions, RecordSource, RowGroupLayout

_STRATUM_COUNT = 64
_MAX_GROUP_BYTES = 1 << 20
_GOLDEN_RATIO_16_BITS = 40503  # The multiples of this, modulo 2 ** 16, are evenly spread over any run of them.


class WindowOptions(NamedTuple):
    """`window_bytes` is one Dataset's share of the Loader's `shuffle_bytes`."""

    order_version: int
    window_bytes: int
    shuffle_bytes: int


class WindowShuffle:
    def __init__(self, records: RecordSource, options: WindowOptions):
        self._records, self._options = records, options
        self._layout = records.get_layout(LayoutOptions(_MAX_GROUP_BYTES, is_version_1=options.order_version == 1))
        group_bytes = _choose_group_bytes(int(self._layout.nbytes.sum()), options)
        if options.order_version > 1 and group_bytes < _MAX_GROUP_BYTES:
            self._layout = records.get_layout(LayoutOptions(group_bytes))

    def iter_segments(self, ranges: Iterable[range], base: int, key: int) -> Generator[Segment, None, None]:
        """Yield the segments for `ranges` of the epoch that starts at position `base` and is shuffled with `key`."""
        layout = self._layout
        groups = (_order_groups_version_1 if self._options.order_version == 1 else _order_groups)(layout.lanes, key)
        slot_bounds = _cut_windows(layout.nbytes[groups], max(1, self._options.window_bytes // layout.overlap))
        slot_sizes = np.add.reduceat(np.diff(layout.bounds)[groups], slot_bounds[:-1])
        overlap = WindowOverlap(len(slot_sizes), layout.overlap)
        row_bounds = np.append(0, overlap.count_rows(slot_sizes).cumsum())
        loaders: dict[int, _GroupLoader] = {}
        index = -1
        for positions in ranges:
            start = positions.start
            while start < positions.stop:
                if start >= row_bounds[index + 1]:
                    index = int(np.searchsorted(row_bounds, start, "right")) - 1
                    window_start, window_stop = row_bounds[index : index + 2].tolist()
                    slots = overlap.get_slots(index)
                    loaders = {
                        group: loaders.get(group) or _GroupLoader(self._records, layout, group)
                        for group in groups[slot_bounds[slots.start] : slot_bounds[slots.stop]].tolist()
                    }
                    rows = overlap.select_rows(index, slot_sizes[slots]) if layout.overlap > 1 else None
                    window = _Window(layout, loaders, rows, derive_key(key, index))
                stop = min(positions.stop, window_stop)
                yield Segment(window, start - window_start, stop - window_start, base + start)
                start = stop


class _GroupLoader:
    """Loads one row group, once, in the first thread that asks for it."""

    def __init__(self, records: RecordSource, layout: RowGroupLayout, group: int):
        self._records, self._layout, self._group = records, layout, group
        self._lock = Lock()
        self._result: Block | Exception | None = None
        self.is_scheduled = False  # Whether an earlier window has this group.

    def load(self) -> None:
        with self._lock:
            if self._result is None:
                try:
                    self._result = self._records.take(self._layout.rows(self._group)).raise_if_failed()
                except Exception as error:
                    self._result = error

    def get_block(self) -> Block:
        self.load()
        if isinstance(self._result, Exception):
            raise self._result
        assert self._result is not None
        return self._result


class _Window(RowSequence):
    """The rows of the groups in `loaders`, or only `rows` of those, in the permutation given by `key`."""

    def __init__(self, layout: RowGroupLayout, loaders: dict[int, _GroupLoader], rows: Array | None, key: int):
        groups, self._loaders, self._rows = np.array(list(loaders)), list(loaders.values()), rows
        self._byte_count = int(layout.nbytes[groups].sum())
        self._row_count = int((layout.bounds[groups + 1] - layout.bounds[groups]).sum())
        self._layout, self._groups, self._key = layout, groups, key
        load_order = _order_loads(groups, layout.lanes[groups]).tolist()
        self._load_order = [index for index in load_order if not self._loaders[index].is_scheduled]
        for loader in self._loaders:
            loader.is_scheduled = True
        self._scheduled_count = 0
        self._lock = Lock()
        self._block: Block | None = None

    def schedule_prefetch(self, fraction: float) -> list[PrefetchTask]:
        indices = self._load_order[self._scheduled_count : int(fraction * len(self._load_order))]
        self._scheduled_count += len(indices)
        return [self._loaders[index].load for index in indices]

    def estimate_bytes(self, start: int, stop: int) -> int:
        return self._byte_count * (stop - start) // self._row_count

    def get_row_indices(self, offsets: Array) -> Array:
        rows = np.concatenate([self._layout.rows(group) for group in self._groups.tolist()])
        return rows[self._permute_offsets(offsets)]

    def take_rows(self, offsets: Array) -> Block:
        with self._lock:
            if self._block is None:
                first, *others = [loader.get_block() for loader in self._loaders]
                self._block, self._loaders = first.join(others), []
        return self._block.take(self._permute_offsets(offsets))

    def _permute_offsets(self, offsets: Array) -> Array:
        if self._rows is None:
            return permute(offsets, self._row_count, self._key)
        return self._rows[permute(offsets, len(self._rows), self._key)]


def _order_loads(groups: Array, lanes: Array) -> Array:
    """Return indices of `groups` that read each lane forwards, alternating lanes so that threads do not share one."""
    stored_order = np.argsort(groups)
    lanes = lanes[stored_order]
    return stored_order[np.argsort(np.arange(len(lanes)) - np.searchsorted(lanes, lanes), kind="stable")]


def _choose_group_bytes(total_bytes: int, options: WindowOptions) -> int:
    """Return a size at which a window holds a group of each stratum, unless that takes too many reads."""
    preferred_bytes = max(options.shuffle_bytes // _STRATUM_COUNT, total_bytes >> 10, 1 << 10)
    max_bytes = max(options.window_bytes, total_bytes >> 20, 64 << 10)
    return min(preferred_bytes, max_bytes, _MAX_GROUP_BYTES)


def _cut_windows(group_bytes: Array, window_bytes: int) -> Array:
    """Return the group indices that bound windows of equal size, of at most `window_bytes` plus one group."""
    ends = group_bytes.cumsum().astype(object)  # The product below can exceed 64 bits.
    window_count = -(-ends[-1] // window_bytes)
    windows = -(-ends * window_count // ends[-1])
    return np.flatnonzero(np.diff(windows, prepend=-1, append=-1))


def _order_groups(lanes: Array, key: int) -> Array:
    """Return an order of the groups in which every range is a sample of the whole data.

    The stored order is cut into equal strata, which are interleaved. Each stratum reads its lanes in random order,
    and each lane sequentially. It starts at a random group and wraps around, so that at any time the strata are at
    different depths of their files. That costs at most two seeks into a compressed file for each stratum.
    """
    group_count = len(lanes)
    stratum_count = min(_STRATUM_COUNT, group_count)
    indices = np.arange(group_count)
    strata = indices * stratum_count // group_count
    _, starts, lengths = np.unique(strata, return_index=True, return_counts=True)
    groups = np.lexsort((indices, hash_integers(lanes, derive_key(key, "lanes")), strata))

    # Strata that start at a similar depth of a lane get consecutive terms of a low-discrepancy sequence.
    lane_starts, lane_stops = (np.searchsorted(lanes, lanes[groups[starts]], side) for side in ("left", "right"))
    depths = 8 * (groups[starts] - lane_starts) // (lane_stops - lane_starts)
    terms = np.argsort(np.lexsort((hash_integers(np.arange(stratum_count), derive_key(key, "strata")), depths)))
    rotations = (terms * _GOLDEN_RATIO_16_BITS + key % (1 << 16)) % (1 << 16) * lengths >> 16

    steps = (indices - (starts + rotations)[strata]) % lengths[strata]
    return groups[np.argsort(_compute_progress(steps, lengths[strata], key), kind="stable")]


def _order_groups_version_1(lanes: Array, key: int) -> Array:
    """Return the order of release 0.1: up to 64 lanes are interleaved at a time, each from its start."""
    _, starts, lane_indices, lengths = np.unique(lanes, return_index=True, return_inverse=True, return_counts=True)
    round_count, lane_numbers = -(-len(starts) // 64), np.arange(len(starts))
    lane_order = np.lexsort((hash_integers(lane_numbers, derive_key(key, "lanes")), lane_numbers // round_count))
    rounds = get_permutation(round_count, key)[np.argsort(lane_order) % round_count][lane_indices]
    indices = np.arange(len(lanes))
    return np.lexsort((indices, _compute_progress(indices - starts[lane_indices], lengths[lane_indices], key), rounds))


def _compute_progress(steps: Array, lengths: Array, key: int) -> Array:
    """Return `(steps + jitter) / lengths` in fixed point, where each jitter is random in [0, 1)."""
    jitter = (hash_integers(np.arange(len(steps)), key) >> np.uint64(48)).astype(np.int64)
    return (((steps << 16) + jitter) << 16) // lengths
