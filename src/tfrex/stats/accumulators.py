"""The running totals of `stats`. Threads process blocks, and one thread merges them in order, for determinism."""

import math
import struct
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from tfrex.columns.types import FEATURE_LIST_PREFIX, Array
from tfrex.errors import RowError
from tfrex.formatting.content import identify_content
from tfrex.inference.feature_statistics import MAX_KEYS, FeatureKey, name_keys
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.columns import Column, Kind
from tfrex.kernels.example.decoder import discover_columns, find_examples
from tfrex.kernels.statistics.accumulators import (
    FeatureAccumulator,
    ValueAccumulator,
    accumulate_column,
    accumulate_values,
    get_span_sizes,
)
from tfrex.kernels.statistics.frequent_items import FrequentItemsSketch
from tfrex.kernels.statistics.histogram import Distribution
from tfrex.schema.field import KIND_NAMES
from tfrex.stats.results import FeatureStats, Histogram, NumericSummary, Stats, TopValue, ValueStats, WireField

# The first features get large frequent-item sketches and the rest small ones, which bounds the memory for wide data.
_MAX_LARGE_SKETCHES = 128
_LARGE_CAPACITY = 4096
_SMALL_CAPACITY = 32
_MAX_DIRECT_SKETCHES = 16
_UNLIMITED_KEYS = 1 << 30  # More than a record can hold.
_CONTENT_SAMPLES = 32
_FIELD_SAMPLES = 1000
_MAX_WIRE_FIELDS = 100
_WIRE_TYPES = {0: "integer", 1: "64-bit number", 2: "bytes, text or message", 3: "group", 5: "32-bit number"}


class BlockStatistics(NamedTuple):
    """The statistics of one block. `others` covers the records that are not Examples."""

    sizes: Array
    keys: list[str]  # Including those that were not selected.
    features: list[tuple[FeatureKey, FeatureAccumulator | Column]]
    others: ValueAccumulator | None


def accumulate_block(payloads: Spans, columns: Sequence[str] | None = None) -> BlockStatistics:
    """Compute the statistics of `payloads`. `columns` selects features by name, or by prefix up to a slash."""
    others = None
    try:
        decoded = discover_columns(payloads, _UNLIMITED_KEYS)
    except RowError:
        is_example = np.frombuffer(find_examples(payloads), bool)
        decoded = discover_columns(payloads.take(np.flatnonzero(is_example)), _UNLIMITED_KEYS)
        rest = payloads.take(np.flatnonzero(~is_example))
        others = accumulate_values(Kind.BYTES, rest, len(rest), 1)
    keys = [column.key for column in decoded]
    if columns is not None:
        decoded = [column for column in decoded if any(matches_column(column.key, name) for name in columns)]
    # Past the limit, most keys will be dropped, so their columns are accumulated only if they are kept.
    accumulators: list[FeatureAccumulator | Column] = [*map(accumulate_column, decoded[:MAX_KEYS]), *decoded[MAX_KEYS:]]
    features = [
        ((column.key, column.steps is not None), accumulator)
        for column, accumulator in zip(decoded, accumulators, strict=True)
    ]
    return BlockStatistics(get_span_sizes(payloads), keys, features, others)


def matches_column(key: str, column: str) -> bool:
    return key in (column, column.removeprefix(FEATURE_LIST_PREFIX)) or key.startswith(f"{column.rstrip('/')}/")


