"""The decoder must return protobuf's values, with and without a schema, and reject exactly the other messages.

An input is a list of records, each wrapped as a length-delimited field. Any trailing bytes are one more record.
"""

import io
import struct
import zlib

import numpy as np

import tfrex
from fuzz import reference, wire
from fuzz.inputs import encode_frames
from fuzz.wire import encode_field, encode_varint
from tests.support import serialize_example
from tfrex.errors import RowError
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.decoder import decode_columns, discover_columns
from tfrex.kernels.example.rows import iter_stored_rows

MAX_BYTES = 2048
mutate_input = wire.mutate_fields
_DTYPES = {"int64_list": "int64", "float_list": "float32", "bytes_list": "bytes"}


def check_input(data):
    fields, remainder = wire.split_fields(data)
    check_records(
        [body for _, body in fields] + ([remainder] if remainder else []), check_public_api=zlib.crc32(data) % 16 == 0
    )


def check_records(payloads, check_public_api=True):
    """Check the kernels and, with `check_public_api`, the Python layers, which are too slow for every fuzzer input."""
    messages = [reference.parse_record(payload) for payload in payloads]
    valid_count = next((row for row, message in enumerate(messages) if message is None), len(messages))
    expected = [reference.extract_cells(message) for message in messages[:valid_count]]
    _check_kernels(payloads, expected)
    if check_public_api:
        _check_read(payloads, expected)
        if expected:
            _check_schemas(encode_frames(*payloads[:valid_count]), expected)


def _check_kernels(payloads, expected):
    # Each record gets an allocation of its exact size, so that a read past either end is caught.
    record_spans = [Spans.within(np.frombuffer(payload, np.uint8).copy(), [0], [len(payload)]) for payload in payloads]
    spans, valid_count = Spans.concatenate(record_spans), len(expected)
    keys = sorted({key for row in expected for key in row})[::2]
    requested_keys = [(name.encode(), is_list) for name, is_list in keys]
    if valid_count < len(payloads):
        assert (
            _find_rejected_row(discover_columns, spans)
            == _find_rejected_row(decode_columns, spans, requested_keys)
            == valid_count
        )
        spans = spans.slice(0, valid_count)
    assert _normalize_columns(discover_columns(spans), valid_count) == list(map(_sort_cells, expected))
    selected_cells = [{key: row[key] for key in keys if key in row} for row in expected]
    assert _normalize_columns(decode_columns(spans, requested_keys), valid_count) == list(
        map(_sort_cells, selected_cells)
    )


def _find_rejected_row(function, *arguments):
    try:
        function(*arguments)
    except RowError as error:
        return error.row
    return None


def _normalize_columns(columns, count):
    return [_normalize_row(row) for rows in iter_stored_rows(columns, count) for row in rows]


def _normalize_row(row):
    return _sort_cells(
        {(name, isinstance(value, tfrex.Steps)): reference.normalize_value(value) for name, value in row.items()}
    )


def _sort_cells(cells):
    """Return the cells sorted by name, without the prefix that a feature list gets when its name collides."""
    return sorted(
        (name.rpartition("feature_lists/")[2] if is_list else name, is_list, repr(cell))
        for (name, is_list), cell in cells.items()
    )


def _check_read(payloads, expected):
    rows, rejected_index = [], len(payloads)
    try:
        rows.extend(tfrex.read(io.BytesIO(encode_frames(*payloads)), threads=1))
    except tfrex.SchemaError as error:
        rejected_index = error.record
    assert (list(map(_normalize_row, rows)), rejected_index) == (list(map(_sort_cells, expected)), len(expected))
    if not _has_mixed_kinds(expected):
        copy = io.BytesIO()
        tfrex.write(copy, rows, threads=1)
        copy.seek(0)
        written = [
            reference.extract_cells(reference.parse_record(payload)) for payload in tfrex.read_records(copy, threads=1)
        ]
        assert list(map(_sort_cells, written)) == list(map(_sort_cells, expected))


def _collect_kinds(expected):
    kinds = {}
    for row in expected:
        for key, value in row.items():
            kinds.setdefault(key, set()).update(cell[0] for cell in (value if key[1] else [value]) if cell)
    return kinds


def _has_mixed_kinds(expected):
    return any(len(kinds) > 1 for kinds in _collect_kinds(expected).values())


