"""Reads outputs with protobuf, so that no expected value rests on tfrex's decoder."""

import struct

import numpy as np

import tfrex
from tfrex import train
from tfrex.convert import convert


def to_float32(value):
    return float(np.float32(value))


def read_messages(path):
    return [train.SequenceExample.FromString(payload) for payload in tfrex.read_records(path)]


def get_feature_value(feature):
    """A single value, a list of any other count, or None for no kind."""
    if (kind := feature.WhichOneof("kind")) is None:
        return None
    values = list(getattr(feature, kind).value)
    return values[0] if len(values) == 1 else values


def read_rows(path):
    return [
        {name: get_feature_value(feature) for name, feature in message.context.feature.items()}
        | {
            name: tuple(map(get_feature_value, steps.feature))
            for name, steps in message.feature_lists.feature_list.items()
        }
        for message in read_messages(path)
    ]


def read_serialized_features(path):
    """Each record's keys, kinds and bits, whatever their order on the wire."""
    return [
        (
            {name: feature.SerializeToString() for name, feature in message.context.feature.items()},
            {name: steps.SerializeToString() for name, steps in message.feature_lists.feature_list.items()},
        )
        for message in read_messages(path)
    ]


def convert_text(directory, name, text, **options):
    """The rows that a file of this text gives, and the report."""
    source, dest = directory / name, directory / "out.tfrecord"
    source.write_bytes(text if isinstance(text, bytes) else text.encode())
    result = convert(source, dest, overwrite=True, **options)
    return read_rows(dest), result


def assert_rows_equal(actual, expected):
    """Equal in type too, since 1 == 1.0."""
    assert actual == expected
    assert [repr(sorted(row.items())) for row in actual] == [repr(sorted(row.items())) for row in expected]


def serialize_float_bits(bits):
    """An Example whose "x" holds these float32s, which no Python float need be able to carry."""
    data = struct.pack(f"<{len(bits)}I", *bits)
    for head in (b"\x0a", b"\x12", b"\x0a\x01x\x12", b"\x0a", b"\x0a"):
        data = head + bytes([len(data)]) + data
    return data
