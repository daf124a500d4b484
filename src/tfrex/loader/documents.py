"""What packing and bucketing share: the lengths of the documents in an epoch's order, and the interface of a plan.

A document is a row of the source. An epoch's positions are divided into pools, and documents are reordered only within
a pool, so a shuffle window is still read once. Saved states depend on these rules: a change needs a new ORDER_VERSION.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tfrex.codec.decoders import ExampleDecoder
from tfrex.columns.types import Array, Ragged, is_masked
from tfrex.dataset.dataset import Dataset, get_parts
from tfrex.errors import RowError, SchemaError
from tfrex.loader.padding import Pad, Padding, PadTo, Truncate
from tfrex.loader.schedule import Phase, Shard
from tfrex.loader.sources import RowSource
from tfrex.loader.state import EpochOrder, LoaderSettings, LoaderStateError, Position
from tfrex.records.block import Block
from tfrex.records.permutation import derive_key, hash_integers
from tfrex.schema.schema import Schema

ORDER_VERSION = 1
MAX_DOCUMENT_LENGTH = (1 << 31) - 2
_POOL_BITS = 18

_lengths_cache: WeakKeyDictionary[Dataset, dict[tuple[str, ...], Array]] = WeakKeyDictionary()


class PaddingOptions(NamedTuple):
    """The Loader's arguments of these names."""

    pad: Pad
    pad_to: PadTo
    truncate: Truncate
    return_masks: bool


class LengthRule(NamedTuple):
    """A document's length is that of `columns`, at most `max_length`, plus `extra`. Over `limit`, it is an error."""

    columns: tuple[str, ...]
    max_length: int
    extra: int = 0
    limit: int | None = None
    limit_hint: str = ""


class Groups(NamedTuple):
    """Group `g`, a packed row or a batch, has the documents at `positions[bounds[g]:bounds[g + 1]]` of `epoch`."""

    epoch: int
    lengths: Array  # By position.
    positions: Array
    bounds: Array

    @property
    def group_count(self) -> int:
        return len(self.bounds) - 1

    def split_groups(self, group_count: int) -> "Groups":
        """Split evenly spaced groups until there are `group_count`, or until each has one document."""
        inner_counts = self.bounds - np.arange(len(self.bounds))  # The possible new bounds before each group.
        if (count := min(group_count - self.group_count, int(inner_counts[-1]))) <= 0:
            return self
        picks = (2 * np.arange(count) + 1) * inner_counts[-1] // (2 * count)
        new_bounds = picks + np.searchsorted(inner_counts, picks, "right")
        return self._replace(bounds=np.sort(np.concatenate([self.bounds, new_bounds])))


class RankPlan(ABC):
    """One rank's batches in one phase. No batch has a document in a pool before the first pool of an earlier batch."""

    epoch: int  # The epoch whose order the positions refer to.
    token_counts: Array  # Of each batch, with padding.

    @abstractmethod
    def get_positions(self, start: int, stop: int) -> Array:
        """Return the positions of the documents that the batches `start:stop` need."""

    @abstractmethod
    def build_batches(self, documents: Any, positions: Array, start: int, stop: int) -> Iterator[object]:
        """Yield the batches `start:stop`, from the decoded `documents` at their `positions`."""

    def get_min_task_size(self, start: int) -> int:
        """Return the fewest batches from `start` that one task should build."""
        return 1


class Planner(ABC):
    """A `batching` argument, bound to a schema. The Loader applies `padding` to the batches of its plans."""

    length_rule: LengthRule
    padding: Padding
    settings: dict[str, object]  # What determines the plans, for a saved state.
    reorders_documents = True

    @abstractmethod
    def plan_rank(self, documents: "Documents", position: Position, shard: Shard) -> RankPlan:
        """Plan the phase that follows `position.phases`, from its first batch."""


class Batching(ABC):
    """The type of a Loader's `batching` argument."""

    @abstractmethod
    def create_planner(self, schema: Schema, remainder: str, options: PaddingOptions) -> Planner: ...


