"""The result types of `tfrex.io`: NumPy values with the methods of TensorFlow's tensors."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tfrex.columns.types import Array, Ragged


class Tensor(np.ndarray[Any, Any]):
    """A NumPy array in every way, which also has `numpy()`. So do its elements."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        if type(item) is bytes:
            return Serialized(item)
        if isinstance(item, np.number):
            return _get_scalar_type(item.dtype)(item)
        return np.asarray(item).view(Tensor) if isinstance(item, np.generic) else item

    def __repr__(self) -> str:
        return "Tensor" + repr(self.view(np.ndarray)).removeprefix("array").replace("\n ", "\n  ")

    def __str__(self) -> str:
        return str(self.view(np.ndarray))

    def numpy(self) -> Any:
        """A plain array, or a scalar if there are no dimensions."""
        return self.view(np.ndarray)[()]

    def __bytes__(self) -> bytes:
        """Return the value of a string scalar. NumPy would return its address."""
        return self.item() if self.dtype.hasobject else self.tobytes()


class Serialized(bytes):
    """Bytes, which also have the members of a scalar string tensor."""

    __slots__ = ()
    shape = ()
    dtype = np.dtype(object)

    def numpy(self) -> bytes:
        return bytes(self)


@cache
def _get_scalar_type(dtype: np.dtype[np.generic]) -> type:
    """Return a subclass of a NumPy scalar type that adds `numpy()`. Unlike a 0-D array, it is hashable."""
    return type(dtype.name, (dtype.type,), {"__slots__": (), "numpy": lambda self: dtype.type(self)})


@dataclass(eq=False, slots=True)
class SparseTensor:
    """`values[i]` lies at `indices[i]` in an array of `dense_shape`."""

    indices: Tensor
    values: Tensor
    dense_shape: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.dense_shape.tolist())

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.values.dtype

    def to_dense(self, default_value: object = None) -> Tensor:
        """As `tf.sparse.to_dense`, which also refuses an index that comes twice."""
        coordinates = tuple(self.indices.T)
        if len(self.values) and len(np.unique(np.ravel_multi_index(coordinates, self.shape))) < len(self.values):
            raise ValueError("an index is repeated, so a dense array would lose a value")
        dense = np.empty(self.shape, self.dtype)
        dense.fill(get_padding_value(self.dtype, default_value))
        dense[coordinates] = self.values
        return dense.view(Tensor)


class RaggedTensor(Ragged):
    """A Ragged under TensorFlow's names: row `i` is `values[row_splits[i]:row_splits[i + 1]]`."""

    __slots__ = ("uniform_row_length",)

    def __init__(self, values: Array | Ragged, row_splits: Array, uniform_row_length: int | None = None):
        self.values = values if isinstance(values, Ragged) else values.view(Tensor)
        self.offsets, self.missing, self.uniform_row_length = row_splits.view(Tensor), None, uniform_row_length

    @property
    def row_splits(self) -> Array:
        return self.offsets

    @property
    def nested_row_splits(self) -> tuple[Array, ...]:
        return self.offsets, *getattr(self.values, "nested_row_splits", ())

    @property
    def flat_values(self) -> Tensor:
        return getattr(self.values, "flat_values", self.values)

    @property
    def ragged_rank(self) -> int:
        return len(self.nested_row_splits)

    @property
    def shape(self) -> tuple[int | None, ...]:
        return len(self), self.uniform_row_length, *self.values.shape[1:]

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return self.values.dtype

    def nrows(self) -> int:
        return len(self)

    def row_lengths(self) -> Array:
        return self.lengths

    def to_tensor(self, default_value: object = None) -> Tensor:
        return self.padded(get_padding_value(self.dtype, default_value)).view(Tensor)

    def numpy(self) -> Array:
        """A dense array if all rows have one length, and otherwise an object array of the rows."""
        values, lengths = self.values.numpy(), np.unique(self.lengths)
        if len(lengths) <= 1:
            return values.reshape(len(self), int(lengths.sum()), *values.shape[1:])
        return np.fromiter(np.split(values, self.offsets[1:-1]), object, len(self))

    def __getitem__(self, index: Any) -> Any:
        rows = super().__getitem__(index)
        return RaggedTensor(rows.values, rows.offsets) if type(rows) is Ragged else rows

    def __repr__(self) -> str:
        return f"RaggedTensor(values={self.values!r}, row_splits={self.offsets!r})"


def get_padding_value(dtype: np.dtype[np.generic], value: object = None) -> object:
    if value is None:
        return b"" if dtype.hasobject else 0
    return value.encode() if isinstance(value, str) else value
