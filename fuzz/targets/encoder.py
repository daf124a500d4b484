"""Any layout of Arrow data must encode to protobuf's deterministic bytes for its values, or raise a SchemaError.

An input selects each column's type, values and physical layout: sliced at any level, chunked, as views, as
dictionaries, and with arbitrary values in its null slots.
"""

import io
import math
import struct

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import tfrex
from fuzz.inputs import ChoiceReader, encode_frames, generate_random_inputs
from tests.support import serialize_example

MAX_BYTES = 1024
_NAMES = ["a", "ab", "", "b", "é", "a b", "k" * 130]
_VALUE_TYPES = [
    *(pa.from_numpy_dtype(f"{letter}{size}") for letter in "iu" for size in (1, 2, 4, 8)),
    *(pa.bool_(), pa.float32(), pa.float64(), pa.timestamp("ms"), pa.binary(3)),
    *(pa.binary(), pa.large_binary(), pa.binary_view(), pa.string(), pa.large_string(), pa.string_view()),
]
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())


class _UnrepresentableValueError(Exception):
    pass


def check_input(data):
    choices = ChoiceReader(data)
    row_count = choices.read_int(12)
    columns, expected, overrides = {}, {}, {}
    for name in dict.fromkeys(choices.read_choice(_NAMES) for _ in range(1 + choices.read_int(3))):
        value_type, depth, is_list = choices.read_choice(_VALUE_TYPES), choices.read_int(3), choices.read_int(4) == 3
        builders = [choices.read_choice([_build_plain, _build_plain, _build_dictionary, _build_run_end_encoded])]
        builders = [
            choices.read_choice([_build_list, _build_list, _build_list_view, _build_fixed_size_list])
            for _ in range(depth)
        ] + builders
        array, values = _build_chunked(choices, builders, value_type, row_count)
        if is_list and depth:
            overrides[name] = tfrex.Field(
                _get_dtype(value_type), (None,), sequence=True, optional=True, optional_steps=True
            )
        elif choices.read_int(8) == 7 and isinstance(array, pa.Array):
            mask = [choices.read_int(4) == 3 for _ in values]
            columns[name + "s"] = pa.StructArray.from_arrays([array], ["x"], mask=pa.array(mask, pa.bool_()))
            expected[name + "s/x"] = (
                value_type,
                [None if is_null else value for is_null, value in zip(mask, values, strict=True)],
            )
            continue
        columns[name], expected[name] = array, (value_type, values)
    table = pa.table(columns)
    table.validate(full=True)
    source = choices.read_choice([table, columns, table.to_reader(1 + choices.read_int(4))])

    try:
        expected_bytes = encode_frames(*(_encode_expected_record(expected, overrides, row) for row in range(row_count)))
    except _UnrepresentableValueError:
        expected_bytes = None
    output = io.BytesIO()
    try:
        tfrex.write(output, source, overrides=overrides, threads=1)
    except tfrex.SchemaError as error:
        assert expected_bytes is None, error
    else:
        assert output.getvalue() == expected_bytes


def _get_dtype(value_type):
    if pa.types.is_floating(value_type):
        return "float32"
    return "int64" if pa.types.is_primitive(value_type) else "bytes"


def _encode_expected_record(expected, overrides, row):
    context, lists = {}, {}
    for name, (value_type, values) in expected.items():
        if values[row] is not None and name in overrides:
            lists[name] = [None if step is None else _to_stored_values(value_type, step) for step in values[row]]
        elif values[row] is not None:
            context[name] = _to_stored_values(value_type, values[row])
    return serialize_example(context, lists)


def _to_stored_values(value_type, value):
    values = value if isinstance(value, list) else [value]
    if None not in values and values and isinstance(values[0], list):
        if len(set(map(len, values))) > 1:
            raise _UnrepresentableValueError
        values = [item for inner in values for item in inner]
    if None in values or (value_type == pa.uint64() and max(values, default=0) >> 63):
        raise _UnrepresentableValueError
    if _get_dtype(value_type) == "bytes":
        return [item.encode() if isinstance(item, str) else item for item in values]
    return np.array(
        [item * 1000 for item in values] if pa.types.is_timestamp(value_type) else values, _get_dtype(value_type)
    )


def _build_chunked(choices, builders, value_type, row_count):
    type_selector = choices.read_bytes(len(builders))
    boundaries = sorted(choices.read_int(row_count + 1) for _ in range(choices.read_int(3)))
    chunks = [
        _build_slice(choices, builders, type_selector, value_type, int(count))
        for count in np.diff([0, *boundaries, row_count])
    ]
    if not boundaries:
        return chunks[0]
    return pa.chunked_array([array for array, _ in chunks]), [value for _, values in chunks for value in values]


