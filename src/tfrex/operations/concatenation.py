"""`tfrex.concatenate`: several sources in sequence, each with its own decoder."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from tfrex.codec.decoders import Decoder
from tfrex.columns.types import Array, Batch, concatenate_rows, take_rows, to_numpy
from tfrex.errors import RowError, SchemaError
from tfrex.kernels.common.spans import Spans
from tfrex.operations.derived_decoder import project_batch, unwrap_masked_arrays
from tfrex.records.block import Block, RowBlock
from tfrex.records.record_source import BlockLoadTask, FingerprintPart, LayoutOptions, RecordSource, RowGroupLayout
from tfrex.records.subset import Subset
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema


class ConcatenatedBlock(RowBlock):
    """Row `i` is row `rows[i]` of `blocks[parts[i]]`. `blocks` is keyed by the index of the source."""

    __slots__ = ("blocks", "parts", "rows")

    def __init__(self, blocks: dict[int, Any], parts: Array, rows: Array, error: Exception | None = None):
        self.blocks, self.parts, self.rows, self.error = blocks, parts, rows, error
        self.locate = lambda row: blocks[int(parts[row])].locate(int(rows[row]))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def nbytes(self) -> int:
        blocks = self.blocks.values()
        return sum(block.nbytes for block in blocks) * len(self) // max(1, sum(map(len, blocks)))

    def slice(self, start: int, stop: int) -> "ConcatenatedBlock":
        return ConcatenatedBlock(self.blocks, self.parts[start:stop], self.rows[start:stop])

    def take(self, rows: Array) -> "ConcatenatedBlock":
        return ConcatenatedBlock(self.blocks, self.parts[rows], self.rows[rows])

    def join(self, others: Sequence["ConcatenatedBlock"]) -> "ConcatenatedBlock":
        if not others:
            return self
        groups: dict[int, list[Any]] = {}
        for block in (self, *others):
            for part, _, selected in block.iter_parts():
                groups.setdefault(part, []).append(selected)
        parts = np.concatenate([block.parts for block in (self, *others)])
        return _interleave_blocks({part: first.join(rest) for part, (first, *rest) in groups.items()}, parts)

    def iter_parts(self) -> Iterator[tuple[int, Array, Any]]:
        """Yield the index of each source that has rows here, the positions of those rows, and their block."""
        for part, positions in _group_positions(self.parts):
            yield part, positions, self.blocks[part].take(self.rows[positions])


def _group_positions(parts: Array) -> Iterator[tuple[int, Array]]:
    """Yield each distinct value of `parts` with its ascending positions."""
    order = np.argsort(parts, kind="stable")
    for start, stop in pairwise(np.flatnonzero(np.diff(parts[order], prepend=-1, append=-1)).tolist()):
        yield int(parts[order[start]]), order[start:stop]


def _interleave_blocks(blocks: dict[int, Any], parts: Array) -> ConcatenatedBlock:
    """Take the next row of `blocks[part]` for each of `parts`, up to the first row that could not be read."""
    rows, stop, error = np.empty(len(parts), np.int64), len(parts), None
    for part, positions in _group_positions(parts):
        rows[positions], block = np.arange(len(positions)), blocks[part]
        if len(block) < len(positions) and positions[len(block)] < stop:
            stop, error = positions[len(block)], block.error
    return ConcatenatedBlock(blocks, parts[:stop], rows[:stop], error)


class ConcatenatedSource(RecordSource):
    """With `shares_decoder`, all parts have one decoder of payloads, and the blocks are ordinary Blocks."""

    def __init__(self, parts: Sequence[RecordSource], shares_decoder: bool):
        self.parts, self._shares_decoder = parts, shares_decoder
        self.files = [file for part in parts for file in part.files]
        self.threads, self.concurrency = min(part.threads for part in parts), max(part.concurrency for part in parts)
        self.shuffle_bytes = max(part.shuffle_bytes for part in parts)

    def count(self, at_most: int | None = None) -> int:
        return int(self._get_bounds(at_most)[-1])

    def plan_reads(self, multiple: int, max_rows: int) -> Generator[BlockLoadTask, None, None]:
        for index, part in enumerate(self.parts):
            with closing(part.plan_reads(multiple, max_rows)) as tasks:
                for task in tasks:
                    yield task if self._shares_decoder else task._replace(load=partial(_load_part, index, task))

    def take(self, rows: Array) -> Any:
        parts, part_rows = self.locate_rows(rows)
        blocks = {part: self.parts[part].take(part_rows[positions]) for part, positions in _group_positions(parts)}
        block = _interleave_blocks(blocks, parts)
        if not self._shares_decoder:
            return block
        first, *others = [selected for _, _, selected in block.iter_parts()] or [Block.from_payloads(Spans.of(()))]
        joined = first.join(others).take(np.argsort(np.argsort(block.parts, kind="stable")))
        joined.error = block.error
        return joined

    def get_sizes(self, rows: Array) -> Array:
        parts, part_rows = self.locate_rows(rows)
        sizes = np.empty(len(rows), np.int64)
        for part, positions in _group_positions(parts):
            sizes[positions] = self.parts[part].get_sizes(part_rows[positions])
        return sizes

    def count_bytes(self) -> int:
        return sum(part.count_bytes() for part in self.parts)

    def has_random_access(self) -> bool:
        return all(part.has_random_access() for part in self.parts)

    def get_layout(self, options: LayoutOptions) -> RowGroupLayout:
        bounds, layouts, lane_count = self._get_bounds(None), [], 0
        for part, start, stop in zip(self.parts, bounds, bounds[1:], strict=False):
            if start < stop:
                layout = part.get_layout(options)
                layouts.append((start, layout._replace(lanes=layout.lanes + lane_count)))
                lane_count += int(layout.lanes.max()) + 1
        order = None
        if any(layout.order is not None for _, layout in layouts):
            order = np.concatenate(
                [start + (np.arange(item.bounds[-1]) if item.order is None else item.order) for start, item in layouts]
            )
        return RowGroupLayout(
            np.concatenate([*(start + layout.bounds[:-1] for start, layout in layouts), bounds[-1:]]),
            np.concatenate([layout.nbytes for _, layout in layouts]),
            np.concatenate([layout.lanes for _, layout in layouts]),
            order,
        )

    def get_fingerprint(self) -> list[FingerprintPart]:
        return [
            item._replace(text=f"{index}:{item.text}")
            for index, part in enumerate(self.parts)
            for item in part.get_fingerprint()
        ]

    def locate_rows(self, rows: Array) -> tuple[Array, Array]:
        """Return the part of each of `rows`, and its index in that part."""
        bounds = self._get_bounds(int(rows.max(initial=0)) + 1)
        parts = np.searchsorted(bounds, rows, "right") - 1
        return parts, rows - bounds[parts]

    def _get_bounds(self, at_most: int | None) -> Array:
        """Return the first row of each part and then the row count, counting only up to `at_most` rows."""
        bounds = [0]
        for part in self.parts:
            if at_most is None or bounds[-1] < at_most:
                bounds.append(bounds[-1] + part.count(None if at_most is None else at_most - bounds[-1]))
        return np.array(bounds)


def _load_part(index: int, task: BlockLoadTask) -> Any:
    block = task.load()
    return ConcatenatedBlock({index: block}, np.full(len(block), index), np.arange(len(block)), block.error)


def split_concatenation(records: RecordSource) -> list[tuple[int, RecordSource]]:
    """Return the rows of a concatenation, or of a subset of one, as runs of one part, each with the part's index."""
    if isinstance(records, ConcatenatedSource):
        return list(enumerate(records.parts))
    rows = np.arange(records.count())
    while isinstance(records, Subset):
        rows, records = records.get_parent_rows(rows), records.parent
    assert isinstance(records, ConcatenatedSource)
    parts, rows = records.locate_rows(rows)
    runs = pairwise(np.flatnonzero(np.diff(parts, prepend=-1, append=-1)).tolist())
    subsets = [(int(parts[start]), rows[start:stop]) for start, stop in runs] or [(0, rows)]
    return [(part, Subset(records.parts[part], part_rows)) for part, part_rows in subsets]


