from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple, Unpack

import numpy as np

from tfrex.api import ReadOptions
from tfrex.api import open as open_dataset
from tfrex.errors import SchemaError
from tfrex.formatting.content import ContentInfo, identify_content
from tfrex.formatting.quantities import format_size_range
from tfrex.inference.feature_statistics import FeatureKey, FeatureStatistics
from tfrex.inference.infer_schema import infer_from_statistics, load_stored_statistics
from tfrex.kernels.example.columns import Kind
from tfrex.kernels.example.decoder import decode_columns
from tfrex.records.block import Block
from tfrex.records.file_source import FileSource
from tfrex.records.record_source import RecordSource
from tfrex.schema.schema import Schema
from tfrex.storage.source_resolution import Source
from tfrex.tfds.dataset_directory import FEATURES_FILE, find_dataset_directory
from tfrex.tools.feature_summary import FeatureCollector, FeatureSummary, summarize_features
from tfrex.tools.sources import iter_joined_blocks, open_records, slice_blocks

_MAX_SAMPLES = 32
_MAX_LABELS = 4


class SchemaDescription(NamedTuple):
    """The features of `records` records. If no single schema matches them, `schema` is None and `problem` says why.

    For a TFDS directory, `schema` is the declared one. If the payloads are not Examples, `payload` is the first one.
    """

    records: int
    features: list[FeatureSummary]
    schema: Schema | None
    problem: SchemaError | None = None
    payload: bytes | None = None


def schema(
    source: Source,
    *,
    limit: int | None = None,
    columns: Sequence[str] | None = None,
    **read_options: Unpack[ReadOptions],
) -> SchemaDescription:
    """Describe all records, or the first `limit`. Content types are detected from each feature's first values."""
    records = open_records(source, **read_options)
    samples: dict[FeatureKey, list[ContentInfo]] = defaultdict(list)
    last_statistics: list[FeatureStatistics] = []

    def collect_statistics(names: Sequence[str] | None) -> FeatureStatistics:
        last_statistics.clear()
        last_statistics.append(_collect_statistics(records, limit, names, samples))
        return last_statistics[0]

    inferred, problem = None, None
    try:
        inferred = infer_from_statistics(collect_statistics, Schema(), columns)
    except _NotAnExampleError as error:
        return SchemaDescription(0, [], None, *error.args)
    except SchemaError as error:
        if not last_statistics:
            raise
        problem = error
    keys, features = last_statistics[0].get_names(), summarize_features(last_statistics[0])
    names = Schema(dict.fromkeys(features, "null")).select(columns) if columns and features else features
    declared = _read_declared_schema(source, columns, read_options)
    fields = {field.key or name: field for name, field in (declared or Schema()).leaves().items()}
    described = [
        features[name]._replace(
            content=_describe_content(samples[keys[name]], features[name]),
            declared=repr(fields[name]) if name in fields else "",
        )
        for name in names
    ]
    return SchemaDescription(last_statistics[0].records, described, declared or inferred, problem)


class _NotAnExampleError(Exception):
    """Its arguments are the decoder's error and the first payload."""


def _collect_statistics(
    records: RecordSource, limit: int | None, names: Sequence[str] | None, samples: dict[FeatureKey, list[ContentInfo]]
) -> FeatureStatistics:
    """If an index stores the statistics, stop as soon as every bytes feature has a sample."""
    stored = load_stored_statistics(records, names) if limit is None and isinstance(records, FileSource) else None
    collector = FeatureCollector(names)
    blocks = slice_blocks(iter_joined_blocks(records, "Reading"), 0, limit)
    with closing(collector.collect_blocks(blocks, records.threads)) as blocks:
        for block in blocks:
            if collector.error is not None:
                if collector.has_too_many_keys or collector.statistics.keys:
                    raise collector.error
                raise _NotAnExampleError(collector.error, next(filter(None, block.payloads)))
            _sample_contents(block, collector.statistics, samples)
            if stored is not None and all(
                samples[key] for key in _get_bytes_keys(stored) if not names or key[0] in names
            ):
                return stored
    return collector.statistics


def _read_declared_schema(source: Source, columns: Sequence[str] | None, read_options: ReadOptions) -> Schema | None:
    directory = find_dataset_directory(source, read_options.get("storage_options"))
    if directory is None or directory.read(FEATURES_FILE) is None:
        return None
    options: ReadOptions = {**read_options, "split": read_options.get("split") or "all"}
    return open_dataset(source, columns=columns, **options).schema


def _get_bytes_keys(statistics: FeatureStatistics) -> list[FeatureKey]:
    return [key for key, entry in statistics.keys.items() if entry.has_bytes]


def _sample_contents(block: Block, statistics: FeatureStatistics, samples: dict[FeatureKey, list[ContentInfo]]) -> None:
    if pending_keys := [key for key in _get_bytes_keys(statistics) if len(samples[key]) < _MAX_SAMPLES]:
        columns = decode_columns(block.payloads, [(name.encode(), is_list) for name, is_list in pending_keys])
        for key, column in zip(pending_keys, columns, strict=True):
            cells = column if column.steps is None else column.steps
            if cells.kinds == 1 << Kind.BYTES:
                values = cells.get_values(Kind.BYTES)
                nonempty = np.flatnonzero(np.diff(values.get_offsets()))[: _MAX_SAMPLES - len(samples[key])]
                samples[key] += map(identify_content, values.take(nonempty))


def _describe_content(samples: list[ContentInfo], feature: FeatureSummary) -> str:
    """Return, for example, "JPEG image, 640x480, 48.0 kB to 61.3 kB"."""
    if "string" in feature.dtypes:
        return "text"
    if not samples:
        return "empty" if feature.dtypes == ["bytes"] and feature.longest else ""
    labels = [label for label, _ in Counter(sample.label for sample in samples).most_common(_MAX_LABELS)]
    if labels == ["text"]:
        return "text, and some binary"
    details = {sample.detail for sample in samples}
    sizes = [sample.size for sample in samples]
    parts = [" or ".join(labels), details.pop() if len(details) == 1 else "", format_size_range(min(sizes), max(sizes))]
    return ", ".join(filter(None, parts))