class StatsAccumulator:
    """Merges BlockStatistics, and gives the result so far at any time. It is not thread-safe."""

    def __init__(self) -> None:
        self.records = self._nbytes = 0
        self._sizes = Distribution()
        self._features: dict[FeatureKey, FeatureAccumulator] = {}
        self._others = ValueAccumulator(Kind.BYTES, FrequentItemsSketch(_LARGE_CAPACITY))
        self._labels: defaultdict[FeatureKey | None, Counter[str]] = defaultdict(Counter)
        self._sampled_payloads = 0
        self._fields: Counter[tuple[int, str]] = Counter()
        self._more_features = False
        self._sketch_count = self._direct_sketch_count = 0

    def add(self, part: BlockStatistics) -> None:
        self.records += len(part.sizes)
        self._nbytes += int(part.sizes.sum())
        self._sizes.add(part.sizes)
        if part.others is not None:
            self._add_others(part.others)
        for key, block_feature in part.features:
            if (feature := self._features.get(key)) is None:
                if len(self._features) == MAX_KEYS:
                    self._more_features = True
                    continue
                feature = self._features[key] = FeatureAccumulator(key[1])
            accumulator = (
                block_feature if isinstance(block_feature, FeatureAccumulator) else accumulate_column(block_feature)
            )
            if (binary := feature.add(accumulator, self._create_sketch)) is not None:
                self._sample_content(key, binary)

    def _add_others(self, block_values: ValueAccumulator) -> None:
        self._others.add(block_values)
        if block_values.first_binary >= 0:
            self._sample_content(None, block_values)
        for payload in islice(block_values.values, _FIELD_SAMPLES - self._sampled_payloads):
            self._sampled_payloads += 1
            self._fields.update(_get_wire_field_types(payload))

    def _sample_content(self, key: FeatureKey | None, block_values: ValueAccumulator) -> None:
        labels, values = self._labels[key], block_values.values
        if labels.total() < _CONTENT_SAMPLES:
            for index in sorted({block_values.first_binary, *range(0, len(values), len(values) // 8 + 1)}):
                labels[identify_content(values[index]).label] += 1

    def _create_sketch(self, block_values: ValueAccumulator) -> FrequentItemsSketch:
        direct = (
            block_values.kind == Kind.INT64
            and block_values.longest > 1
            and self._direct_sketch_count < _MAX_DIRECT_SKETCHES
        )
        self._direct_sketch_count += direct
        self._sketch_count += 1
        return FrequentItemsSketch(
            _LARGE_CAPACITY if self._sketch_count <= _MAX_LARGE_SKETCHES else _SMALL_CAPACITY, direct
        )

    def get_result(self, top: int) -> Stats:
        fields = sorted(self._fields.most_common(_MAX_WIRE_FIELDS))
        return Stats(
            records=self.records,
            nbytes=self._nbytes,
            record_sizes=summarize_distribution(self._sizes),
            features={name: self._summarize_feature(key, top) for name, key in name_keys(self._features).items()},
            more_features=self._more_features,
            other_payloads=self._summarize_values(None, self._others, top) if self._others.lists else None,
            wire_fields=[WireField(number, kind, count, self._sampled_payloads) for (number, kind), count in fields],
        )

    def _summarize_feature(self, key: FeatureKey, top: int) -> FeatureStats:
        feature = self._features[key]
        kinds = [self._summarize_values(key, t, top) for t in sorted(feature.kinds, key=lambda t: (-t.lists, t.kind))]
        return FeatureStats(
            present=feature.present,
            missing=self.records - self._others.lists - feature.present,
            nbytes=feature.nbytes,
            lengths=summarize_distribution(feature.lengths),
            steps=None if feature.steps is None else summarize_distribution(feature.steps),
            values=kinds[0] if kinds else None,
            other_kinds=kinds[1:],
        )

    def _summarize_values(self, key: FeatureKey | None, accumulator: ValueAccumulator, top: int) -> ValueStats:
        summary, is_bytes = summarize_distribution(accumulator.distribution), accumulator.kind == Kind.BYTES
        dtype, content = KIND_NAMES[accumulator.kind], []
        if accumulator.first_binary >= 0:
            content = [label for label, _ in self._labels[key].most_common()]
        elif is_bytes and summary.count:
            dtype, content = ("string", ["text"]) if summary.max else (dtype, ["empty"])
        top_items = [] if accumulator.frequent is None else accumulator.frequent.get_most_frequent(top, is_bytes)
        return ValueStats(
            dtype=dtype,
            lists=accumulator.lists,
            count=summary.count + summary.nan + summary.infinite,
            numbers=None if is_bytes else summary,
            sizes=summary if is_bytes else None,
            content=content,
            distinct=None if accumulator.frequent is None else accumulator.frequent.count_distinct(),
            top=[
                TopValue(_decode_sketch_key(value, dtype), count, not max_error)
                for value, count, max_error in top_items
            ],
        )


def _get_wire_field_types(payload: bytes) -> set[tuple[int, str]]:
    from tfrex.formatting.wire_fields import parse_wire_fields

    fields = islice(parse_wire_fields(payload) or (), 1 << 12)
    return {(field.field_number, _WIRE_TYPES[field.wire_type]) for field in fields}


def _decode_sketch_key(key: int | bytes, dtype: str) -> int | float | str | bytes:
    if isinstance(key, bytes):
        return key.decode() if dtype == "string" else key
    return struct.unpack("<f", key.to_bytes(4, "little"))[0] if dtype == "float32" else key


def summarize_distribution(numbers: Distribution) -> NumericSummary:
    if not numbers.count:
        return NumericSummary(0, None, None, None, None, 0, numbers.nans, numbers.infinities, Histogram([], []))
    counts = numbers.get_counts()
    width = 2.0**numbers.exponent if numbers.is_float else 1 << numbers.exponent
    histogram = Histogram([(numbers.first_bin + i) * width for i in range(len(counts) + 1)], counts)
    low, high = numbers.get_bounds()
    std = math.sqrt(numbers.squares / numbers.count)
    return NumericSummary(
        numbers.count, low, high, numbers.mean(), std, numbers.zeros, numbers.nans, numbers.infinities, histogram
    )
