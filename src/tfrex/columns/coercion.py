"""Converts user values to typed arrays, and those to the format's numbers. No value changes silently."""

import datetime
import enum
import math
import numbers
import sys
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from tfrex.columns.types import Array, ColumnData, Masked, Ragged, is_masked
from tfrex.errors import Hint, map_message, suggest_override

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_TEXT_TYPES = frozenset({bytes, str, np.bytes_, np.str_})
_INTEGER_TYPES = frozenset({int, bool})
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_MICROSECOND = datetime.timedelta(microseconds=1)
_MAX_NESTING_DEPTH = 32
_FLOAT32_INTEGER_LIMIT, _FLOAT64_INTEGER_LIMIT = 2.0**24, 2.0**53  # Every integer up to these is exact.
_COLUMN_LIBRARIES = ("pyarrow", "polars", "pandas")

# How far float32 may change a number. Even the largest tolerance is finite, so no number may become infinite.
DEFAULT_ROUNDING_TOLERANCE = 0.5
MAX_ROUNDING_TOLERANCE = sys.float_info.max

RAGGED_VALUE_MESSAGE = (
    "nested lists differ in length; for steps use tfrex.Steps or Field(..., sequence=True), or else pad them"
)
NULL_IN_LIST_MESSAGE = "a list holds a null, which the format cannot store; fill or drop it"
_NANOSECONDS_MESSAGE = (
    "times are stored as microseconds, but {} has nanoseconds; "
    'cast the values to int64 to keep them, or to microseconds to drop them, as with .astype("datetime64[us]")'
)
_KEEP_FLOAT_HINT = Hint('Field("float64", encoding="raw") keeps any float', cli=suggest_override("float64", "raw").cli)


class ValueConversionError(ValueError):
    """A value cannot be stored. `position` is its index among the flattened values."""

    def __init__(self, reason: str, position: int = 0):
        super().__init__(reason)
        self.position = int(position)


class UnsupportedTypeError(ValueConversionError, TypeError):
    """The type of a value cannot be stored."""


def is_null(value: Any) -> bool:
    """Return whether `value` is None, a pandas, NumPy or Arrow null, or fully masked. NaN is not null."""
    if value is None or (isinstance(value, np.datetime64 | np.timedelta64) and np.isnat(value)):
        return True
    pandas = sys.modules.get("pandas")
    if pandas is not None and (value is pandas.NA or value is pandas.NaT):
        return True
    scalar_type: Any = getattr(sys.modules.get("pyarrow"), "Scalar", ())  # Its import may be in progress.
    if isinstance(value, scalar_type):
        return not value.is_valid
    return is_masked(value) and value.size > 0 and bool(np.ma.getmaskarray(value).all())


def to_typed_array(value: Any, depth: int = 0) -> Array:
    """Return a numeric array, or an object array of bytes and str. An empty, untyped input has dtype void."""
    if isinstance(value, np.ndarray):
        return _from_array(value)
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        return _from_array_like(value) if type(value) not in _TEXT_TYPES else np.array(value, object)
    if not _is_list(value):
        return _from_scalars([value], {type(value)}).reshape(())
    items = value if type(value) is list else list(value)
    shape = [len(items)]
    while any(map(_is_list_type, types := set(map(type, items)))):
        if depth + len(shape) > _MAX_NESTING_DEPTH:
            raise ValueConversionError(f"lists are nested more than {_MAX_NESTING_DEPTH} deep")
        if not types <= {list, tuple}:
            return _stack_arrays(items, shape, depth + len(shape))
        if len(lengths := set(map(len, items))) > 1:
            raise ValueConversionError(RAGGED_VALUE_MESSAGE)
        shape.append(lengths.pop())
        items = list(chain.from_iterable(items))
    return _from_scalars(items, types).reshape(shape)


