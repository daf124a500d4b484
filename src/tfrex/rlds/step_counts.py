"""The step count and the memory size of each episode. No metadata has them, so they come from the step index."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from tfrex.codec.decoders import decode_block
from tfrex.columns.types import Array
from tfrex.errors import RowError, SchemaError
from tfrex.inference.step_index import STRING_BYTES, VALUE_COUNT
from tfrex.kernels.example.columns import Kind
from tfrex.kernels.example.decoder import discover_columns
from tfrex.records.index import cache, file_index
from tfrex.rlds.episode_reader import EpisodeEntries, EpisodeReader
from tfrex.rlds.step_assembly import validate_step_counts
from tfrex.rlds.step_schema import StepSchema
from tfrex.schema.compound import get_counting_fields
from tfrex.schema.field import get_fixed_size
from tfrex.schema.schema import suggest_name

# Reads some episodes, and returns their step counts and the errors of those that `on_decode_error` skips.
CountByReading: TypeAlias = Callable[[Array], tuple[Array, list[SchemaError]]]

# The sizes determine the shuffle windows, so saved loader states depend on these two.
_OBJECT_BYTES = 64  # The overhead of a bytes value.
_INDEX_BYTES = 64  # Of each step.


class StepCounts:
    """Episode `i` has steps `bounds[i]:bounds[i + 1]`. `bounds` grows as files are counted.

    `nbytes` is the memory of each episode's selected fields, and `small_bytes` the stored size of all but its frames.
    """

    def __init__(self, reader: EpisodeReader, step_schema: StepSchema, count_by_reading: CountByReading | None):
        self._reader, self._step_schema, self._count_by_reading = reader, step_schema, count_by_reading
        episode_count = reader.episodes.count()
        self._file_indices = reader.get_file_indices(np.arange(episode_count))
        self._step_counts = np.full(episode_count, -1)
        self.nbytes, self.small_bytes = np.zeros((2, episode_count), np.int64)
        self.bounds = np.zeros(1, np.int64)

    def needs_more_files(self, step_count: int | None) -> bool:
        return len(self.bounds) <= len(self._step_counts) and (step_count is None or self.bounds[-1] < step_count)

    def count_until(self, step_count: int | None, report: Callable[[SchemaError], object] | None) -> None:
        """Count files until they contain `step_count` steps, or all files if it is None."""
        while self.needs_more_files(step_count):
            pending = np.flatnonzero(self._step_counts < 0)
            if step_count is not None:
                pending = pending[self._file_indices[pending] == self._file_indices[pending[:1]]]
            self.count_episodes(pending, report)

    def count_episodes(self, episodes: Array, report: Callable[[SchemaError], object] | None) -> Array:
        """Return the step counts of `episodes`, and pass the errors of newly skipped ones to `report`."""
        if len(pending := np.unique(episodes[self._step_counts[episodes] < 0])):
            entries = self._reader.get_entries(pending)
            if self._count_by_reading is None:
                step_counts = self._count_by_index(pending, entries)
            else:
                step_counts, errors = self._count_by_reading(pending)
                for error in errors if report else ():
                    report(error)  # type: ignore[misc]
            self.small_bytes[pending] = self._reader.count_small_bytes(entries.features)
            self.nbytes[pending] = step_counts * _INDEX_BYTES + self._count_value_bytes(entries.features)
            self._step_counts[pending] = step_counts
            self.bounds = np.append(0, self._step_counts[: np.append(self._step_counts, -1).argmin()].cumsum())
        return self._step_counts[episodes]

    def _count_value_bytes(self, features: Array) -> Array:
        nbytes = np.zeros(len(features), np.int64)
        for field in self._reader.fields:
            entry = features[:, self._reader.keys.index(str(field.key))]
            value_bytes = _OBJECT_BYTES if field.kind == Kind.BYTES else 2 * field.numpy_dtype.itemsize
            nbytes += entry[:, STRING_BYTES] + entry[:, VALUE_COUNT].clip(0) * value_bytes
        return nbytes

    def _count_by_index(self, episodes: Array, entries: EpisodeEntries) -> Array:
        try:
            return self._validate_lengths(entries)
        except RowError as error:
            block = self._reader.episodes.take_one(int(episodes[error.row])).raise_if_failed()
            decode_block(lambda records: discover_columns(records.payloads), block).get_result()  # Not an Example.
            raise SchemaError(error.reason, *block.locate(0), error.feature) from None

    def _validate_lengths(self, entries: EpisodeEntries) -> Array:
        lengths, optional_keys, stored_schema = {}, set(), self._step_schema.stored_schema
        for name in self._step_schema.step_names:
            for field in get_counting_fields(stored_schema[name]):
                key = str(field.key)
                counts = entries.features[:, self._reader.keys.index(key), VALUE_COUNT]
                if field.optional:
                    optional_keys.add(key)
                elif counts[row := int(counts.argmin())] < 0:
                    hint = suggest_name(key, self._reader.get_keys(int(entries.file_indices[row])))
                    raise RowError(row, f"the episode has no such feature{hint}", key)
                if width := get_fixed_size(field.shape):
                    lengths[key], remainders = np.divmod(counts.clip(0), width)
                    if remainders[row := int(remainders.argmax())]:
                        raise RowError(row, f"expected {width} values for each step, found {counts[row]} in total", key)
        if not lengths:
            raise RowError(0, "no selected step field has any values, so the steps cannot be counted")
        return validate_step_counts(lengths, optional_keys)


def count_with_cache(
    reader: EpisodeReader, settings: object, count_by_reading: CountByReading, episodes: Array
) -> tuple[Array, list[SchemaError]]:
    """Cache the result of `count_by_reading`, which must depend only on the files and on `repr(settings)`."""
    files, rows_digest = reader.files, hashlib.sha256(reader.get_stored_rows(episodes).data).hexdigest()
    key = repr(("valid step counts", [file.identity for file in files.files], rows_digest, settings))
    is_cacheable = not files.skips_corruption and all(map(cache.is_cacheable, files.files))
    with cache.acquire_file_lock(key, files.files):
        if is_cacheable and (data := cache.load_entry(key)) is not None:
            with suppress(file_index.InvalidIndexError):
                metadata, step_counts = file_index.unpack_index(data)
                return step_counts, [SchemaError(*arguments) for arguments in metadata["errors"]]
        step_counts, errors = count_by_reading(episodes)
        if is_cacheable:
            cache.store_entry(key, file_index.pack_index({"errors": [error.args for error in errors]}, step_counts))
    return step_counts, errors