class ConcatenatedDecoder(Decoder):
    """Decodes the rows of a ConcatenatedBlock with the decoders of their sources."""

    def __init__(self, *parts: Decoder):
        self.parts, self.schema = parts, parts[0].schema
        for index, part in enumerate(parts[1:], 1):
            validate_same_batch_types(parts[0].schema.leaves(), fields := part.schema.leaves(), index)
            self.schema = self.schema.map(partial(_merge_fields, index, fields))
        self.max_bytes = min(part.max_bytes for part in parts)
        self.needs_seeds = any(part.needs_seeds for part in parts)
        self.row_bytes, self.max_rows = max(part.row_bytes for part in parts), min(part.max_rows for part in parts)

    def with_schema(self, schema: Schema) -> Decoder:
        fields = self.schema.leaves()
        encoded = {name for name, field in schema.leaves().items() if field != fields.get(name)}
        parts = [
            part.with_schema(part.schema.map(lambda name, field: field.as_stored() if name in encoded else field))
            for part in self.parts
        ]
        is_supported = all(part is not original for part, original in zip(parts, self.parts, strict=True))
        return ConcatenatedDecoder(*parts) if is_supported else self

    def to_batch(self, block: ConcatenatedBlock) -> Batch:
        return self._decode_parts(block, self.schema, lambda decoder, rows, _: decoder.to_batch(rows))

    def to_seeded_batch(self, block: ConcatenatedBlock, seeds: Array) -> Batch:
        return self._decode_parts(
            block, self.schema, lambda decoder, rows, positions: decoder.to_seeded_batch(rows, seeds[positions])
        )

    def to_columns(self, block: ConcatenatedBlock) -> Batch:
        if not self._has_one_arrow_schema:
            return unwrap_masked_arrays(self.to_batch(block))
        is_mixed = len(block.blocks) > 1

        def decode(decoder: Decoder, rows: RowBlock, positions: Array) -> Batch:
            return to_numpy(decoder.to_columns(rows)) if is_mixed else decoder.to_columns(rows)

        return unwrap_masked_arrays(self._decode_parts(block, self.arrow_compatible_schema, decode))

    @cached_property
    def arrow_compatible_schema(self) -> Schema:
        keeps_encoded = self._has_one_arrow_schema and not self.parts[0].arrow_decodes_all
        return super().arrow_compatible_schema if keeps_encoded else self.schema

    @cached_property
    def _has_one_arrow_schema(self) -> bool:
        """False if one part passes a value to Arrow as it is stored, and another has only its decoded form."""
        schemas = [part.arrow_compatible_schema.leaves() for part in self.parts]
        types = [{name: _get_batch_type(field) for name, field in fields.items()} for fields in schemas]
        return all(item == types[0] for item in types)

    def _decode_parts(
        self, block: ConcatenatedBlock, schema: Schema, decode: Callable[[Decoder, Any, Array], Batch]
    ) -> Batch:
        batches, errors = [], []
        for part, positions, rows in block.iter_parts():
            try:
                batches.append(project_batch(decode(self.parts[part], rows, positions), schema))
            except RowError as error:
                errors.append(RowError(int(positions[error.row]), error.reason, error.feature))
        if errors:
            raise min(errors, key=lambda error: error.row)
        if len(batches) < 2:
            return batches[0] if batches else {}
        return take_rows(concatenate_rows(batches), np.argsort(np.argsort(block.parts, kind="stable")))