def to_integers(array: Array, dtype: Any = np.int64, whole_floats: bool = False) -> Array:
    """Cast to an integer or bool dtype, checking the range."""
    dtype = np.dtype(dtype)
    if array.dtype == dtype or not array.size:
        return array if array.dtype == dtype else np.empty(array.shape, dtype)
    if array.dtype.kind == "f" and whole_floats:
        # From this magnitude on, a float may be the result of rounding a different integer.
        exact_limit = 2.0 ** (np.finfo(array.dtype).nmant + 1)
        raise_if_invalid(
            array,
            (array != np.floor(array)) | (np.abs(array) >= exact_limit),
            "{} is not guaranteed to be an exact integer",
        )
    elif array.dtype.kind not in "biu":
        raise UnsupportedTypeError(f"expected integers, found {describe_values(array)}")
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not np.can_cast(array.dtype, dtype) and not low <= int(array.min()) <= int(array.max()) <= high:
        hint = '; declare Field("uint64") to store its bits' if (dtype, array.dtype) == (np.int64, np.uint64) else ""
        is_outside = np.array([not low <= value <= high for value in array.ravel().tolist()])
        raise_if_invalid(array, is_outside, f"{{}} is outside the range of {dtype}{hint}")
    return array.astype(dtype)


def to_floats(array: Array, dtype: "DTypeLike" = np.float32, allow_overflow: bool = False) -> Array:
    """Round to a float dtype. A finite value that would become infinite is refused unless allowed."""
    if array.dtype == dtype or not array.size:
        return array if array.dtype == dtype else np.empty(array.shape, dtype)
    if array.dtype.kind not in "biuf":
        raise UnsupportedTypeError(f"expected numbers, found {describe_values(array)}")
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = array.astype(dtype)
    if not allow_overflow and (is_infinite := np.isinf(rounded)).any():
        raise_if_invalid(
            array, is_infinite & ~np.isinf(array), f"{{}} is too large for {rounded.dtype}; " + _KEEP_FLOAT_HINT
        )
    return rounded


def round_to_float32(array: Array, tolerance: float) -> Array:
    """Round to float32. Raises ValueConversionError for a value that would change by more than `tolerance`."""
    if array.dtype == np.float32 or array.dtype.kind not in "iuf" or not array.size:
        return to_floats(array)
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = array.astype(np.float32)
        if tolerance >= DEFAULT_ROUNDING_TOLERANCE and _is_within(rounded, _FLOAT32_INTEGER_LIMIT):
            return rounded
        is_changed = np.abs(rounded - array) > tolerance
        if array.dtype.kind != "f" and tolerance < 1:  # The subtraction itself rounds integers beyond 2**53.
            is_large = np.abs(rounded) >= _FLOAT64_INTEGER_LIMIT
            is_changed[is_large] = rounded[is_large].astype(object) != array[is_large].astype(object)
    if not is_changed.any():
        return rounded
    index = int(is_changed.argmax())
    value, stored = array.flat[index], float(rounded.flat[index])
    if math.isinf(stored):
        raise ValueConversionError(f"{value!s} is too large for float32; " + _KEEP_FLOAT_HINT, index)
    integer_option = ', or Field("int64", optional=True) if all are integers,' if value % 1 == 0 else ""
    raise ValueConversionError(
        f"float32, the format's only float type, would change {value!s} to {stored!r}; declare the feature as "
        f'Field("float64", encoding="raw"){integer_option} to keep the values, or as Field("float32") to round them',
        index,
    )


def truncate_nanoseconds(column: ColumnData) -> ColumnData:
    """Return `column` with nanosecond datetimes or durations rounded down to microseconds."""
    if isinstance(column, Ragged):
        return Ragged(truncate_nanoseconds(column.values), column.offsets, column.missing)
    values = column.values if isinstance(column, Masked) else column
    if not isinstance(values, np.ndarray) or values.dtype not in ("M8[ns]", "m8[ns]"):
        return column
    values = values.astype(f"{values.dtype.kind}8[us]")
    return Masked(values, column.missing) if isinstance(column, Masked) else values


def _is_within(array: Array, limit: float) -> bool:
    """Return whether all magnitudes except NaN are below `limit`. A large array is checked without a copy."""
    if array.size < 4096:
        return not np.count_nonzero(np.abs(array) >= limit)
    return not (np.fmax.reduce(array, axis=None) >= limit or np.fmin.reduce(array, axis=None) <= -limit)


