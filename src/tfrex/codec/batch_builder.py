"""Validates decoded columns against a schema, and converts them to its dtypes and shapes."""

import math
from functools import partial
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from tfrex.codec.compound_fields import join_parts
from tfrex.columns.coercion import ValueConversionError, to_floats, to_integers
from tfrex.columns.types import (
    Array,
    Batch,
    ColumnData,
    DenseColumn,
    Masked,
    Ragged,
    Strings,
    concatenate_rows,
    find_row,
    take_rows,
    to_numpy,
)
from tfrex.errors import Hint, RowError
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.batches import FieldPlan, assemble_batch
from tfrex.kernels.example.columns import Column, ColumnUsage, Kind, prepare_columns
from tfrex.kernels.example.decoder import decode_columns, discover_columns
from tfrex.kernels.example.scatter import scatter_numbers, scatter_spans
from tfrex.schema.compound import get_part_schema
from tfrex.schema.field import KIND_NAMES, Field, Shape, get_fixed_size
from tfrex.schema.schema import Schema, suggest_name

_OPTIONAL_HINT = Hint(
    "give the field a default or optional=True", io="give its spec a default_value, or allow_missing=True for a list"
)
_OPTIONAL_STEPS_HINT = Hint("pass optional_steps=True", io="use VarLenFeature or RaggedFeature")
_DTYPE_HINT = Hint("correct the field's dtype", io="correct the spec's dtype")
_Plan: TypeAlias = list[FieldPlan]


class BatchBuilder:
    """Decodes payloads into a column for each field of `schema`.

    `max_bytes` limits the decoded size of one encoded value.
    """

    def __init__(
        self, schema: Schema, reject_unknown_features: bool = False, max_bytes: int = 2 << 30, for_arrow: bool = False
    ):
        self._reject_unknown_features, self._max_bytes, self._for_arrow = reject_unknown_features, max_bytes, for_arrow
        self._usages: dict[int, int] = {}
        self._column_indices: dict[tuple[bytes, bool], int] = {}
        self._plan = self._build_plan(schema, "")
        self._keys, self._usage_bytes = tuple(self._column_indices), bytes(self._usages.values())

    def build_columns(self, payloads: Spans, as_numpy: bool = False) -> Batch:
        """Decode `payloads`, and apply `to_numpy` if `as_numpy`. Raises RowError."""
        columns = decode_columns(payloads, self._keys, self._reject_unknown_features)
        if len(payloads) > 1:
            prepare_columns(columns, self._usage_bytes)
        try:
            return assemble_batch(self._plan, columns, as_numpy)
        except _MissingFeatureError as error:
            raise error.add_reason(payloads) from None

    def _build_plan(self, schema: Schema, prefix: str) -> _Plan:
        plan: _Plan = []
        for name, entry in schema.items():
            if isinstance(entry, Schema):
                plan.append(FieldPlan(name, partial(assemble_batch, self._build_plan(entry, f"{prefix}{name}/"))))
            elif entry.is_compound:
                parts = self._build_plan(get_part_schema(entry), f"{prefix}{name}/")
                build = partial(_build_compound, entry, entry.key or prefix + name, parts, self._max_bytes)
                plan.append(FieldPlan(name, build))
            else:
                key = entry.get_key(prefix + name)
                column_index = self._column_indices.setdefault(
                    (key.encode(), entry.sequence), len(self._column_indices)
                )
                plan.append(_FieldBuilder(key, entry, column_index, self._max_bytes).create_plan(name))
                self._usages.setdefault(column_index, self._get_usage(entry))
        return plan

    def _get_usage(self, field: Field) -> ColumnUsage:
        if field.kind != Kind.BYTES or field.encoding is not None:
            return ColumnUsage.NUMBERS
        return (ColumnUsage.UTF8 if field.dtype == "string" else ColumnUsage(0)) | (
            ColumnUsage.JOINED if self._for_arrow else 0
        )


def _build_compound(field: Field, key: str, plan: _Plan, max_bytes: int, columns: list[Column]) -> ColumnData:
    return join_parts(field, key, assemble_batch(plan, columns), max_bytes)


