"""Builds and parses records without using the encodings under test."""

import io

import pytest

import tfrex
from tests.support import build_frames, serialize_example


def open_dataset(field, values, **options):
    """Open a dataset with one record for each of `values`, in the feature "x"."""
    records = build_frames(*(serialize_example(x=[value]) for value in values))
    return tfrex.open(io.BytesIO(records), schema={"x": field}, **options)


def read_value(field, value, **options):
    return next(iter(open_dataset(field, [value], **options)))["x"]


def read_batch(field, values):
    return next(open_dataset(field, values).batches(len(values)))["x"]


def assert_read_fails(field, good, bad, match, **options):
    """Reading `good` and then `bad` raises a SchemaError for record 1."""
    with pytest.raises(tfrex.SchemaError, match=match) as exc_info:
        list(open_dataset(field, [good, bad], **options))
    assert (exc_info.value.record, exc_info.value.feature) == (1, "x")


def write_values(field, values):
    """Return the stored bytes of each value, which must be equal for row and column input."""
    streams = io.BytesIO(), io.BytesIO()
    tfrex.write(streams[0], [{"x": value} for value in values], schema={"x": field})
    tfrex.write(streams[1], {"x": values}, schema={"x": field})
    assert streams[0].getvalue() == streams[1].getvalue()
    messages = map(tfrex.train.Example.FromString, tfrex.read_records(io.BytesIO(streams[0].getvalue())))
    return [value for message in messages for value in message.features.feature["x"].bytes_list.value]


def assert_write_fails(field, values, match):
    """Writing raises a SchemaError for the last of `values`, for row and column input."""
    for data in ([{"x": value} for value in values], {"x": values}):
        with pytest.raises(tfrex.SchemaError, match=match) as exc_info:
            tfrex.write(io.BytesIO(), data, schema={"x": field})
        assert (exc_info.value.record, exc_info.value.feature) == (len(values) - 1, "x")