def raise_if_invalid(array: Array, is_invalid: Array, reason: str) -> None:
    """Raise for the first value of `array` for which `is_invalid` is set. The value replaces `{}` in `reason`."""
    if is_invalid.any():
        position = int(is_invalid.argmax())
        message = map_message(
            lambda part: part.replace("{}", str(array.flat[position])) if "{}" in part else part, reason
        )
        raise ValueConversionError(message, position)


def describe_values(array: Array) -> str:
    return "bytes or text" if array.dtype == object else f"{array.dtype} values"


def _is_list_type(cls: type) -> bool:
    return issubclass(cls, Iterable) and not issubclass(cls, str | bytes | bytearray | memoryview | Mapping | enum.Enum)


def _is_list(value: object) -> bool:
    if isinstance(value, set | frozenset):
        raise UnsupportedTypeError("expected a list, found a set, which has no order; pass a list")
    return _is_list_type(type(value))


def _from_array_like(value: Any) -> Array:
    """Arrow, Polars and pandas turn a null into NaN on the way to NumPy, so the original is searched for nulls."""
    array, library = np.asarray(value), type(value).__module__.partition(".")[0]
    if library in _COLUMN_LIBRARIES and (array.dtype == object or (array.dtype.kind == "f" and np.isnan(array).any())):
        if library == "pandas":
            _check_pandas_nulls(value)
        for method in ("to_pylist", "as_py", "tolist", "to_list", "rows"):
            if hasattr(type(value), method):
                to_typed_array(getattr(value, method)())  # Raises for a null at any depth.
                break
    return _from_array(array)


def _check_pandas_nulls(value: Any) -> None:
    """NaN in a column with a NumPy dtype is a value here, as it is in a NumPy array."""
    for column in [column for _, column in value.items()] if value.ndim == 2 else [value]:
        if not isinstance(column.dtype, np.dtype) and column.isna().any():
            raise ValueConversionError(NULL_IN_LIST_MESSAGE)


def _to_microseconds(array: Array) -> Array:
    """Return datetimes or durations as int64 microseconds. NumPy's cast would truncate, and wrap on overflow."""
    unit, count = np.datetime_data(array.dtype)
    if unit in ("Y", "M"):
        raise UnsupportedTypeError(
            f"a duration of {array.dtype} has no fixed length; convert it to days or a smaller unit"
        )
    if unit in ("W", "D", "h", "m", "s", "ms"):
        limit = np.iinfo(np.int64).max // int(np.array(1, f"m8[{count}{unit}]").astype("m8[us]").view(np.int64))
        reason = f"{{}} is outside the range of int64 microseconds; store the {array.dtype} values as integers or text"
        raise_if_invalid(array, np.abs(array.astype(np.int64)) > limit, reason)
    microseconds = array.astype(f"{array.dtype.kind}8[us]")
    if unit in ("ns", "ps", "fs", "as"):
        raise_if_invalid(array, microseconds != array, _NANOSECONDS_MESSAGE)
    return microseconds.view(np.int64)


def _from_array(array: Array) -> Array:
    if is_masked(array):
        raise_if_invalid(array.data, np.ma.getmaskarray(array), NULL_IN_LIST_MESSAGE)
    array = np.asarray(array)
    kind = array.dtype.kind
    if kind in "biufc" or (array.dtype == np.void and not array.size):
        return array
    if kind in "Mm":
        raise_if_invalid(array, np.isnat(array), NULL_IN_LIST_MESSAGE)
        if kind == "M" and np.datetime_data(array.dtype)[0] in "YMWD":
            return np.asarray(np.datetime_as_string(array), object)
        return _to_microseconds(array)
    if kind in "SUT" or (kind == "O" and not array.size):
        return array.astype(object)
    if kind == "O":
        return to_typed_array(array.tolist())
    if np.can_cast(array.dtype, np.float32):  # bfloat16 and the other ml_dtypes floats.
        return array.astype(np.float32)
    raise UnsupportedTypeError(f"arrays of {array.dtype} cannot be stored")


