"""Feature specs: named tuples with the same fields as TensorFlow's."""

from collections import namedtuple
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from tfrex import dtypes
from tfrex.schema.tensorflow_specs import get_stored_dtype, get_tensor_dtype

_PARTITIONS = ("RowSplits", "RowLengths", "RowStarts", "RowLimits", "ValueRowIds", "UniformRowLength")


class FixedLenFeature(NamedTuple):
    """An array of a known shape. A record without the feature gives `default_value`, or else an error."""

    shape: Iterable[int]
    dtype: object
    default_value: object = None


class FixedLenSequenceFeature(NamedTuple):
    """Any number of arrays of a known shape, or a feature list's steps, padded to the longest in the batch."""

    shape: Iterable[int]
    dtype: object
    allow_missing: bool = False
    default_value: object = None


class VarLenFeature(NamedTuple):
    """Any number of values, as a SparseTensor."""

    dtype: object


class SparseFeature(NamedTuple):
    """A SparseTensor of `size`, from a feature of values and a feature of indices for each dimension."""

    index_key: str | Sequence[str]
    value_key: str
    dtype: object
    size: int | Sequence[int]
    already_sorted: bool = False


class RaggedFeature(namedtuple("RaggedFeature", "dtype value_key partitions row_splits_dtype validate")):
    """Any number of values, as a RaggedTensor. Each of `partitions`, outermost first, adds a dimension.

    Partitions are always checked, whatever `validate` says.
    """

    __slots__ = ()

    class RowSplits(NamedTuple):
        key: str

    class RowLengths(NamedTuple):
        key: str

    class RowStarts(NamedTuple):
        key: str

    class RowLimits(NamedTuple):
        key: str

    class ValueRowIds(NamedTuple):
        key: str

    class UniformRowLength(NamedTuple):
        length: int

    def __new__(
        cls,
        dtype: object,
        value_key: str | None = None,
        partitions: Sequence[object] = (),
        row_splits_dtype: object = dtypes.int32,
        validate: bool = False,
    ) -> Self:
        get_stored_dtype(dtype)
        if value_key is not None and not (isinstance(value_key, str) and value_key):
            raise ValueError(f"value_key must be a feature's name, found {value_key!r}")
        if get_tensor_dtype(row_splits_dtype) not in ("int32", "int64"):
            raise ValueError(f"row_splits_dtype must be int32 or int64, found {row_splits_dtype!r}")
        if not isinstance(partitions, list | tuple) or any(type(p).__name__ not in _PARTITIONS for p in partitions):
            raise TypeError(
                f"partitions must be a list of RaggedFeature.RowLengths, RowSplits or similar, found {partitions!r}"
            )
        return super().__new__(cls, dtype, value_key, tuple(partitions), row_splits_dtype, validate)
