import enum
import pickle

import numpy as np
import pytest
from google.protobuf import json_format, text_format

import tfrex as tf

WALK_THROUGH = bytes.fromhex(
    "0a570a1a0a0b666561747572655f737472120b0a090a01610a01620a01630a210a0d666561747572655f666c6f61741210120e0a0c"
    "0000803f00000040000040400a160a0b666561747572655f696e7412071a050a03010203"
)


class Colour(enum.Enum):
    RED = 1


@pytest.fixture
def example():
    features = {
        "feature_int": tf.train.Feature(int64_list=tf.train.Int64List(value=[1, 2, 3])),
        "feature_float": tf.train.Feature(float_list=tf.train.FloatList(value=[1.0, 2.0, 3.0])),
        "feature_str": tf.train.Feature(bytes_list=tf.train.BytesList(value=[b"a", b"b", b"c"])),
    }
    return tf.train.Example(features=tf.train.Features(feature=features))


def test_messages_print_as_sorted_text_format(example):
    assert repr(tf.train.FloatList(value=[1.0, 2.0])) == "value: 1.0\nvalue: 2.0\n"
    assert str(tf.train.BytesList(value=["é"])) == 'value: "\\303\\251"\n'
    assert str(example) == repr(example) == text_format.MessageToString(example)
    assert [line.split('"')[1] for line in str(example).splitlines() if "key:" in line] == sorted(
        example.features.feature
    )


def test_messages_round_trip(example):
    assert tf.train.Example.FromString(WALK_THROUGH) == example
    assert tf.train.Example.FromString(example.SerializeToString()) == example
    assert pickle.loads(pickle.dumps(example)) == example
    assert json_format.Parse(json_format.MessageToJson(example), tf.train.Example()) == example
    assert text_format.Parse(str(example), tf.train.Example()) == example


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("Int64List", [True, np.bool_(False), Colour.RED], [1, 0, 1]),
        ("Int64List", [np.int32(-1), np.uint32(2**32 - 1), np.uint64(2**63 - 1)], [-1, 2**32 - 1, 2**63 - 1]),
        ("Int64List", np.array([[1, 2], [3, 4]], ">u2"), [1, 2, 3, 4]),
        ("Int64List", (n for n in range(2)), [0, 1]),
        ("Int64List", np.array([]), []),
        ("FloatList", np.array([0.1, 1e39]), [float(np.float32(0.1)), np.inf]),
        ("FloatList", [np.float32(0.5), 2, True], [0.5, 2.0, 1.0]),
        ("BytesList", ["é", b"\0", np.str_("a"), bytearray(b"b")], [b"\xc3\xa9", b"\0", b"a", b"b"]),
        ("BytesList", np.array(["a", "bc"]), [b"a", b"bc"]),
        ("BytesList", "abc", [b"abc"]),
    ],
)
def test_lists_coerce(name, value, expected):
    assert list(getattr(tf.train, name)(value=value).value) == expected


@pytest.mark.parametrize("value", [[2**63], [-(2**63) - 1], [2**64, True], [np.uint64(2**63)], np.array([2**63], "u8")])
def test_integers_outside_int64_are_rejected(value):
    with pytest.raises(ValueError, match="range"):
        tf.train.Int64List(value=value)


@pytest.mark.parametrize(
    ("name", "value"), [("Int64List", [1.0]), ("Int64List", [None]), ("FloatList", ["1"]), ("BytesList", [1])]
)
def test_other_types_are_rejected(name, value):
    with pytest.raises(TypeError):
        getattr(tf.train, name)(value=value)