def _stack_arrays(items: list[object], shape: list[int], depth: int) -> Array:
    """Stack items that include arrays. NumPy's type promotion would convert numbers to text, or round integers."""
    if any(map(is_null, items)):
        raise UnsupportedTypeError(NULL_IN_LIST_MESSAGE)
    arrays = [to_typed_array(item, depth) for item in items]
    if len({array.shape for array in arrays}) > 1:
        raise ValueConversionError(RAGGED_VALUE_MESSAGE)
    if len({array.dtype for array in arrays}) == 1:
        stacked = np.stack(arrays)
    else:
        stacked = to_typed_array([array.tolist() for array in arrays])
    return stacked.reshape(*shape, *stacked.shape[1:])


def _from_scalars(items: list[Any], types: set[type]) -> Array:
    if not items:
        return np.empty(0, np.void)
    if len(types) == 1 and isinstance(items[0], np.number | np.bool_) and not isinstance(items[0], np.timedelta64):
        return np.array(items)
    if not (types <= _TEXT_TYPES or types <= _INTEGER_TYPES | {float}):
        items = [_to_python_scalar(item, position) for position, item in enumerate(items)]
        types = set(map(type, items))
    if types <= _TEXT_TYPES:
        return np.fromiter(items, object, len(items))
    if types & _TEXT_TYPES:
        raise UnsupportedTypeError("a list mixes numbers with bytes or text")
    if types <= _INTEGER_TYPES:
        return _from_integers(items)
    try:
        array = np.array(items, np.complex128 if complex in types else np.float64)
    except OverflowError:
        raise ValueConversionError("an integer is too large for any float") from None
    if types != {float} and complex not in types and not _is_within(array, _FLOAT64_INTEGER_LIMIT):
        # float64 may have rounded an integer or a decimal to a number that float32 holds, which would hide the change.
        extended = np.array(items, np.longdouble)
        if (np.isfinite(array) & (extended != array)).any():
            return extended
    return array


def _from_integers(items: list[int]) -> Array:
    try:
        return np.array(items, np.int64)
    except OverflowError:
        if min(items) >= 0 and max(items) < 1 << 64:
            return np.array(items, np.uint64)
    position = next(i for i, item in enumerate(items) if not -(1 << 63) <= item < 1 << 63)
    bits = items[position].bit_length()
    raise ValueConversionError(f"an integer of {bits} bits is outside the range of int64; store it as text", position)


def _to_real(number: Any, position: int) -> float | np.longdouble:
    """Convert a float, Decimal or Fraction to float, or to longdouble if float64 would lose integer digits."""
    if _FLOAT64_INTEGER_LIMIT <= abs(nearest := float(number)) < math.inf:
        return np.longdouble(int(number))
    if math.isinf(nearest) and number != nearest:
        raise ValueConversionError(f"{number} is too large for any float; store it as text", position)
    return nearest


def _to_python_scalar(item: Any, position: int) -> object:
    if isinstance(item, enum.Enum):
        item = item.value
    if hasattr(item, "as_py"):  # An Arrow scalar.
        item = item.as_py()
    if is_null(item):
        raise UnsupportedTypeError(NULL_IN_LIST_MESSAGE, position)
    if isinstance(item, str):
        return str.__str__(item)
    if isinstance(item, bytes | bytearray | memoryview):
        return bytes(item)
    if isinstance(item, np.generic):
        return (
            float(item)
            if item.dtype == np.longdouble
            else _to_python_scalar(_from_array(np.asarray(item)).item(), position)
        )
    if hasattr(item, "__index__"):
        return int(item.__index__())
    if isinstance(item, numbers.Number):
        return item if isinstance(item, complex) else _to_real(item, position)
    if getattr(item, "nanosecond", 0) or getattr(item, "nanoseconds", 0):  # A pandas Timestamp or Timedelta.
        raise ValueConversionError(_NANOSECONDS_MESSAGE.format(item), position)
    if isinstance(item, datetime.datetime):
        return ((item if item.tzinfo else item.replace(tzinfo=datetime.UTC)) - _EPOCH) // _MICROSECOND
    if isinstance(item, datetime.timedelta):
        return item // _MICROSECOND
    if isinstance(item, datetime.date | datetime.time):
        return item.isoformat()
    if isinstance(item, Mapping):
        raise UnsupportedTypeError("a list of dicts cannot be stored; pass a dict of lists", position)
    raise UnsupportedTypeError(
        f"a {type(item).__name__} cannot be stored; convert it to numbers, text or bytes", position
    )
