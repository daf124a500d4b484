"""The step index of a file: the byte range and checksum of every feature, and of every large bytes value (a frame).

It covers all keys and depends on no schema. docs/architecture.md describes the stored format.
"""

import hashlib
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from tfrex.columns.types import Array
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.concurrency.progress import Progress, ProgressCallback
from tfrex.errors import RowError, SchemaError
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.columns import Column, Kind
from tfrex.kernels.example.decoder import discover_columns, find_examples
from tfrex.kernels.example.locator import compute_checksums, get_addresses, locate_features
from tfrex.records.block import Block
from tfrex.records.file_source import FileSource
from tfrex.records.index import cache
from tfrex.records.index.file_index import InvalidIndexError, pack_index, unpack_index
from tfrex.records.index.sidecar import read_sidecar
from tfrex.storage.atomic_output import get_sidecar_path, write_file
from tfrex.storage.files import DataFile
from tfrex.storage.stores import get_file_store

# The last axis of `StepIndex.features`. Offsets are relative to the record's payload.
VALUE_COUNT, STRING_BYTES, ENTRY_OFFSET, ENTRY_SIZE, ENTRY_CHECKSUM, FIRST_FRAME = range(6)
SIDECAR_KEY = "step_index"  # The record sidecar stores the digest of the step sidecar under this key.

_VERSION = 1
_MISSING_FEATURE = (-1, 0, 0, 0, 0, -1)
_MIN_FRAME_BYTES = 64  # The mean size from which the values of a feature are indexed individually.
_MAX_KEYS = 4096