def validate_same_batch_types(first: dict[str, Field], other: dict[str, Field], index: int) -> None:
    for name in first | other:
        expected, found = first.get(name), other.get(name)
        if expected is None or found is None or _get_batch_type(expected) != _get_batch_type(found):
            raise _create_mismatch_error(name, expected, found, index)


def _merge_fields(index: int, fields: dict[str, Field], name: str, first: Field) -> Field:
    """Return a field for the values of both datasets. It has an encoding only if they are stored alike."""
    other = fields[name]
    if first.labels and other.labels and first.labels != other.labels:
        raise _create_mismatch_error(name, first, other, index)
    if replace(other, key=first.key, labels=first.labels) == first or not (first.encoding or other.encoding):
        return first
    try:
        plain = Field(first.dtype, first.outer + first.value_shape, optional=first.optional and first.default is None)
    except ValueError:
        raise _create_mismatch_error(name, first, other, index) from None
    return replace(plain, sequence=first.sequence, optional_steps=first.optional_steps, labels=first.labels)


def _create_mismatch_error(name: str, expected: Field | None, found: Field | None, index: int) -> SchemaError:
    reason = f"dataset {index} has {found or 'no such feature'}, and the first has {expected or 'none'}"
    hint = "give them the same fields with schema=, overrides=, columns= or steps(transform=)"
    return SchemaError(f"{reason}; {hint}", feature=name)


def _get_batch_type(field: Field) -> tuple[object, ...]:
    """Return the attributes that determine the type of `field` in a batch."""
    masked = field.optional and field.default is None
    return field.dtype, field.outer + field.value_shape, masked, field.sequence, field.optional_steps
