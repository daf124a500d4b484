"""Converts Arrow arrays to columns, without copying where the layouts agree."""

import numpy as np
import pyarrow as pa
from pyarrow import types

from tfrex.columns.coercion import UnsupportedTypeError, raise_if_invalid, to_typed_array
from tfrex.columns.types import Array, ColumnData, DenseColumn, Masked, Ragged, Strings
from tfrex.kernels.common.spans import Spans

_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_OFFSET_DTYPES = {pa.string(): "i4", pa.binary(): "i4", pa.large_string(): "i8", pa.large_binary(): "i8"}


def from_arrow(array: pa.Array | pa.ChunkedArray) -> ColumnData:
    """Convert `array` to a column. Raises UnsupportedTypeError for a type that cannot be stored."""
    array = _normalize_layout(array)
    arrow_type, rows = array.type, len(array)
    if types.is_null(arrow_type):
        return Masked(np.empty((rows, 0), np.void), np.ones(rows, bool))
    if types.is_struct(arrow_type):
        if array.null_count:  # `flatten` would not pass the nulls on to a run-end encoded child.
            array = _normalize_nested_layout(array)
        return dict(zip([child.name for child in arrow_type], map(from_arrow, array.flatten()), strict=True))
    missing = ~_unpack_bits(array, 0) if array.null_count else None
    if isinstance(arrow_type, _LIST_TYPES):
        return _from_list(array, missing)
    if types.is_boolean(arrow_type):
        values: DenseColumn = _unpack_bits(array, 1)
    elif types.is_integer(arrow_type) or types.is_floating(arrow_type):
        dtype_kind = "f" if types.is_floating(arrow_type) else "i" if types.is_signed_integer(arrow_type) else "u"
        values = _view_buffer(array, f"{dtype_kind}{arrow_type.byte_width}", rows)
    elif types.is_decimal(arrow_type):
        values = to_typed_array([0.0 if value is None else value for value in array.to_pylist()])
    elif types.is_timestamp(arrow_type) or types.is_duration(arrow_type):
        values = _view_buffer(array, f"{'M' if types.is_timestamp(arrow_type) else 'm'}8[{arrow_type.unit}]", rows)
    elif arrow_type in _OFFSET_DTYPES:
        offsets = _view_buffer(array, _OFFSET_DTYPES[arrow_type], rows + 1 if rows else 0)
        values = Strings(Spans.within(array.buffers()[2] or b"", offsets[:-1], offsets[1:]), (rows,))
    else:
        raise UnsupportedTypeError(
            f"an Arrow column of {arrow_type} cannot be stored; convert it to numbers, text, lists or structs"
        )
    return values if missing is None else Masked(values, missing)


def _normalize_layout(array: pa.Array) -> pa.Array:
    """Return the same values in one of the layouts that `from_arrow` reads directly."""
    if isinstance(array, pa.ChunkedArray):
        if array.num_chunks == 1:
            return _normalize_layout(array.chunk(0))
        try:
            return _normalize_layout(array.combine_chunks())
        except pa.ArrowInvalid:  # Dictionaries that hold nulls, and indices or run ends that would overflow.
            return pa.concat_arrays([_normalize_nested_layout(chunk) for chunk in array.chunks])
    arrow_type = array.type
    if isinstance(arrow_type, pa.BaseExtensionType) and arrow_type.extension_name != "pandas.period":
        if getattr(arrow_type, "permutation", None) and list(arrow_type.permutation) != sorted(arrow_type.permutation):
            raise UnsupportedTypeError("a tensor column with permuted dimensions cannot be stored; pass a NumPy array")
        return _normalize_layout(array.storage)
    if types.is_dictionary(arrow_type):
        return _normalize_layout(_normalize_layout(array.dictionary).take(array.indices))
    if types.is_run_end_encoded(arrow_type):
        from pyarrow import compute

        return _normalize_layout(compute.run_end_decode(array))
    if types.is_date(arrow_type):
        _check_date_range(array)
    if types.is_string_view(arrow_type) or types.is_date(arrow_type) or types.is_time(arrow_type):
        return array.cast(pa.large_string())
    if types.is_binary_view(arrow_type) or types.is_fixed_size_binary(arrow_type):
        return array.cast(pa.large_binary())
    if types.is_decimal(arrow_type) and arrow_type.scale > 0:
        floats = array.cast(pa.float64())
        is_large = np.abs(floats.to_numpy(zero_copy_only=False)) >= 2.0**53  # float64 would lose integer digits.
        return array if is_large.any() else floats
    if types.is_decimal(arrow_type):
        try:
            return array.cast(pa.int64())
        except pa.ArrowInvalid:
            raise UnsupportedTypeError("a decimal is outside the range of int64; store the column as text") from None
    return array