class Documents:
    """The lengths of a source's documents. `gather_values(epoch, order, arrays)` puts per-row values in epoch order."""

    def __init__(
        self,
        source: RowSource,
        settings: LoaderSettings,
        rule: LengthRule,
        gather_values: Callable[[int, EpochOrder, list[Array]], Array],
    ):
        self.settings, self._source, self._gather_values = settings, source, gather_values
        self._datasets = source.list_datasets()
        self._lengths = [_get_lengths(dataset.dataset, rule) for dataset, _ in self._datasets]
        self._group_counts: dict[object, int] = {}

    def __len__(self) -> int:
        return len(self._source)

    @cached_property
    def mean_bytes(self) -> int:
        return sum(dataset.byte_count * share // max(1, len(dataset)) for dataset, share in self._datasets) + 1

    @cached_property
    def mean_length(self) -> float:
        shares = (share for _, share in self._datasets)
        return sum(
            int(item.sum()) * float(share) / max(1, len(item))
            for item, share in zip(self._lengths, shares, strict=True)
        )

    def get_lengths(self, epoch: int, order: EpochOrder) -> Array:
        """Return the length of the document at each position of `epoch`."""
        return self._gather_values(epoch, order, self._lengths)

    def get_pool_size(self, order: EpochOrder) -> int:
        """Return the positions in a pool. The pools are equal, and at most half a shuffle window."""
        size = 1 << _POOL_BITS
        if any(order.is_windowed):
            size = max(1, min(size, self.settings.shuffle_bytes // (2 * self.mean_bytes)))
        return -(-len(self) // -(-len(self) // size)) if len(self) else 1

    def get_shuffle_keys(self, count: int, *labels: object) -> Array:
        """Return sort keys that shuffle `count` items, or that keep their order without `shuffle`."""
        if not self.settings.shuffle:
            return np.arange(count)
        return hash_integers(np.arange(count), derive_key("batching", self.settings.seed, *labels))

    def group_epoch(self, create_groups: Callable[[int], Groups], epoch: int, order: EpochOrder, key: object) -> Groups:
        """Return `create_groups(epoch)`, split to the same count in each epoch, since trainers cache `len(loader)`.

        That count is epoch 0's plus a margin. An epoch that exceeds it takes the groups of epoch 0. `key` identifies
        `create_groups`. A mix whose epochs have different documents has no such count.
        """
        is_varying = any(share * len(self) % max(1, len(dataset)) for dataset, share in self._datasets)
        if is_varying or self.get_pool_size(order) >= len(self):  # One pool has the same lengths in every epoch.
            return create_groups(epoch)
        groups = None
        if (order, key) not in self._group_counts:
            groups = create_groups(0)
            margin = math.isqrt(groups.group_count) * self.settings.shuffle
            self._group_counts[order, key] = groups.group_count + margin
        if groups is None or epoch:
            groups = None  # Frees epoch 0 first.
            groups = create_groups(epoch)
        group_count = self._group_counts[order, key]
        return (groups if groups.group_count <= group_count else create_groups(0)).split_groups(group_count)


def iter_pools(positions: Array, pool_size: int) -> Iterator[slice]:
    """Yield the slices of the ascending `positions` that are in the same pool."""
    limits = np.arange(0, int(positions[-1]) + 1 if len(positions) else 0, pool_size, dtype=positions.dtype)
    bounds = np.unique(np.append(np.searchsorted(positions, limits), len(positions)))
    return (slice(start, stop) for start, stop in pairwise(bounds.tolist()))


def sort_pool(keys: Array) -> Array:
    """Return the stable argsort of at most one pool of integers, several times faster than `np.argsort`."""
    return np.sort(keys.astype(np.int64) << _POOL_BITS | np.arange(len(keys))) & ((1 << _POOL_BITS) - 1)


def list_positions(count: int) -> Array:
    return np.arange(count, dtype=np.int32 if count < 1 << 30 else np.int64)


def validate_phase(phase: Phase, batch_count: int) -> None:
    if phase.batch_count > batch_count:
        raise LoaderStateError(f"the state is invalid: found batch={phase.batch_count}, expected at most {batch_count}")


def get_column(batch: Mapping[str, Any], name: str) -> Any:
    """Return the column of the field `name`, whose slashes may stand for nested dicts."""
    if name in batch:
        return batch[name]
    key = next(key for key, part in batch.items() if isinstance(part, dict) and name.startswith(f"{key}/"))
    return get_column(batch[key], name[len(key) + 1 :])


def get_row_lengths(column: Any) -> Array:
    """Return the size of each row's first dimension, which is 0 for a missing row."""
    if isinstance(column, Ragged):
        return column.lengths
    if isinstance(column, list):
        return np.array([0 if array is None else len(array) for array in column], np.int64)
    if is_masked(column):
        return column.shape[1] * ~np.ma.getmaskarray(column).all(axis=tuple(range(1, column.ndim)))
    return np.full(len(column), column.shape[1])


def _get_lengths(dataset: Dataset, rule: LengthRule) -> Array:
    cached = _lengths_cache.setdefault(dataset, {})
    if rule.columns not in cached:
        cached[rule.columns] = _read_lengths(dataset, rule.columns)
    lengths = cached[rule.columns]
    if rule.max_length < MAX_DOCUMENT_LENGTH or rule.extra:
        lengths = np.minimum(lengths, rule.max_length) + rule.extra
    if rule.limit is not None and lengths.max(initial=0) > rule.limit:
        row, count = int(np.argmax(lengths > rule.limit)), np.count_nonzero(lengths > rule.limit)
        reason = (
            f"the document has {lengths[row]:,} tokens{' with its separator' * rule.extra}, and {count:,} documents in "
            f"all have more than {rule.limit_hint} truncate={{{rule.columns[0]!r}: {rule.limit - rule.extra}}}"
        )
        raise SchemaError(reason, *get_parts(dataset).records.take_one(row).locate(0), rule.columns[0])
    return lengths


def _read_lengths(dataset: Dataset, columns: Sequence[str]) -> Array:
    parts = get_parts(dataset)
    decoder = parts.decoder.resolve()
    if type(decoder) is ExampleDecoder:
        decoder = ExampleDecoder(decoder.schema.select(columns), max_bytes=decoder.max_bytes)
    with closing(parts.decode_all(decoder, partial(_decode_lengths, decoder.to_batch, columns))) as results:
        return np.concatenate([np.empty(0, np.int32), *(result.result for result in results)])


def _decode_lengths(decode: Callable[[Block], Any], columns: Sequence[str], block: Block) -> Array:
    batch = decode(block)
    expected, *others = [get_row_lengths(get_column(batch, name)) for name in columns]
    for name, lengths in zip(columns[1:], others, strict=True):
        for row in np.flatnonzero(lengths != expected)[:1].tolist():
            reason = f"has {lengths[row]:,} values, and {columns[0]!r} has {expected[row]:,}; packed columns must align"
            raise RowError(row, reason, name)
    return expected.astype(np.int32)