class StepIndex(NamedTuple):
    """`features[record, key]` describes a map entry, with a VALUE_COUNT of -1 if the record lacks the key.

    Unless its FIRST_FRAME is -1, `frames` has an offset, a size and a checksum for each value from that row on.
    """

    keys: list[str]
    features: Array
    frames: Array

    def select_features(self, keys: Sequence[str]) -> Array:
        selected = np.tile(_MISSING_FEATURE, (len(self.features), len(keys), 1))
        for position, key in enumerate(keys):
            if key in self.keys:
                selected[:, position] = self.features[:, self.keys.index(key)]
        return selected

    def pack(self) -> bytes:
        metadata = {"step_index_version": _VERSION, "keys": self.keys, "records": len(self.features)}
        frames = np.append(self.frames, np.zeros(self.frames.size % 2, np.uint32))
        return pack_index(metadata, np.append(self.features, frames.view(np.int64)))

    @staticmethod
    def unpack(data: bytes | memoryview) -> "StepIndex":
        metadata, words = unpack_index(data)
        version, keys, records = map(metadata.get, ("step_index_version", "keys", "records"))
        if version != _VERSION or not isinstance(keys, list) or not isinstance(records, int):
            raise InvalidIndexError(f"unsupported step index: found version {version!r}, expected {_VERSION}")
        if not 0 <= (size := records * len(keys) * len(_MISSING_FEATURE)) <= len(words):
            raise InvalidIndexError(f"truncated step index: found {len(words)} integers, expected at least {size}")
        frames = words[size:].view(np.uint32)
        features = words[:size].reshape(records, len(keys), len(_MISSING_FEATURE))
        return StepIndex(keys, features, frames[: len(frames) // 3 * 3].reshape(-1, 3))


class StepIndexBuilder:
    """Builds the step index of a file from its verified blocks, in order."""

    def __init__(self) -> None:
        self._features: dict[str, list[tuple[Array, Array]]] = {}  # For each key: records, and their entries.
        self._frames = [np.empty((0, 3), np.uint32)]
        self._record_count = self._frame_count = 0

    def add_blocks(self, blocks: Generator[Block, None, None]) -> Generator[Block, None, None]:
        """Add each of `blocks`, and yield it."""
        with closing(blocks):
            for block in blocks:
                self.add_block(block)
                yield block
                del block

    def add_block(self, block: Block) -> None:
        """A payload that is not an Example gets no features."""
        rows = np.flatnonzero(np.frombuffer(find_examples(block.payloads), np.uint8))
        payloads = block.payloads.take(rows)
        entries = [locate_features(payloads, row) for row in range(len(rows))]
        try:
            columns = discover_columns(payloads, _MAX_KEYS)
        except RowError as error:
            reason = f"a step index supports at most {_MAX_KEYS:,} distinct keys"
            raise SchemaError(reason, *block.locate(int(rows[error.row]))) from None
        for column in columns:
            if column.steps is None:
                features, key = np.tile(_MISSING_FEATURE, (len(rows), 1)), column.key.encode()
                features[:, VALUE_COUNT] = np.where(column.get_missing_mask(), -1, np.diff(column.get_offsets()))
                features[:, ENTRY_OFFSET:FIRST_FRAME] = [entry.get(key, (0, 0, 0)) for entry in entries]
                if column.kinds == 1 << Kind.BYTES:
                    self._add_frames(column, payloads, features)
                self._features.setdefault(column.key, []).append((self._record_count + rows, features))
        self._record_count += len(block)

    def _add_frames(self, column: Column, payloads: Spans, features: Array) -> None:
        values, offsets = column.get_values(Kind.BYTES), column.get_offsets()
        value_offsets, counts = values.get_offsets(), np.diff(offsets)
        features[:, STRING_BYTES] = sizes = np.diff(value_offsets[offsets])
        # Empty values are the frames of an absent camera.
        is_indexed = (features[:, VALUE_COUNT] >= 0) & ((sizes >= _MIN_FRAME_BYTES * counts) | (sizes == 0))
        selected, counts = np.flatnonzero(is_indexed.repeat(counts)), counts * is_indexed
        features[:, FIRST_FRAME] = np.where(is_indexed, self._frame_count + counts.cumsum() - counts, -1)
        frames = values.take(selected)
        starts = get_addresses(frames) - get_addresses(payloads).repeat(counts)
        table = np.stack([starts, np.diff(value_offsets)[selected], compute_checksums(frames)], axis=1)
        self._frames.append(table.astype(np.uint32))
        self._frame_count += len(selected)

    def build(self) -> StepIndex:
        keys = sorted(self._features)
        features = np.tile(_MISSING_FEATURE, (self._record_count, len(keys), 1))
        for position, key in enumerate(keys):
            for records, entries in self._features[key]:
                features[records, position] = entries
        return StepIndex(keys, features, np.concatenate(self._frames))


def write_step_sidecar(file: DataFile, index: StepIndex) -> tuple[str, str]:
    """Return the path written, and the digest that binds it to the record sidecar, which identifies the data."""
    (store, path), data = get_file_store(file), index.pack()
    url = store.get_url(get_sidecar_path(store, f"{path}.steps"))
    return write_file(url, data, True, store.options, like=path), _compute_digest(data)


def find_step_index(files: FileSource, file_index: int) -> StepIndex | None:
    """Return the index from the cache or from a sidecar, or None."""
    file = files.files[file_index]
    with suppress(InvalidIndexError, FileNotFoundError, PermissionError):
        if file.is_named and (cached := cache.load_entry(_get_cache_key(file))) is not None:
            return StepIndex.unpack(cached)
        # A sidecar does not show whether this copy of the file has corrupt records to skip.
        if not files.skips_corruption and (sidecar := read_sidecar(file)) is not None and SIDECAR_KEY in sidecar[1]:
            store, path = get_file_store(file)
            data = store.read_bytes(get_sidecar_path(store, f"{path}.steps"))
            if _compute_digest(data) == sidecar[1][SIDECAR_KEY]:
                return (
                    _cache_index(file, StepIndex.unpack(data)) if cache.is_cacheable(file) else StepIndex.unpack(data)
                )
    return None


def load_step_indexes(files: FileSource, file_indices: Iterable[int]) -> dict[int, StepIndex]:
    """Find or build the indexes. Processes that share a cache first skip the files that another one is indexing."""
    pending = list(file_indices)
    indexes: dict[int, StepIndex] = {}

    def load_index(wait: bool, on_progress: ProgressCallback, file_index: int) -> StepIndex | None:
        file = files.files[file_index]
        if (index := find_step_index(files, file_index)) is None:
            with cache.acquire_file_lock(_get_cache_key(file), files.files, wait) as may_proceed:
                if not may_proceed:
                    return None
                if (index := find_step_index(files, file_index)) is None:
                    return _build_index(files, file_index, on_progress)
        on_progress(file.size or 0)
        return index

    with Progress("Indexing steps", sum(files.files[index].size or 0 for index in pending)) as progress:
        for wait in (False, True):
            load = partial(load_index, wait, progress.advance)
            results = ordered_map(load, pending, max(files.threads, files.concurrency), ahead=len(pending) + 1)
            indexes |= {file: index for file, index in zip(pending, results, strict=True) if index is not None}
            pending = [file for file in pending if file not in indexes]
    return indexes


def _build_index(files: FileSource, file_index: int, on_progress: ProgressCallback) -> StepIndex:
    file, builder = files.files[file_index], StepIndexBuilder()
    is_cacheable = cache.is_cacheable(file)
    if files.skips_corruption:
        files.count()
        is_cacheable &= not files.index_manager.get_index(file_index).gaps
        first_row, stop_row = files.index_manager.bounds[file_index : file_index + 2]
        for task in files.plan_row_reads(np.arange, first_row, stop_row, 1, 1 << 16):
            builder.add_block(task.load().raise_if_failed())
            on_progress(task.nbytes)
    else:  # This pass also caches the record offsets.
        deque(builder.add_blocks(files.select_files([file_index]).scan(on_progress, build_index=True)), maxlen=0)
    return _cache_index(file, builder.build()) if is_cacheable else builder.build()


def _cache_index(file: DataFile, index: StepIndex) -> StepIndex:
    """Store `index`, and return the stored copy, which is memory-mapped if it is large."""
    key = _get_cache_key(file)
    data = cache.load_entry(key) if cache.store_entry(key, index.pack()) else None
    return index if data is None else StepIndex.unpack(data)


def _get_cache_key(file: DataFile) -> str:
    return repr(("step index", _VERSION, file.identity))


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
