"""For each kind of spec: the fields that it reads, and the conversion of their columns to TensorFlow's result."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

import numpy as np

from tfrex.columns.types import Array, Ragged, Strings, find_row, to_numpy
from tfrex.errors import RowError
from tfrex.io import specs
from tfrex.io.partitions import apply_partitions, cast_row_splits
from tfrex.io.results import RaggedTensor, SparseTensor, Tensor, get_padding_value
from tfrex.schema import tensorflow_specs
from tfrex.schema.field import Field

Result: TypeAlias = Tensor | SparseTensor | RaggedTensor
Columns: TypeAlias = dict[str, Any]
# Adds a field to the schema, and returns the name of its column.
AddField: TypeAlias = Callable[[Field], str]


class SpecOutput(ABC):
    """Its methods raise RowError. As in TensorFlow, only specs of the same `family` can share a key."""

    family: ClassVar[str]

    @abstractmethod
    def __init__(self, key: str, spec: object, sequence: bool, add_field: AddField): ...

    @abstractmethod
    def build_batch(self, columns: Columns) -> Result: ...

    @abstractmethod
    def build_single(self, columns: Columns) -> Result:
        """Return the result for a batch of one record, without the batch dimension."""


class FixedLenOutput(SpecOutput):
    family = "dense"

    def __init__(self, key: str, spec: specs.FixedLenFeature, sequence: bool, add_field: AddField):
        field = tensorflow_specs.build_dense_field(spec, key)
        self._column_name, self._shape = add_field(field), field.shape

    def build_batch(self, columns: Columns) -> Result:
        return to_numpy(columns[self._column_name]).view(Tensor)

    def build_single(self, columns: Columns) -> Result:
        column = columns[self._column_name]
        return (column.spans.to_objects() if type(column) is Strings else column).reshape(self._shape).view(Tensor)


class PaddedOutput(SpecOutput):
    family = "dense"

    def __init__(self, key: str, spec: specs.FixedLenSequenceFeature, sequence: bool, add_field: AddField):
        field = tensorflow_specs.build_dense_field(spec, key, sequence)
        default = tensorflow_specs.get_spec_default(spec, ())
        self._column_name = add_field(field)
        self._padding = get_padding_value(field.numpy_dtype, None if default is None else default[()])

    def build_batch(self, columns: Columns) -> Result:
        return to_numpy(columns[self._column_name]).padded(self._padding).view(Tensor)

    def build_single(self, columns: Columns) -> Result:
        return to_numpy(columns[self._column_name].values).view(Tensor)

    def get_lengths(self, columns: Columns) -> Tensor:
        return columns[self._column_name].lengths.view(Tensor)


class VarLenOutput(SpecOutput):
    family = "sparse"

    def __init__(self, key: str, spec: specs.VarLenFeature, sequence: bool, add_field: AddField):
        self._column_name = add_field(tensorflow_specs.build_list_field(spec.dtype, key, sequence))

    def build_batch(self, columns: Columns) -> Result:
        return _list_to_sparse(columns[self._column_name])

    def build_single(self, columns: Columns) -> Result:
        return _list_to_sparse(columns[self._column_name].values)


def _list_to_sparse(column: Ragged) -> SparseTensor:
    indices, shape = [np.arange(len(column))], [len(column)]
    values: object = column
    while isinstance(values, Ragged):
        lengths = values.lengths
        positions = np.arange(values.offsets[-1]) - values.offsets[:-1].repeat(lengths)
        indices = [*(outer.repeat(lengths) for outer in indices), positions]
        shape.append(lengths.max(initial=0))
        values = values.values
    return _build_sparse(indices, to_numpy(values), shape)


def _build_sparse(indices: list[Array], values: Array, shape: list[int]) -> SparseTensor:
    table = np.empty((len(values), len(indices)), np.int64)
    for dimension, column in enumerate(indices):
        table[:, dimension] = column
    return SparseTensor(table.view(Tensor), values.view(Tensor), np.array(shape, np.int64).view(Tensor))


class SparseOutput(SpecOutput):
    family = "sparse"

    def __init__(self, key: str, spec: specs.SparseFeature, sequence: bool, add_field: AddField):
        self._keys, self._is_sorted = tensorflow_specs.get_index_keys(spec), spec.already_sorted
        self._sizes = [operator.index(size) for size in np.ravel(spec.size)]
        if len(self._sizes) != len(self._keys):
            raise ValueError(f"a SparseFeature needs a size for each index_key, found {spec.size} for {self._keys}")
        self._index_columns = [add_field(tensorflow_specs.build_list_field("int64", key)) for key in self._keys]
        self._column_name = add_field(tensorflow_specs.build_list_field(spec.dtype, spec.value_key))

    def build_batch(self, columns: Columns) -> Result:
        indices, values = self._get_entries(columns)
        return _build_sparse(indices, values, [len(columns[self._column_name]), *self._sizes])

    def build_single(self, columns: Columns) -> Result:
        indices, values = self._get_entries(columns)
        return _build_sparse(indices[1:], values, self._sizes)

    def _get_entries(self, columns: Columns) -> tuple[list[Array], Array]:
        rows = to_numpy(columns[self._column_name])
        indices = [np.arange(len(rows)).repeat(rows.lengths)]
        for key, column, size in zip(self._keys, self._index_columns, self._sizes, strict=True):
            stored = columns[column]
            if (invalid := stored.lengths != rows.lengths).any():
                row = invalid.argmax()
                reason = f"expected an index for each of {rows.lengths[row]} values, found {stored.lengths[row]}"
                raise RowError(row, reason, key)
            if (invalid := (stored.values < 0) | (stored.values >= size)).any():
                reason = f"index {stored.values[invalid.argmax()]} lies outside the SparseFeature's size of {size}"
                raise RowError(indices[0][invalid.argmax()], reason, key)
            indices.append(stored.values)
        order = slice(None) if self._is_sorted else np.lexsort(indices[::-1])
        return [column[order] for column in indices], rows.values[order]


class RaggedOutput(SpecOutput):
    family = "ragged"

    def __init__(self, key: str, spec: specs.RaggedFeature, sequence: bool, add_field: AddField):
        self._key, self._sequence = spec.value_key or key, sequence
        self._splits_dtype = tensorflow_specs.get_tensor_dtype(spec.row_splits_dtype)
        self._column_name = add_field(tensorflow_specs.build_list_field(spec.dtype, self._key, sequence))
        self._partitions = []
        for part in spec.partitions:
            field = tensorflow_specs.build_list_field("int64", part.key, sequence) if hasattr(part, "key") else None
            self._partitions.append((part, None if field is None else add_field(field)))
        if any(column is None and operator.index(part.length) < 1 for part, column in self._partitions):
            raise ValueError("a UniformRowLength must be at least 1")

    def build_batch(self, columns: Columns) -> RaggedTensor:
        rows = to_numpy(columns[self._column_name])
        partitions = [(part, None if column is None else columns[column]) for part, column in self._partitions]
        try:
            if self._sequence:
                return self._nest_steps(rows, partitions)
            return apply_partitions(rows, partitions, self._splits_dtype)
        except RowError as error:
            raise RowError(error.row, error.reason, error.feature or self._key) from None

    def build_single(self, columns: Columns) -> Result:
        if not self._partitions and not self._sequence:
            return to_numpy(columns[self._column_name].values).view(Tensor)
        return self.build_batch(columns).values

    def _nest_steps(self, rows: Ragged, partitions: list[tuple[Any, Ragged | None]]) -> RaggedTensor:
        for part, stored in partitions:
            if stored is not None and (invalid := stored.lengths != rows.lengths).any():
                row = invalid.argmax()
                reason = f"expected {rows.lengths[row]} steps, as {self._key!r} has; found {stored.lengths[row]}"
                raise RowError(row, reason, part.key)
        by_step = [(part, None if stored is None else stored.values) for part, stored in partitions]
        try:
            steps = apply_partitions(rows.values, by_step, self._splits_dtype)
        except RowError as error:
            row = find_row(error.row, rows.offsets)
            raise RowError(row, f"step {error.row - rows.offsets[row]}: " + error.reason, error.feature) from None
        return RaggedTensor(steps, cast_row_splits(rows.offsets, self._splits_dtype))


OUTPUTS: dict[str | None, type[SpecOutput]] = {
    "FixedLenFeature": FixedLenOutput,
    "FixedLenSequenceFeature": PaddedOutput,
    "VarLenFeature": VarLenOutput,
    "SparseFeature": SparseOutput,
    "RaggedFeature": RaggedOutput,
}