def _check_schemas(content, expected):
    """An inferred schema and a maximally permissive one must both decode, unless a key has several kinds."""
    permissive_schema = {
        f"f{number}": tfrex.Field(
            _DTYPES[min(kinds)], (None,), optional=True, key=name, sequence=is_list, optional_steps=is_list
        )
        for number, ((name, is_list), kinds) in enumerate(_collect_kinds(expected).items())
        if kinds
    }
    for schema in (None, permissive_schema) if permissive_schema else (None,):
        dataset = tfrex.open(io.BytesIO(content), schema, threads=1)
        try:
            rows, table = list(dataset), dataset.to_arrow()
        except tfrex.SchemaError:
            assert _has_mixed_kinds(expected)
            continue
        assert not _has_mixed_kinds(expected)
        table.validate(full=True)
        keys = {name: (name if f.key is None else f.key, f.sequence) for name, f in dataset.schema.items()}
        assert schema is not None or set(keys.values()) == set(_collect_kinds(expected))
        assert len(rows) == len(expected)
        for actual_rows in (rows, table.to_pylist()) if keys else ():
            for row, cells in zip(actual_rows, expected, strict=True):
                for name, key in keys.items():
                    assert _normalize_typed_value(row[name], key[1]) == _get_cell_values(cells.get(key)), (
                        key,
                        row[name],
                    )


def _get_cell_values(cell):
    if cell is None or isinstance(cell, tfrex.Steps):
        return cell and list(map(_get_cell_values, cell))
    return cell[1] or []


def _normalize_typed_value(value, is_list):
    """Convert a value decoded with a schema to the form that `_get_cell_values` returns."""
    if value is None or is_list:
        return None if value is None else [_normalize_typed_value(step, False) for step in value]
    value = value.tolist() if hasattr(value, "tolist") else value
    values = [item.encode() if isinstance(item, str) else item for item in (value if type(value) is list else [value])]
    return struct.pack(f"{len(values)}d", *values) if values and isinstance(values[0], float) else values


def generate_seeds():
    numbers = [0, 1, 127, 128, 1 << 14, 1 << 21, 1 << 35, 1 << 56, (1 << 63) - 1, -1, -(1 << 63)]
    canonical = [
        serialize_example(),
        serialize_example(a=[1], b=[0.5], c=[b"text"]),
        serialize_example(a=numbers, b=[-0.0, float("nan"), float("inf")], c=[b"", "é€😀".encode(), b"\xff\0"]),
        serialize_example(a=list(range(100)) + numbers * 3, b=np.empty(0, np.float32), c=[], unset=None),
        serialize_example({"": [1], "a key of more than sixteen bytes": [2], "clé/€": [b"x" * 200]}),
        serialize_example({f"k{i}": [i] for i in range(70)}),
        serialize_example({"a": [1], "feature_lists/a": [2]}, {"a": [[1, 2], None, [3]], "b": [[b"x"], []], "c": []}),
        serialize_example(lists={"a": [[1.0, 2.0], [3.0, 4.0]]}),
    ]
    int_feature, unknown_fields = (
        encode_field(3, encode_field(1, b"\x01")),
        b"\x48\x01\x51" + bytes(8) + b"\x5d" + bytes(4) + b"\x63\x08\x01\x64",
    )

    def encode_record(*entries):
        return encode_field(1, *(encode_field(1, entry) for entry in entries))

    key = encode_field(1, b"a")
    noncanonical = [
        encode_record(
            key
            + encode_field(
                2, encode_field(3, b"\x08\x01\x08" + encode_varint(-1), encode_field(1, encode_varint(5, 9)))
            )
        ),  # Unpacked numbers.
        encode_record(key + encode_field(2, encode_field(2, b"\x0d" + bytes(4), encode_field(1, bytes(8))))),
        encode_record(encode_field(2, int_feature) + encode_field(1, b"b") + key),  # The value first, and two keys.
        encode_record(key + encode_field(2, int_feature) + encode_field(2, int_feature)),
        encode_record(key + encode_field(2, int_feature, encode_field(1, encode_field(1, b"x")), int_feature)),
        encode_record(key + encode_field(2, int_feature), key + encode_field(2, encode_field(1))) + encode_record(key),
        encode_record(key + encode_field(2, unknown_fields, encode_field(3, unknown_fields, encode_field(1, b"\x02"))))
        + unknown_fields,
        encode_record(key + encode_field(2, b"\x23" * 97 + b"\x24" * 97)),  # Groups, at protobuf's recursion limit.
        encode_field(
            2,
            encode_field(
                1, key, encode_field(2, encode_field(1, int_feature), unknown_fields), encode_field(2, encode_field(1))
            ),
        )
        * 2,
        unknown_fields,
        encode_record(key + encode_field(2, int_feature) + unknown_fields),
        encode_record(encode_field(1, b"\x01")),
        encode_record(encode_field(1, b"\xed\xa0\x80") + encode_field(2, int_feature)),
    ]
    for payload in canonical + noncanonical:
        yield encode_field(1, payload)
        yield encode_field(1, canonical[1]) + encode_field(1, payload) * 2
