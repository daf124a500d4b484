"""Converts protobuf's and tfrex's results to one comparable representation: floats as bits, missing values as None."""

import numpy as np
from hypothesis import strategies as st

import tfrex
from tfrex import train


def _normalize_feature(feature):
    kind = feature.WhichOneof("kind")
    if kind is None:
        return None
    values = list(getattr(feature, kind).value)
    return kind, to_float_bits(values) if kind == "float_list" else values


def to_float_bits(floats):
    """Return the float32 bit patterns of `floats`, with one pattern for all NaNs: Python quiets signalling NaNs."""
    array = np.array(floats, np.float32)
    return np.where(np.isnan(array), np.float32("nan"), array).view(np.uint32).tolist()


def parse_with_protobuf(payload):
    message = train.SequenceExample.FromString(payload)
    row = {name: _normalize_feature(feature) for name, feature in message.context.feature.items()}
    for name, steps in message.feature_lists.feature_list.items():
        key = f"feature_lists/{name}" if name in message.context.feature else name
        row[key] = list(map(_normalize_feature, steps.feature))
    return row


def normalize_read_value(value):
    """Normalize a row or a value that `tfrex.read` returned."""
    if isinstance(value, dict):
        return {name: normalize_read_value(item) for name, item in value.items()}
    if value is None or isinstance(value, tfrex.Steps):
        return value and list(map(normalize_read_value, value))
    if isinstance(value, list):
        return "bytes_list", list(value)
    assert value.ndim == 1
    return {"int64": ("int64_list", value.tolist()), "float32": ("float_list", to_float_bits(value))}[value.dtype.name]


def normalize_field_value(value, field, is_step=False):
    """Normalize one row's value of the inferred `field`, from any Dataset interface."""
    if field.sequence and not is_step and value is not None:
        return [normalize_field_value(step, field, is_step=True) for step in value]
    if value is None or (np.ma.isMaskedArray(value) and value.size and value.mask.all()):
        return None
    values = list(value) if field.shape else [value]
    if field.dtype == "float32":
        return "float_list", to_float_bits(values)
    if field.dtype == "int64":
        return "int64_list", list(map(int, values))
    return "bytes_list", [item.encode() if field.dtype == "string" else item for item in values]


def assert_every_interface_agrees(source, payloads):
    """Assert that rows, batches, the Arrow table and stream, and random access all return protobuf's values."""
    import pyarrow as pa

    expected = list(map(parse_with_protobuf, payloads))
    assert list(map(normalize_read_value, tfrex.read(source))) == expected
    ds = tfrex.open(source)
    assert set(ds.schema) == {name for row in expected for name in row}
    expected = [{name: row.get(name) for name in ds.schema} for row in expected]
    table = ds.to_arrow()
    table.validate(full=True)
    rows_by_interface = {
        "rows": list(ds),
        "indexed": ds[list(range(len(ds)))[::-1]][::-1],
        "table": table.to_pylist(),
        "stream": pa.table(ds).to_pylist(),
        "arrow batches": [row for batch in ds.arrow_batches(7) for row in batch.to_pylist()],
    }
    if ds.schema:
        rows_by_interface["batches"] = [
            dict(zip(batch, row, strict=True)) for batch in ds.batches(7) for row in zip(*batch.values(), strict=True)
        ]
    for interface, rows in rows_by_interface.items():
        actual = [{name: normalize_field_value(row[name], field) for name, field in ds.schema.items()} for row in rows]
        assert actual == expected, interface
    assert ds.to_pandas().shape == (len(expected), len(ds.schema))


_VALUE_STRATEGIES = {
    "int": st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(-2, 300), max_size=20).map(
        lambda values: np.array(values, np.int64)
    ),
    "float": st.lists(st.floats(width=32), max_size=40).map(lambda values: np.array(values, np.float32)),
    "bytes": st.lists(st.binary(max_size=150) | st.text(max_size=8).map(str.encode), max_size=3),
}


@st.composite
def generate_records(draw, with_lists=True):
    """Generate a list of (context, feature lists) pairs in which each feature has a single kind."""
    names = draw(st.lists(st.text("ab/é日 ", max_size=20), unique=True, max_size=6))
    kinds = {name: st.none() | _VALUE_STRATEGIES[draw(st.sampled_from(sorted(_VALUE_STRATEGIES)))] for name in names}
    sequence_names = [name for name in names if with_lists and draw(st.booleans())]
    context = st.fixed_dictionaries({}, optional={name: kinds[name] for name in names if name not in sequence_names})
    lists = st.fixed_dictionaries({}, optional={name: st.lists(kinds[name], max_size=3) for name in sequence_names})
    return draw(st.lists(st.tuples(context, lists), max_size=10))
