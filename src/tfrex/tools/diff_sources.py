import operator
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple, Unpack

import numpy as np

from tfrex.api import ReadOptions
from tfrex.codec.decoders import DecodeResult
from tfrex.columns.types import Array, Steps
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.errors import RowError
from tfrex.formatting.content import format_preview
from tfrex.formatting.records import StoredValue, format_value, parse_row
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.columns import Column
from tfrex.kernels.example.decoder import discover_columns
from tfrex.records.block import Block
from tfrex.records.record_source import RecordSource
from tfrex.schema.field import KIND_NAMES
from tfrex.storage.source_resolution import Source
from tfrex.tfds import find_dataset_directory
from tfrex.tools.feature_summary import FeatureCollector, summarize_features
from tfrex.tools.sources import iter_joined_blocks, open_records

_PREVIEW_WIDTH = 60
_KIND_BY_MASK = {1 << kind: kind for kind in KIND_NAMES}


class Change(NamedTuple):
    """The description of a feature in each source, or None if it is absent. `feature` is None for a non-Example.

    If the values differ only after a common prefix, `at` is that location, and the descriptions start there.
    """

    feature: str | None
    a: str | None
    b: str | None
    at: str = ""


_ChangedRows = list[tuple[int, list[Change]]]


class RecordDifference(NamedTuple):
    record: int  # The zero-based index in the whole source.
    changes: list[Change]


class DiffResult(NamedTuple):
    """`records` are the first that differ, and `has_more` says whether later ones do too."""

    same: bool
    count_a: int
    count_b: int
    schema: list[Change]
    records: list[RecordDifference]
    has_more: bool


def diff(a: Source, b: Source, *, limit: int = 5, **read_options: Unpack[ReadOptions]) -> DiffResult:
    """Compare two sources record by record, in one pass, and describe the first `limit` records that differ.

    Examples are compared by content, whatever their key order and encoding, and floats by their bits. Other payloads
    are compared as bytes. Sharding and compression are ignored. `split` applies to each TFDS directory.
    """
    records_a, records_b = _open_sources([a, b], read_options)
    collectors = FeatureCollector(), FeatureCollector()
    differences: list[RecordDifference] = []

    def compare_blocks(
        pair: tuple[Block, Block],
    ) -> tuple[tuple[Block, Block], _ChangedRows, list[DecodeResult | None]]:
        remaining = limit + 1 - len(differences) if all(map(len, pair)) else 0
        changed = list(islice(_find_changed_rows(pair[0].payloads, pair[1].payloads, 0), remaining))
        return (
            pair,
            changed,
            [collector.collect_block(block) for collector, block in zip(collectors, pair, strict=True)],
        )

    with (
        closing(iter_joined_blocks(records_a, "Comparing")) as blocks_a,
        closing(iter_joined_blocks(records_b)) as blocks_b,
    ):
        threads = min(records_a.threads, records_b.threads)
        results = ordered_map(
            compare_blocks, _pair_blocks(blocks_a, blocks_b), threads, lambda pair: 2 * pair[0].nbytes
        )
        with closing(results):
            for pair, changed, statistics in results:
                differences += [RecordDifference(collectors[0].records + row, changes) for row, changes in changed]
                del differences[limit + 1 :]
                for collector, block, collected in zip(collectors, pair, statistics, strict=True):
                    collector.add(block, collected)
    same = not differences and collectors[0].records == collectors[1].records
    schema = [] if same else _compare_schemas(*collectors)
    return DiffResult(
        same, collectors[0].records, collectors[1].records, schema, differences[:limit], len(differences) > limit
    )


def _open_sources(sources: list[Source], read_options: ReadOptions) -> Iterator[RecordSource]:
    are_tfds = [find_dataset_directory(source, read_options.get("storage_options")) is not None for source in sources]
    without_split: ReadOptions = {**read_options, "split": None}
    for source, is_tfds in zip(sources, are_tfds, strict=True):
        yield open_records(source, **(without_split if any(are_tfds) and not is_tfds else read_options))


def _pair_blocks(blocks_a: Iterator[Block], blocks_b: Iterator[Block]) -> Generator[tuple[Block, Block], None, None]:
    """Yield pairs of equal length, and then the rest of the longer source paired with an empty block."""
    a = b = empty = Block.from_payloads(Spans.of(()))
    while True:
        a, b = a or next(filter(len, blocks_a), empty), b or next(filter(len, blocks_b), empty)
        if not a and not b:
            return
        if a and b:
            size = min(len(a), len(b))
            yield a.slice(0, size), b.slice(0, size)
            a, b = a.slice(size, len(a)), b.slice(size, len(b))
        else:
            yield a, b
            a = b = empty


