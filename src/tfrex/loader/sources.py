"""What a Loader needs from its data, and the implementation for a Dataset."""

import copy
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from fractions import Fraction
from functools import cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from tfrex.codec.decode_errors import decode_with_replacement
from tfrex.codec.decoders import decode_block
from tfrex.columns.types import Array
from tfrex.dataset.dataset import Dataset, get_parts
from tfrex.loader.cursor import BatchReader, Cursor, PoolReader, PrefetchTask, RowSequence, Segment, group_indices
from tfrex.loader.global_shuffle import PermutedRows, StoredRows
from tfrex.loader.replacement import attach_errors
from tfrex.loader.row_seeds import SeededBlock, decode_seeded_block, seed_block
from tfrex.loader.window_shuffle import WindowOptions, WindowShuffle
from tfrex.records.block import BLOCK_BYTES, Block
from tfrex.records.permutation import derive_key, hash_integers
from tfrex.records.record_source import FingerprintPart
from tfrex.schema.schema import Schema

if TYPE_CHECKING:
    from tfrex.image.stage import ImageStage
    from tfrex.loader.image_decoding import ImageDecoder

GATHER_ROWS = 1 << 16  # Bounds the temporary arrays of `gather_values`.
_PREFETCH_RATE = 1.25  # The next window is fully requested when 80% of the current one has been selected.


class RowSource(ABC):
    """A Dataset or a mix, as an endless sequence of positions."""

    schema: Schema
    max_task_rows: int  # The limits of what one task reads and decodes, unless a single batch exceeds them.
    max_task_bytes: int
    decoded_row_bytes: int  # An estimate.
    is_cheap_to_count: bool

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def list_datasets(self) -> list[tuple["DatasetSource", Fraction]]:
        """Return each underlying Dataset, with the fraction of an epoch's rows that it supplies."""

    @abstractmethod
    def prepare_decoding(self, stage: "ImageStage | None", key: int) -> "RowSource":
        """Return a source of the same rows whose random draws are seeded by `key`, with `stage` applied to images."""

    @abstractmethod
    def get_row_counts(self) -> list[object] | None:
        """Return the rows that each part of a mix supplies to an epoch, nested as the mix is. None for a Dataset."""

    @abstractmethod
    def format_version_1_fingerprint(self, is_windowed: Iterator[bool]) -> str:
        """Return the text that a version-1 state hashed. `is_windowed` has an item for each of `list_datasets`."""

    @abstractmethod
    def open_cursor(self, ranges: Sequence[range], key: int | None, windows: Iterator[WindowOptions | None]) -> Cursor:
        """Return a cursor over the ascending positions in `ranges`, shuffled with `key` unless that is None.

        `windows` has an item for each of `list_datasets`, which is None for a global shuffle.
        """

    @abstractmethod
    def gather_values(
        self, positions: range, key: int | None, windows: Iterator[WindowOptions | None], values: Iterator[Array]
    ) -> Array:
        """Return the values of the rows that a cursor would read. `values` has an array for each of `list_datasets`."""


