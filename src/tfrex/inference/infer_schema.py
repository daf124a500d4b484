"""Infers a dataset's schema with one pass over its records, and caches the statistics."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress

import numpy as np

from tfrex.codec.decoders import Decoder, DecodeResult, ExampleDecoder, decode_block
from tfrex.concurrency.locks import Lock
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.concurrency.progress import Progress
from tfrex.errors import CorruptRecordError, SchemaError
from tfrex.inference.feature_statistics import FeatureStatistics
from tfrex.kernels.example.decoder import find_examples
from tfrex.records.block import Block, limit_blocks, regroup_blocks
from tfrex.records.file_source import FileSource
from tfrex.records.index import cache, file_index
from tfrex.records.index.sidecar import read_sidecar
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema, suggest_name
from tfrex.storage.files import StreamFile

_MAX_BLOCK_ROWS = 1 << 20


def collect_block_statistics(
    statistics: FeatureStatistics, blocks: Iterator[Block], threads: int, names: Sequence[str] | None = None
) -> FeatureStatistics:
    """Add `blocks` to `statistics` and return it. After an error, it covers the records that came before."""

    def collect_block(block: Block) -> DecodeResult:
        return decode_block(lambda part: statistics.collect_payloads(part.payloads, part.locate, names), block)

    with closing(ordered_map(collect_block, blocks, threads, lambda block: block.nbytes)) as parts:
        for part in parts:
            if part.rows:
                statistics.add(part.result)
            part.get_result()
    return statistics


def collect_sample_statistics(records: FileSource, limit: int, names: Sequence[str] | None = None) -> FeatureStatistics:
    """Return the statistics of the first `limit` records."""
    return collect_block_statistics(FeatureStatistics(), limit_blocks(records.scan(), limit), records.threads, names)


def _load_cached_statistics(records: FileSource, names: Sequence[str] | None) -> FeatureStatistics | None:
    for key in dict.fromkeys([_get_cache_key(records, None), _get_cache_key(records, names)]):
        if (data := cache.load_entry(key)) is not None:
            with suppress(file_index.InvalidIndexError):
                if (statistics := FeatureStatistics.from_dict(file_index.unpack_index(data)[0])) is not None:
                    return statistics
    return None


def load_stored_statistics(records: FileSource, names: Sequence[str] | None = None) -> FeatureStatistics | None:
    """Return the statistics from the cache or from sidecars, or None if neither has them."""
    if (cached := _load_cached_statistics(records, names)) is not None or records.skips_corruption:
        return cached
    is_cacheable = all(map(cache.is_cacheable, records.files))
    total = _read_sidecar_statistics(records)
    if is_cacheable and total is not None:
        cache_statistics(records, None, total)
    return total


def _read_sidecar_statistics(records: FileSource) -> FeatureStatistics | None:
    """Return the merged statistics if every file has a sidecar. They declare the fields on which all files agree."""
    total, declared = FeatureStatistics(), None
    with closing(ordered_map(read_sidecar, records.files, records.concurrency)) as sidecars:
        for file, sidecar in zip(records.files, sidecars, strict=True):
            if sidecar is None or (part := FeatureStatistics.from_dict(sidecar[1].get("survey"), file.path)) is None:
                return None
            total.add(part)
            if declared is None:
                declared = part.declared
            declared = {name: field for name, field in declared.items() if part.declared.get(name) == field}
    total.declared = declared or {}
    return total


def collect_full_statistics(
    records: FileSource, names: Sequence[str] | None = None, statistics: FeatureStatistics | None = None
) -> FeatureStatistics:
    """Return the statistics of every record, indexing the files too. After an error, `statistics` is partial."""
    if (stored := load_stored_statistics(records, names)) is not None:
        return stored
    for file in records.files:
        if isinstance(file, StreamFile):
            file.spool()
    is_cacheable = all(map(cache.is_cacheable, records.files))
    with cache.acquire_file_lock(_get_cache_key(records, names), records.files):
        if (stored := _load_cached_statistics(records, names)) is not None:
            return stored
        with Progress("Inferring the schema", records.total_size) as progress:
            blocks = regroup_blocks(records.scan(progress.advance, build_index=True), 1, _MAX_BLOCK_ROWS)
            statistics = collect_block_statistics(statistics or FeatureStatistics(), blocks, records.threads, names)
        if records.skips_corruption and (from_sidecars := _read_sidecar_statistics(records)) is not None:
            statistics.declared = from_sidecars.declared
        if is_cacheable:
            cache_statistics(records, names, statistics)
    return statistics


def _collect_example_statistics(records: FileSource, names: Sequence[str] | None) -> FeatureStatistics:
    """Return the statistics of the Examples only. Caching them would hide other payloads from a stricter reader."""
    with Progress("Inferring the schema", records.total_size) as progress:
        blocks = (block.take(np.flatnonzero(find_examples(block.payloads))) for block in records.scan(progress.advance))
        return collect_block_statistics(
            FeatureStatistics(), regroup_blocks(blocks, 1, _MAX_BLOCK_ROWS), records.threads, names
        )


def cache_statistics(records: FileSource, names: Sequence[str] | None, statistics: FeatureStatistics) -> None:
    """Cache the statistics of all records. `cache.is_cacheable` must have allowed each file before it was read."""
    cache.store_entry(_get_cache_key(records, names), file_index.pack_index(statistics.to_dict()))


def _get_cache_key(records: FileSource, names: Sequence[str] | None) -> str:
    limit = records.max_record_bytes if records.skips_corruption else None  # It decides what is skipped.
    return repr(("survey", [file.identity for file in records.files], limit, names and sorted(names)))


def infer_from_statistics(
    collect_statistics: Callable[[Sequence[str] | None], FeatureStatistics],
    overrides: Schema,
    columns: Sequence[str] | None,
    as_stored: bool = False,
) -> Schema:
    """Infer a schema from `collect_statistics(names or None)`. `as_stored` ignores fields that sidecars declare."""
    declared = overrides.leaves()
    statistics = collect_statistics(columns)
    if columns is not None and not {*statistics.get_names(), *declared} >= set(columns):  # A prefix, or a typo.
        statistics = collect_statistics(None)
    keys = statistics.get_names()
    for name, field in declared.items():
        is_checked = statistics.records and (columns is None or name in columns) and field.key is None
        if is_checked and name not in keys and not field.optional and field.default is None:
            raise SchemaError(f"overrides names a feature that no record has{suggest_name(name, keys)}", feature=name)
    sidecar_fields = {} if as_stored else statistics.declared
    covered = {
        (key, part.sequence) for name, field in sidecar_fields.items() for key, part in field.iter_stored_fields(name)
    }
    keys = {name: key for name, key in keys.items() if key not in covered}
    names = Schema(dict.fromkeys([*sorted({*keys, *sidecar_fields}), *declared], Field("null")))
    declared = sidecar_fields | declared
    if columns is not None:
        names = names.select(columns) if statistics.records else Schema(dict.fromkeys(columns, Field("null")))
    inferred = statistics.to_schema([name for name in names if name in keys and name not in declared])
    return Schema({name: declared.get(name) or inferred.get(name) or names[name] for name in names})


class InferringDecoder:
    """Defers schema inference until a Decoder is needed. `skips_errors` ignores payloads that are not Examples."""

    def __init__(self, records: FileSource, overrides: Schema, columns: Sequence[str] | None, skips_errors: bool):
        self.skips_errors = skips_errors
        self.records, self.overrides, self.columns = records, overrides, columns
        self.resolved_decoder: Decoder | None = None
        self._lock = Lock()

    def resolve(self, until_corruption: bool = False) -> Decoder:
        if self.resolved_decoder is not None:
            return self.resolved_decoder
        is_partial = False

        def collect_statistics(names: Sequence[str] | None) -> FeatureStatistics:
            nonlocal is_partial
            statistics = FeatureStatistics()
            try:
                return collect_full_statistics(self.records, names, statistics)
            except SchemaError as error:
                is_other_payload = error.record is not None and error.feature is None
                if (
                    self.skips_errors
                    and is_other_payload
                    and (statistics := _collect_example_statistics(self.records, names)).keys
                ):
                    return statistics
                raise
            except CorruptRecordError:
                if not until_corruption or not statistics.records:
                    raise
            is_partial = True  # The reader will reach the same corruption after the same records.
            return statistics

        with self._lock:
            decoder = self.resolved_decoder
            if decoder is None:
                schema = infer_from_statistics(collect_statistics, self.overrides, self.columns)
                reject_unknown_features = self.columns is None and not self.overrides
                decoder = ExampleDecoder(schema, reject_unknown_features, self.records.max_record_bytes)
                self.resolved_decoder = None if is_partial else decoder
            return decoder
