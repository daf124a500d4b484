"""Reads only the selected features of episodes, through the step index, and leaves their frames as references."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tfrex.columns.types import Array, Ragged
from tfrex.concurrency.locks import Lock
from tfrex.inference.step_index import (
    ENTRY_OFFSET,
    ENTRY_SIZE,
    FIRST_FRAME,
    VALUE_COUNT,
    StepIndex,
    find_step_index,
    load_step_indexes,
)
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.framing.frames import HEADER_SIZE
from tfrex.records.block import BLOCK_BYTES, Block
from tfrex.records.file_source import FileSource
from tfrex.records.record_source import BlockLoadTask, RecordSource
from tfrex.records.subset import Subset
from tfrex.rlds.lazy_strings import LazyStrings, expand_ranges, iter_runs
from tfrex.rlds.step_block import EpisodeBlock
from tfrex.rlds.step_schema import StepSchema
from tfrex.schema.compound import get_part_schema
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema

_FEATURES_TAG = 0x0A
_LENGTH_SHIFTS = np.arange(0, 35, 7)  # A length is written as a varint of five bytes.


class EpisodeEntries(NamedTuple):
    """Each episode's file and record, and its `StepIndex.features` for the reader's keys."""

    file_indices: Array
    records: Array
    features: Array


class EpisodeReader:
    """Reads the fields of `schema`, which all have keys. With `step_schema`, its frames are left as references."""

    def __init__(self, episodes: RecordSource, schema: Schema, step_schema: StepSchema | None = None):
        self.episodes, files = episodes, _get_root_source(episodes)
        assert isinstance(files, FileSource)
        self.files = files
        self.fields = list(_iter_plain_fields(schema))
        self.keys = list(dict.fromkeys(str(field.key) for field in self.fields))
        key_usages = [field.key for field in self.fields]
        # A transform gets bytes that have no encoding as values, so those are read with the small features.
        self._frame_fields = {
            name: (self.keys.index(str(field.key)), field.optional)
            for name in (step_schema.step_names if step_schema else ())
            if isinstance(field := schema[name], Field)
            and (field.dtype, field.shape, field.outer, field.default) == ("bytes", (None,), (), None)
            and key_usages.count(field.key) == 1
            and (step_schema is None or step_schema.transform is None or step_schema.sources[name].encoding)
        }
        self._indexes: dict[int, StepIndex] = {}
        self._features: dict[int, Array] = {}
        self._lock = Lock()

    def load_indexes(self, file_indices: Iterable[int]) -> None:
        if missing := set(file_indices) - self._features.keys():
            with self._lock:
                self._add_indexes(load_step_indexes(self.files, sorted(missing - self._features.keys())))

    def find_indexes(self) -> bool:
        """Load the indexes that exist, and return whether every file has one."""
        for file_index in range(len(self.files.files)):
            if file_index not in self._features:
                if (index := find_step_index(self.files, file_index)) is None:
                    return False
                self._add_indexes({file_index: index})
        return True

    def _add_indexes(self, indexes: dict[int, StepIndex]) -> None:
        self._indexes |= indexes
        self._features |= {file_index: index.select_features(self.keys) for file_index, index in indexes.items()}

    def get_stored_rows(self, episodes: Array) -> Array:
        source = self.episodes
        while isinstance(source, Subset):
            episodes, source = source.get_parent_rows(episodes), source.parent
        return episodes

    def get_file_indices(self, episodes: Array) -> Array:
        return np.searchsorted(self._file_bounds, self.get_stored_rows(episodes), "right") - 1

    def get_keys(self, file_index: int) -> list[str]:
        return self._indexes[file_index].keys

    def get_entries(self, episodes: Array) -> EpisodeEntries:
        file_indices = self.get_file_indices(episodes)
        records = self.get_stored_rows(episodes) - self._file_bounds[file_indices]
        self.load_indexes(np.unique(file_indices).tolist())
        features = np.empty((len(episodes), len(self.keys), FIRST_FRAME + 1), np.int64)
        for file_index, run in iter_runs(file_indices):
            self.files.index_manager.check_count(file_index, len(self._features[file_index]))
            features[run] = self._features[file_index][records[run]]
        return EpisodeEntries(file_indices, records, features)

    def count_small_bytes(self, features: Array) -> Array:
        """Return the bytes that `read_features` reads for each episode."""
        sizes = features[..., ENTRY_SIZE].copy()
        for key_index, _ in self._frame_fields.values():
            sizes[:, key_index] *= features[:, key_index, FIRST_FRAME] < 0
        return sizes.sum(axis=1)

    def estimate_memory(self, features: Array) -> Array:
        """Return the size of each episode in the result of `read_features`."""
        frame_counts = (features[..., VALUE_COUNT] * (features[..., FIRST_FRAME] >= 0)).sum(axis=1)
        return 1 + self.count_small_bytes(features) + 32 * frame_counts

    def can_read_features(self, episodes: Array) -> bool:
        """False for compressed files, and for feature lists, which the index does not cover."""
        files, manager = self.files.files, self.files.index_manager
        return not any(field.sequence for field in self.fields) and all(
            (files[index].compression or manager.get_index(index).compression) == "none"
            for index in np.unique(self.get_file_indices(episodes)).tolist()
        )

    def read_records(self, episodes: Array) -> EpisodeBlock:
        return EpisodeBlock(self.episodes.take(episodes), episodes)

    def read_features(self, episodes: Array) -> EpisodeBlock:
        """Return Examples of only the selected features, verified, with references in place of the frames."""
        if not self.can_read_features(episodes):
            return self.read_records(episodes)
        file_indices, records, features = self.get_entries(episodes)
        if (features[..., VALUE_COUNT] < 0).all(axis=1).any():  # The record may not be an Example.
            return self.read_records(episodes)
        payload_starts = self.files.index_manager.locate(self.get_stored_rows(episodes))[1] + HEADER_SIZE
        is_read, lazy_columns = features[..., ENTRY_SIZE] > 0, {}
        for name, (key_index, is_optional) in self._frame_fields.items():
            counts, first_frames = features[:, key_index, VALUE_COUNT], features[:, key_index, FIRST_FRAME]
            if ((first_frames >= 0) | ((counts < 0) & is_optional)).all():
                is_read[:, key_index], lengths = False, counts.clip(0)
                frames = self._get_frames(file_indices, payload_starts, first_frames, lengths)
                lazy_columns[name] = Ragged.from_lengths(frames, lengths, counts < 0 if is_optional else None)
        rows = is_read.nonzero()[0]
        references = np.column_stack([file_indices[rows], features[is_read][:, ENTRY_OFFSET:FIRST_FRAME]])
        references[:, 1] += payload_starts[rows]
        payloads = _assemble_examples(LazyStrings(references, self.files).load().spans, is_read.sum(axis=1))
        block = Block(payloads, lambda row: (self.files.files[file_indices[row]].path, int(records[row])))
        return EpisodeBlock(block, episodes, lazy_columns)

    def _get_frames(
        self, file_indices: Array, payload_starts: Array, first_frames: Array, counts: Array
    ) -> LazyStrings:
        rows, offsets = expand_ranges(first_frames, counts), np.append(0, counts.cumsum()).tolist()
        references = np.empty((len(rows), 4), np.int64)
        for file_index, run in iter_runs(file_indices):
            part = slice(offsets[run.start], offsets[run.stop])
            references[part, 1:] = self._indexes[file_index].frames.take(rows[part], axis=0)
        references[:, 0] = file_indices.repeat(counts)
        references[:, 1] += payload_starts.repeat(counts)
        return LazyStrings(references, self.files)

    @cached_property
    def _file_bounds(self) -> Array:
        self.episodes.count()
        return np.array(self.files.index_manager.bounds)


def plan_feature_reads(episodes: RecordSource, schema: Schema, max_rows: int) -> Iterator[BlockLoadTask] | None:
    """Plan blocks of episodes that have only the features of `schema`. Return None if the files do not allow it.

    The first call builds the step index, which `steps()` then needs no pass for.
    """
    if not isinstance(files := _get_root_source(episodes), FileSource) or not all(f.is_named for f in files.files):
        return None
    reader = EpisodeReader(episodes, schema.map(lambda name, field: replace(field, key=field.key or name)))
    rows = np.arange(episodes.count())
    if not len(rows) or not reader.keys or not reader.can_read_features(rows):
        return None
    sizes = reader.count_small_bytes(reader.get_entries(rows).features)
    step = int(np.clip(BLOCK_BYTES // (sizes.max() + 1), 1, max_rows))

    def plan_block(part: Array) -> BlockLoadTask:
        return BlockLoadTask(len(part), int(sizes[part].sum()), lambda: reader.read_features(part).records)

    return (plan_block(rows[start : start + step]) for start in range(0, len(rows), step))


def _get_root_source(source: RecordSource) -> RecordSource:
    return _get_root_source(source.parent) if isinstance(source, Subset) else source


def _assemble_examples(entries: Spans, entry_counts: Array) -> Spans:
    """Return an Example for each of `entry_counts`, from that many consecutive map entries."""
    bounds, row_count = np.append(0, entry_counts.cumsum()), len(entry_counts)
    sizes = np.diff(entries.get_offsets()[bounds])
    headers = np.full((row_count, 1 + len(_LENGTH_SHIFTS)), _FEATURES_TAG, np.uint8)
    headers[:, 1:] = sizes[:, None] >> _LENGTH_SHIFTS & 0x7F | 0x80 * (_LENGTH_SHIFTS[-1] > _LENGTH_SHIFTS)
    header_offsets = np.arange(row_count + 1) * headers.shape[1]
    parts = Spans.concatenate([entries, Spans.within(headers, header_offsets[:-1], header_offsets[1:])])
    order = np.insert(np.arange(len(entries)), bounds[:-1], len(entries) + np.arange(row_count))
    offsets = header_offsets + np.append(0, sizes.cumsum())
    return Spans.within(parts.take(order).join(), offsets[:-1], offsets[1:])


def _iter_plain_fields(schema: Schema) -> Iterator[Field]:
    for field in schema.leaves().values():
        yield from _iter_plain_fields(get_part_schema(field)) if field.is_compound else [field]