def _build_slice(choices, builders, type_selector, value_type, count):
    """Return a slice of a longer array, and its values. `type_selector` gives all chunks the same type."""
    before, after = choices.read_choice([(0, 0), (0, 0), (1, 0), (0, 2), (3, 1), (9, 0)])
    total, has_nulls = before + count + after, choices.read_int(4) == 3
    null_mask = [has_nulls and choices.read_int(4) == 3 for _ in range(total)]

    def build_child(size):
        return _build_slice(choices, builders[1:], type_selector[1:], value_type, size)

    array, values = builders[0](choices, type_selector[0], build_child if builders[1:] else value_type, null_mask)
    values = [None if is_null else value for is_null, value in zip(null_mask, values, strict=True)]
    return array.slice(before, count), values[before : before + count]


def _generate_value(choices, value_type):
    if pa.types.is_boolean(value_type):
        return bool(choices.read_int(2))
    if pa.types.is_floating(value_type):  # Each is a float32, so that neither rule about rounding applies.
        value = struct.unpack("<f", choices.read_bytes(4))[0]
        return math.nan if math.isnan(value) else value
    if pa.types.is_primitive(value_type):
        size = 6 if pa.types.is_timestamp(value_type) else value_type.byte_width
        signed = not pa.types.is_unsigned_integer(value_type)
        return int.from_bytes(choices.read_bytes(size), signed=signed) >> choices.read_int(8 * size)
    if pa.types.is_fixed_size_binary(value_type):
        return choices.read_bytes(value_type.byte_width)
    value = choices.read_bytes(choices.read_int(4)) * choices.read_choice([1, 1, 5, 64, 6000])
    return value.decode("latin-1") if value_type in _STRING_TYPES else value


def _build_plain(choices, type_selector, value_type, null_mask):
    values = [_generate_value(choices, value_type) for _ in null_mask]
    array = pa.array(values, value_type)
    if not any(null_mask):
        return array, values
    if value_type in (pa.binary_view(), pa.string_view()):
        return pa.array(
            [None if is_null else value for is_null, value in zip(null_mask, values, strict=True)], value_type
        ), values
    validity = pa.py_buffer(np.packbits(~np.array(null_mask), bitorder="little"))
    return pa.Array.from_buffers(value_type, len(values), [validity, *array.buffers()[1:]]), values


def _build_dictionary(choices, type_selector, value_type, null_mask):
    labels, values = _build_slice(choices, [_build_plain], b"\0", value_type, 1 + choices.read_int(4))
    indices = [choices.read_int(len(values)) for _ in null_mask]
    codes = pa.array(indices, [pa.int8(), pa.uint16(), pa.int64()][type_selector % 3], mask=np.array(null_mask, bool))
    return pa.DictionaryArray.from_arrays(codes, labels), [values[index] for index in indices]


def _build_run_end_encoded(choices, type_selector, value_type, null_mask):
    array, values = _build_plain(choices, type_selector, value_type, null_mask)
    return array if value_type in (pa.binary_view(), pa.string_view()) else pc.run_end_encode(array), values


def _build_mask(null_mask):
    return pa.array(null_mask, pa.bool_()) if any(null_mask) else None


def _build_list(choices, type_selector, build_child, null_mask):
    offsets = np.cumsum([choices.read_int(3), *(choices.read_int(4) for _ in null_mask)]).tolist()
    items, values = build_child(offsets[-1])
    array_class = pa.LargeListArray if type_selector & 1 else pa.ListArray
    rows = [values[offsets[row] : offsets[row + 1]] for row in range(len(null_mask))]
    return array_class.from_arrays(offsets, items, mask=_build_mask(null_mask)), rows


def _build_list_view(choices, type_selector, build_child, null_mask):
    items, values = build_child(choices.read_int(8))
    starts = [choices.read_int(len(values) + 1) for _ in null_mask]
    sizes = [choices.read_int(len(values) - start + 1) for start in starts]
    array_class = pa.LargeListViewArray if type_selector & 1 else pa.ListViewArray
    rows = [values[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    return array_class.from_arrays(starts, sizes, items, mask=_build_mask(null_mask)), rows


def _build_fixed_size_list(choices, type_selector, build_child, null_mask):
    width = 1 + type_selector % 3
    items, values = build_child(width * len(null_mask))
    rows = [values[start : start + width] for start in range(0, len(values), width)]
    return pa.FixedSizeListArray.from_arrays(items, width, mask=_build_mask(null_mask)), rows


def generate_seeds():
    return generate_random_inputs(200, 300)