class DatasetSource(RowSource):
    def __init__(self, dataset: Dataset):
        self.records, self._decoder = get_parts(dataset).records, get_parts(dataset).decoder.resolve()
        self.schema, self._error_handler = self._decoder.schema, get_parts(dataset).error_handler
        self.max_task_rows, self.max_task_bytes = self._decoder.max_rows, BLOCK_BYTES
        self.decoded_row_bytes = self._decoder.row_bytes
        self.dataset, self.is_cheap_to_count = dataset, self.records.is_cheap_to_count
        self._image_decoder: ImageDecoder | None = None
        self._seed_key = 0

    @cached_property
    def needs_windows(self) -> bool:
        return not self.records.has_random_access()

    @cached_property
    def _row_count(self) -> int:
        return len(self.dataset)

    def __len__(self) -> int:
        return self._row_count

    @cached_property
    def fingerprint(self) -> list[FingerprintPart]:
        return self.records.get_fingerprint()

    @property
    def has_steps(self) -> bool:
        return any(part.aspect == "columns" for part in self.fingerprint)

    def list_datasets(self) -> list[tuple["DatasetSource", Fraction]]:
        return [(self, Fraction(1))]

    def prepare_decoding(self, stage: "ImageStage | None", key: int) -> RowSource:
        source = copy.copy(self)
        source._seed_key = key
        if stage is None:
            return source
        from tfrex.loader.image_decoding import ImageDecoder

        source._image_decoder = decoder = ImageDecoder(self._decoder, stage)
        source.schema, source.decoded_row_bytes = decoder.schema, decoder.row_bytes
        source.max_task_rows = min(self.max_task_rows, max(1, 2 * BLOCK_BYTES // decoder.row_bytes))
        return source

    def get_row_counts(self) -> None:
        return None

    def format_version_1_fingerprint(self, is_windowed: Iterator[bool]) -> str:
        return f"{''.join(part.text for part in self.fingerprint)}/{next(is_windowed):d}"

    def open_cursor(self, ranges: Sequence[range], key: int | None, windows: Iterator[WindowOptions | None]) -> Cursor:
        segments = self._iter_segments(ranges, key, next(windows))
        return _DatasetCursor(segments, partial(self._read_batch, key), self._open_pool)

    def gather_values(
        self, positions: range, key: int | None, windows: Iterator[WindowOptions | None], values: Iterator[Array]
    ) -> Array:
        row_values = next(values)
        parts = [
            row_values[segment.rows.get_row_indices(np.arange(start, min(start + GATHER_ROWS, segment.stop)))]
            for segment in self._iter_segments([positions], key, next(windows))
            for start in range(segment.start, segment.stop, GATHER_ROWS)
        ]
        return np.concatenate([row_values[:0], *parts])

    @cached_property
    def byte_count(self) -> int:
        return self.records.count_bytes()

    def _iter_segments(
        self, ranges: Sequence[range], key: int | None, window_options: WindowOptions | None
    ) -> Generator[Segment, None, None]:
        window_shuffle = None
        for epoch, items in groupby(_split_by_epoch(ranges, self._row_count), lambda item: item[0]):
            base, epoch_ranges = epoch * self._row_count, [positions for _, positions in items]
            rows: RowSequence
            if key is None:
                rows = StoredRows(self.records)
            elif window_options is None:
                rows = PermutedRows(self.records, self._row_count, self.byte_count, derive_key(key, epoch))
            else:
                window_shuffle = window_shuffle or WindowShuffle(self.records, window_options)
                yield from window_shuffle.iter_segments(epoch_ranges, base, derive_key(key, epoch))
                continue
            yield from (Segment(rows, item.start, item.stop, base + item.start) for item in epoch_ranges)

    def _read_batch(self, key: int | None, segments: list[Segment]) -> object:
        first, *others = [segment.rows.read_rows(segment.start, segment.stop).raise_if_failed() for segment in segments]
        block: Any = first.join(others)
        if self._needs_seeds:
            block = seed_block(block, segments, self._seed_key)
        decode = self._decode_rows
        if self._error_handler is None:
            return decode_block(decode, block).get_result()

        def get_replacement_key(index: int) -> int:
            return derive_key("replacement", key, _slice_segments(segments, index, index + 1)[0].position)

        batch, errors = decode_with_replacement(decode, self.records, block, get_replacement_key)
        return attach_errors(batch, errors, self._error_handler)

    def _open_pool(self, segments: list[Segment]) -> PoolReader:
        readers = [segment.rows.open_pool(segment.start, segment.stop) for segment in segments]
        bounds = np.cumsum([0, *(segment.row_count for segment in segments)])

        def read_pool(indices: Array) -> object:
            owners = np.searchsorted(bounds, indices, "right") - 1
            offsets, (groups, inverse) = indices - bounds[owners], group_indices(owners)
            first, *others = [readers[i](segments[i].start + offsets[rows]).raise_if_failed() for i, rows in groups]
            block: Any = first.join(others) if inverse is None else first.join(others).take(inverse)
            if self._needs_seeds:
                positions = np.array([segment.position for segment in segments])[owners] + offsets
                block = SeededBlock(block, hash_integers(positions, self._seed_key))
            return decode_block(self._decode_rows, block).get_result()

        return read_pool

    @property
    def _needs_seeds(self) -> bool:
        return self._image_decoder is not None or self._decoder.needs_seeds

    def _decode_rows(self, block: Block) -> object:
        if not self._needs_seeds:
            return self._decoder.to_batch(block)
        return decode_seeded_block((self._image_decoder or self._decoder).to_seeded_batch, self._seed_key, block)


class _DatasetCursor(Cursor):
    def __init__(
        self,
        segments: Iterator[Segment],
        read_batch: Callable[[list[Segment]], object],
        open_pool: Callable[[list[Segment]], PoolReader],
    ):
        self._segments, self._read_batch, self._open_pool = segments, read_batch, open_pool
        self._pending: deque[Segment] = deque()
        self._offset = 0  # The rows of the first pending segment that are already selected.

    def estimate_bytes(self, row_count: int) -> int:
        return sum(segment.rows.estimate_bytes(segment.start, segment.stop) for segment in self._peek(row_count))

    def select_rows(self, row_count: int, prefetch_tasks: list[PrefetchTask]) -> BatchReader:
        return partial(_read_slice, self._read_batch, self._advance(row_count, prefetch_tasks))

    def select_pool(self, row_count: int, prefetch_tasks: list[PrefetchTask]) -> PoolReader:
        return self._open_pool(self._advance(row_count, prefetch_tasks))

    def _advance(self, row_count: int, prefetch_tasks: list[PrefetchTask]) -> list[Segment]:
        segments = self._peek(row_count)
        for segment in segments:
            prefetch_tasks += segment.rows.schedule_prefetch(1)
        self._offset += row_count
        while self._pending and self._offset >= self._pending[0].row_count:
            self._offset -= self._pending.popleft().row_count
        if self._offset and (len(self._pending) > 1 or self._extend_pending()):
            progress = self._offset / self._pending[0].row_count
            prefetch_tasks += self._pending[1].rows.schedule_prefetch(_PREFETCH_RATE * progress)
        return segments

    def _peek(self, row_count: int) -> list[Segment]:
        available_rows = sum(segment.row_count for segment in self._pending) - self._offset
        while available_rows < row_count and self._extend_pending():
            available_rows += self._pending[-1].row_count
        return _slice_segments(self._pending, self._offset, self._offset + row_count)

    def _extend_pending(self) -> bool:
        if (segment := next(self._segments, None)) is not None:
            self._pending.append(segment)
        return segment is not None


def _read_slice(
    read_batch: Callable[[list[Segment]], object], segments: list[Segment], start: int, stop: int
) -> object:
    return read_batch(_slice_segments(segments, start, stop))


def _slice_segments(segments: Sequence[Segment], start: int, stop: int) -> list[Segment]:
    """Return the rows `start:stop` of the concatenation of `segments`."""
    result = []
    for segment in segments:
        low, high = max(start, 0), min(stop, segment.row_count)
        if low < high:
            result.append(Segment(segment.rows, segment.start + low, segment.start + high, segment.position + low))
        start, stop = start - segment.row_count, stop - segment.row_count
    return result


def _split_by_epoch(ranges: Sequence[range], row_count: int) -> Iterator[tuple[int, range]]:
    """Yield each epoch that a range of positions overlaps, with the overlap counted from that epoch's start."""
    for positions in filter(None, ranges):
        for epoch in range(positions.start // row_count, -(-positions.stop // row_count)):
            base = epoch * row_count
            yield epoch, range(max(positions.start - base, 0), min(positions.stop - base, row_count))