def _find_changed_rows(a: Spans, b: Spans, first_row: int) -> Iterator[tuple[int, list[Change]]]:
    """Yield the index and changes of each differing row, by bisection, since comparing whole blocks is fast."""
    if _have_equal_bytes(a, b) or _have_equal_columns(a, b):
        return
    if half := len(a) // 2:
        yield from _find_changed_rows(a.slice(0, half), b.slice(0, half), first_row)
        yield from _find_changed_rows(a.slice(half, len(a)), b.slice(half, len(b)), first_row + half)
    elif changes := _compare_records(a[0], b[0]):
        yield first_row, changes


def _have_equal_bytes(a: Spans, b: Spans) -> bool:
    return (
        a.nbytes == b.nbytes and np.array_equal(a.get_offsets(), b.get_offsets()) and np.array_equal(a.join(), b.join())
    )


def _have_equal_columns(a: Spans, b: Spans) -> bool:
    """Return True if the decoded columns are equal. False may be a false negative."""
    try:
        left, right = ({(c.key, c.steps is not None): c for c in discover_columns(payloads)} for payloads in (a, b))
    except RowError:
        return False
    return left.keys() == right.keys() and all(_are_columns_equal(left[key], right[key]) for key in left)


def _are_columns_equal(a: Column, b: Column) -> bool:
    if not (np.array_equal(a.get_row_kinds(), b.get_row_kinds()) and np.array_equal(a.get_offsets(), b.get_offsets())):
        return False
    if a.steps is not None:
        return _are_columns_equal(a.steps, b.steps)
    if (kind := _KIND_BY_MASK.get(a.kinds)) is None:
        return not a.total
    left, right = a.get_values(kind), b.get_values(kind)
    return (
        _have_equal_bytes(left, right)
        if isinstance(left, Spans)
        else np.array_equal(_view_bits(left), _view_bits(right))
    )


def _view_bits(values: Array) -> Array:
    return values.view(f"u{values.itemsize}")


def _compare_records(a: bytes, b: bytes) -> list[Change]:
    left, right = parse_row(a), parse_row(b)
    if left is None or right is None:
        location, preview_a, preview_b = _compare_bytes(a, b)
        return [Change(None, preview_a, preview_b, location)]
    changes = []
    for name in sorted(left.keys() | right.keys()):
        if name not in left:
            changes.append(Change(name, None, _describe_value(right[name])))
        elif name not in right:
            changes.append(Change(name, _describe_value(left[name]), None))
        elif not _are_values_equal(left[name], right[name]):
            changes.append(_describe_change(name, left[name], right[name]))
    return changes


def _are_values_equal(a: StoredValue, b: StoredValue) -> bool:
    if isinstance(a, Steps) and isinstance(b, Steps):
        return len(a) == len(b) and all(map(_are_values_equal, a, b))
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.dtype == b.dtype and a.tobytes() == b.tobytes()
    return type(a) is type(b) and a == b


def _describe_change(name: str, a: Any, b: Any) -> Change:
    if _describe_value(a) != _describe_value(b):
        return Change(name, _describe_value(a), _describe_value(b))
    # Equal descriptions imply the same kind and length, so the difference is in the truncated part.
    if isinstance(a, Steps):
        step = next(i for i in range(len(a)) if not _are_values_equal(a[i], b[i]))
        change = _describe_change(name, a[step], b[step])
        return change._replace(at=", ".join(filter(None, [f"step {step}", change.at])))
    differing = _view_bits(a) != _view_bits(b) if isinstance(a, np.ndarray) else list(map(operator.ne, a, b))
    index = int(np.argmax(differing))
    locations = [f"value {index}"] if len(a) > 1 else []
    if isinstance(a, np.ndarray):
        return Change(name, str(a[index]), str(b[index]), ", ".join(locations))
    byte_location, left, right = _compare_bytes(a[index], b[index])
    return Change(name, left, right, ", ".join(filter(None, [*locations, byte_location])))


def _compare_bytes(a: bytes, b: bytes) -> tuple[str, str, str]:
    """Return a location and two previews. If the previews would be equal, they start at the first differing byte."""
    start, location = 0, ""
    if format_preview(a, _PREVIEW_WIDTH) == format_preview(b, _PREVIEW_WIDTH):
        size = min(len(a), len(b))
        start = int(np.append(np.frombuffer(a, np.uint8, size) != np.frombuffer(b, np.uint8, size), True).argmax())
        location = f"byte {start}"
    return location, format_preview(a[start:], _PREVIEW_WIDTH), format_preview(b[start:], _PREVIEW_WIDTH)


def _describe_value(value: StoredValue) -> str:
    return " ".join(filter(None, format_value(value, _PREVIEW_WIDTH)))


def _compare_schemas(a: FeatureCollector, b: FeatureCollector) -> list[Change]:
    if a.error is not None or b.error is not None:
        return []
    left, right = (
        {
            name: " ".join(
                filter(None, [feature.type, feature.shape, "optional" if feature.present < collector.records else ""])
            )
            for name, feature in summarize_features(collector.statistics).items()
        }
        for collector in (a, b)
    )
    changes = [Change(name, left.get(name), right.get(name)) for name in sorted(left.keys() | right.keys())]
    return [change for change in changes if change.a != change.b]
