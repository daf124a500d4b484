"""`Dataset.map`: a decoder that applies a function to the batches of another."""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from tfrex.codec.decode_errors import DecodeErrorHandler
from tfrex.codec.decoders import Decoder
from tfrex.codec.ordered_decode import decode_in_order
from tfrex.columns.types import Array, Batch
from tfrex.errors import SchemaError
from tfrex.operations.derived_decoder import unwrap_masked_arrays
from tfrex.operations.mapped_columns import conform_column, infer_field
from tfrex.records.record_source import RecordSource
from tfrex.schema.schema import Schema

MapFunction = Callable[[Any], Mapping[str, object]]

_FIRST_BATCH_ROWS = 256


class MappedDecoder(Decoder):
    def __init__(self, parent: Decoder, function: MapFunction, schema: Schema):
        self._parent, self._function, self.schema, self.max_bytes = parent, function, schema, parent.max_bytes
        self.arrow_compatible_schema = schema  # The results have no stored form.
        self.max_rows, self.needs_seeds = min(self.max_rows, parent.max_rows), parent.needs_seeds

    def to_batch(self, block: Any) -> Batch:
        if not len(block):
            return {}
        return _conform_batch(self._function(self._parent.to_batch(block)), self.schema, len(block), "")

    def to_seeded_batch(self, block: Any, seeds: Array) -> Batch:
        return _conform_batch(self._function(self._parent.to_seeded_batch(block, seeds)), self.schema, len(block), "")

    def to_columns(self, block: Any) -> Batch:
        return unwrap_masked_arrays(self.to_batch(block))


def create_mapped_decoder(
    function: MapFunction, schema: Schema | None, records: RecordSource, skips_errors: bool, parent: Decoder
) -> MappedDecoder:
    """Without `schema`, infer one from the result for the first batch of `records`."""
    if schema is not None:
        return MappedDecoder(parent, function, schema)
    if records.is_one_pass:
        raise TypeError("map needs schema= for a stream that cannot seek, since inference would consume its first rows")
    # The pass that delivers the rows reports their errors.
    handler = DecodeErrorHandler(lambda error: None) if skips_errors else None
    tasks = records.plan_reads(row_count := min(_FIRST_BATCH_ROWS, parent.max_rows), row_count)
    with closing(decode_in_order(parent.to_batch, tasks, 1, error_handler=handler)) as results:
        first = next(results, None)
    if first is None:
        raise SchemaError("map cannot infer a schema from a dataset with no rows; pass schema=")
    inputs = _flatten_columns(first.result) if isinstance(first.result, dict) else {}
    result, fields = _validate_mapping(function(first.result), ""), parent.schema.leaves()

    def infer_schema(columns: Mapping[str, object], prefix: str) -> Schema:
        entries: dict[str, object] = {}
        for key, column in columns.items():
            name = f"{prefix}{key}"
            if isinstance(column, Mapping):
                entries[key] = infer_schema(column, f"{name}/")
            elif name in inputs and inputs[name] is column:
                entries[key] = fields[name]  # Keeps the labels and the encoding.
            else:
                entries[key] = infer_field(column, name)
        return Schema(entries)

    return MappedDecoder(parent, function, infer_schema(result, ""))


def _flatten_columns(batch: Mapping[str, object], prefix: str = "") -> dict[str, object]:
    columns: dict[str, object] = {}
    for name, column in batch.items():
        columns |= _flatten_columns(column, f"{prefix}{name}/") if isinstance(column, dict) else {prefix + name: column}
    return columns


def _validate_mapping(result: object, prefix: str) -> Mapping[str, object]:
    if not isinstance(result, Mapping):
        reason = f"the function of map must return a dict of columns, found {type(result).__name__}"
        raise SchemaError(reason, feature=prefix[:-1] or None)
    return result


def _conform_batch(result: object, schema: Schema, row_count: int, prefix: str) -> Batch:
    columns = _validate_mapping(result, prefix)
    if columns.keys() != schema.keys():
        reason = f"the function of map returned the columns {list(columns)}, expected {list(schema)}"
        raise SchemaError(reason, feature=prefix[:-1] or None)
    return {
        name: _conform_batch(columns[name], entry, row_count, f"{prefix}{name}/")
        if isinstance(entry, Schema)
        else conform_column(columns[name], entry, row_count, prefix + name)
        for name, entry in schema.items()
    }
