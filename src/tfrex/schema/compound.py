"""Schemas of compound fields, which occupy several keys: lists of lists, and arrays stored with their shapes."""

from collections.abc import Iterator

from tfrex.schema.field import ROW_LENGTHS_PART, Field
from tfrex.schema.schema import Schema


def get_part_schema(field: Field) -> Schema:
    return Schema(field.get_parts())


def get_counting_fields(entry: Field | Schema) -> Iterator[Field]:
    """Yield the single-key fields that have one item for each item of the outermost list of `entry`."""
    if isinstance(entry, Schema):
        for part in entry.values():
            yield from get_counting_fields(part)
    elif entry.with_shape:
        yield from get_counting_fields(get_part_schema(entry))
    else:
        yield entry.get_parts()[ROW_LENGTHS_PART.format(0)] if entry.is_compound else entry.as_stored()