def _check_date_range(array: pa.Array) -> None:
    """Arrow formats a date beyond these years as an error text, and does not raise."""
    unit = "D" if types.is_date32(array.type) else "ms"
    dates = _view_buffer(array, f"i{array.type.byte_width}", len(array)).astype(f"M8[{unit}]")
    is_outside = (dates < np.datetime64("-32767-01-01")) | (dates >= np.datetime64("32768-01-01"))
    if array.null_count:
        is_outside &= _unpack_bits(array, 0)
    raise_if_invalid(dates, is_outside, "the date {} is outside the years -32767 to 32767; store it as an integer")


def _normalize_nested_layout(array: pa.Array) -> pa.Array:
    """Apply `_normalize_layout` at every nesting level."""
    array = _normalize_layout(array)
    arrow_type = array.type
    if not (types.is_struct(arrow_type) or isinstance(arrow_type, _LIST_TYPES)):
        return array
    mask = array.is_null()
    if types.is_struct(arrow_type):
        children = [_normalize_nested_layout(array.field(i)) for i in range(arrow_type.num_fields)]
        return pa.StructArray.from_arrays(children, [child.name for child in arrow_type], mask=mask)
    if types.is_fixed_size_list(arrow_type):
        starts = (array.offset + np.arange(len(array))) * arrow_type.list_size
    else:
        starts = array.offsets.to_numpy()[: len(array)]
    rows = Ragged.from_lengths(None, array.value_lengths().fill_null(0).to_numpy())
    positions = np.repeat(starts - rows.offsets[:-1], rows.lengths) + np.arange(rows.offsets[-1])
    return pa.LargeListArray.from_arrays(
        rows.offsets, _normalize_nested_layout(array.values).take(positions), mask=mask
    )


def _from_list(array: pa.Array, missing: Array | None) -> ColumnData:
    arrow_type, rows = array.type, len(array)
    try:
        items = array.flatten()  # Omits the values of null lists.
    except pa.ArrowInvalid:  # Omitting them can require concatenating dictionaries.
        items = _normalize_nested_layout(array).flatten()
    values = from_arrow(items)
    if isinstance(values, dict):
        raise UnsupportedTypeError("a list of structs cannot be stored; pass a struct of lists")
    if types.is_fixed_size_list(arrow_type):
        if missing is None and isinstance(values, np.ndarray | Strings):
            return values.reshape((rows, arrow_type.list_size, *values.shape[1:]))
        lengths = np.full(rows, arrow_type.list_size)
    elif types.is_list(arrow_type) or types.is_large_list(arrow_type):
        lengths = np.diff(_view_buffer(array, "i4" if types.is_list(arrow_type) else "i8", rows + 1 if rows else 0))
    else:
        lengths = _view_buffer(array, "i4" if types.is_list_view(arrow_type) else "i8", rows, buffer=2)
    return Ragged.from_lengths(values, lengths if missing is None else np.where(missing, 0, lengths), missing)


def _view_buffer(array: pa.Array, dtype: str, count: int, buffer: int = 1) -> Array:
    if not count:
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[buffer], dtype, count, array.offset * np.dtype(dtype).itemsize)


def _unpack_bits(array: pa.Array, buffer: int) -> Array:
    if not len(array):
        return np.empty(0, bool)
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, (skipped + len(array) + 7) // 8, first)
    return np.unpackbits(packed, bitorder="little")[skipped : skipped + len(array)].view(bool)