class _MissingFeatureError(RowError):
    """A required feature is missing. `add_reason` inspects the record to explain why."""

    def add_reason(self, payloads: Spans) -> RowError:
        keys = {column.key: column for column in discover_columns(payloads.slice(self.row, self.row + 1))}
        hint = "if that is expected, " + _OPTIONAL_HINT
        if (column := keys.get(self.feature)) is None:
            reason = f"the record has no such feature{suggest_name(str(self.feature), keys)}"
        elif not column.present:
            reason = "the feature has no kind and no values"
        elif column.steps is None:
            reason = "the feature is stored in the context, not as a feature list"
            hint = Hint("pass sequence=False to its Field", io="name it in context_features")
        else:
            reason = "the feature is stored as a feature list"
            hint = Hint("pass sequence=True to its Field", io="name it in parse_sequence_example's sequence_features")
        return RowError(self.row, f"{reason} (" + hint + ")", self.feature)


class _FieldBuilder:
    def __init__(self, key: str, field: Field, column_index: int, max_bytes: int):
        self._key, self._field, self._column_index, self._max_bytes = key, field, column_index, max_bytes
        self._kind = int(field.kind)
        self._other_kinds = ~(1 << field.kind)
        self._shape = field.stored_shape
        self._size, self._is_fixed = get_fixed_size(self._shape), None not in self._shape
        self._needs_cast = field.dtype not in ("int64", "float32") or field.encoding is not None
        self._default = field.default_array

    def create_plan(self, name: str) -> FieldPlan:
        plan, field, shape = FieldPlan(name, self._build_column), self._field, self._shape
        is_string = field.dtype in ("bytes", "string") and field.encoding is None and not shape
        if not field.sequence and (is_string or (not self._needs_cast and (self._is_fixed or shape == (None,)))):
            size, is_text = self._size if self._is_fixed else -1, field.dtype == "string"
            plan.set_plain(self._column_index, self._kind, shape, size, field.optional, is_text, self._default)
        return plan

    def _build_column(self, columns: list[Column]) -> ColumnData:
        column, field = columns[self._column_index], self._field
        if not field.sequence:
            return self._build_cells(column, field.optional)
        if column.present < column.rows and not field.optional and field.default is None:
            raise _MissingFeatureError(int(column.get_missing_mask().argmax()), "", self._key)
        offsets = column.get_offsets()
        try:
            steps = self._build_cells(column.steps, field.optional_steps)
        except RowError as error:
            row = find_row(error.row, offsets)
            reason = error.reason or "it has no kind and no values; if that is expected, " + _OPTIONAL_STEPS_HINT
            raise RowError(row, f"step {error.row - offsets[row]}: " + reason, self._key) from None
        return Ragged(steps, offsets, column.get_missing_mask() if field.optional and field.default is None else None)

    def _build_cells(self, column: Column, optional: bool) -> ColumnData:
        rows = column.rows
        if column.kinds & self._other_kinds:
            raise self._create_kind_error(column)
        if self._kind == Kind.UNSET:
            return Masked(np.full(rows, None), np.ones(rows, bool))
        is_complete = column.present == rows
        if not is_complete and not optional and self._default is None:
            raise _MissingFeatureError(int(column.get_missing_mask().argmax()), "", self._key)
        if self._is_fixed and column.present and not column.shortest == column.longest == self._size:
            raise self._create_count_error(column)
        values = column.get_values(self._kind)
        if self._needs_cast:
            try:
                values = self._cast_values(values)
            except ValueConversionError as error:
                raise RowError(find_row(error.position, column.get_offsets()), str(error), self._key) from None
        if not self._is_fixed:
            return self._build_variable_shape(column, values, optional)
        if self._shape:
            values = _split_evenly(values, column.present, self._shape)
        if is_complete and not optional:
            return values
        return scatter_rows(values, column.get_missing_mask(), self._default)

    def _cast_values(self, values: Any) -> ColumnData:
        field = self._field
        if field.encoding is not None:
            from tfrex.codec.encodings import decode_values

            return decode_values(field, values, self._max_bytes)
        if self._kind == Kind.BYTES:
            if field.dtype == "string" and (position := values.find_non_text()) >= 0:
                raise ValueConversionError(
                    'expected UTF-8 text, found other bytes; read it as Field("bytes")', position
                )
            return Strings(values, (len(values),), field.dtype == "string")
        if self._kind == Kind.FLOAT:
            return to_floats(values, field.numpy_dtype)
        return values.view(np.uint64) if field.dtype == "uint64" else to_integers(values, field.numpy_dtype)

    def _build_variable_shape(self, column: Column, values: Any, optional: bool) -> ColumnData:
        offsets = column.get_offsets()
        if self._size > 1 and (offsets % self._size).any():
            raise self._create_count_error(column)
        missing = column.get_missing_mask() if optional or column.present < column.rows else None
        if self._shape[0] is not None:
            flat, shape = to_numpy(values), [-1 if size is None else size for size in self._shape]
            arrays = [flat[start:stop].reshape(shape) for start, stop in pairwise(offsets.tolist())]
            if missing is None:
                return arrays
            return scatter_rows(take_rows(arrays, np.flatnonzero(~missing)), missing, self._default)
        if len(self._shape) > 1:
            values = values.reshape((column.total // self._size, *self._shape[1:]))
            offsets //= self._size
        if missing is None or self._default is None:
            return Ragged(values, offsets, missing)
        if not self._default.size:
            return Ragged(values, offsets)
        return scatter_rows(Ragged(values, np.append(offsets[:-1][~missing], offsets[-1])), missing, self._default)

    def _create_kind_error(self, column: Column) -> RowError:
        others = [kind for kind in KIND_NAMES if kind != self._kind and column.kinds >> kind & 1]
        row, kind = min((column.find_first_row(kind), kind) for kind in others)
        expected = KIND_NAMES.get(self._field.kind, "no")
        return RowError(row, f"expected {expected} values, found {KIND_NAMES[kind]}; " + _DTYPE_HINT, self._key)

    def _create_count_error(self, column: Column) -> RowError:
        counts = np.diff(column.get_offsets())
        row = (
            (counts != self._size if self._is_fixed else counts % self._size != 0) & ~column.get_missing_mask()
        ).argmax()
        hint = Hint(
            f"correct the field's {'outer' if self._field.encoding else 'shape'}; (None,) takes any number",
            io="correct the spec's shape; VarLenFeature takes any number",
        )
        return RowError(row, f"{describe_expected_count(self._shape)}, found {counts[row]}; " + hint, self._key)


def describe_expected_count(shape: Shape) -> str:
    size = get_fixed_size(shape)
    count = f"a multiple of {size} values" if None in shape else f"{size} value{'' if size == 1 else 's'}"
    return f"expected {count}{f' for shape {shape}' if len(shape) > 1 else ''}"


def _split_evenly(values: Any, rows: int, shape: Shape) -> ColumnData:
    if isinstance(values, Ragged | list):
        return Ragged(values, np.arange(rows + 1) * get_fixed_size(shape[:1]))
    return values.reshape((rows, *shape, *values.shape[1:]))


def scatter_rows(present: Any, missing: Array, default: Array | None) -> Any:
    """Expand the `present` rows to one row per entry of `missing`, filling with `default` or masking."""
    if isinstance(present, list):
        values = iter(present)
        return [
            next(values) if not is_missing else None if default is None else default.copy()
            for is_missing in missing.tolist()
        ]
    if isinstance(present, Ragged):
        if default is None:
            return Ragged(present.values, present.offsets[np.append(0, (~missing).cumsum())], missing)
        return concatenate_rows([to_numpy(present), Ragged(default, [0, len(default)])])[_get_gather_indices(missing)]
    if len(present) == len(missing):
        scattered: DenseColumn = present
    elif isinstance(present, Strings):
        shape = present.shape[1:]
        filler = Spans.of([b""] * math.prod(shape) if default is None else default.flat)
        scattered = Strings(
            scatter_spans(present.spans, missing, len(filler), filler), (len(missing), *shape), present.is_text
        )
    elif present.dtype == object:
        scattered = np.full((len(missing), *present.shape[1:]), b"" if default is None else default, object)
        scattered[~missing] = present
    else:
        scattered = scatter_numbers(present, missing, default)
    return Masked(scattered, missing) if default is None else scattered


def _get_gather_indices(missing: Array) -> Array:
    """Return each row's index among the present rows. A missing row gets the index after the last of them."""
    sources = (~missing).cumsum() - 1
    sources[missing] = sources[-1:] + 1
    return sources
