"""The decoder's word-at-a-time loops, on each side of every boundary, against protobuf and Python."""

import itertools
from random import Random

import numpy as np
import pytest

from fuzz import reference
from fuzz.targets.decoder import check_records
from fuzz.wire import encode_field, encode_varint
from tests.support import serialize_example
from tfrex.kernels.common.spans import Spans


def encode_record(feature, key=b""):
    """Encode a record of one feature. Without `key`, its values have the smallest possible offset."""
    return encode_field(1, encode_field(1, encode_field(1, key) if key else b"", encode_field(2, feature)))


@pytest.mark.parametrize("size", range(1, 12))
def test_a_varint_of_each_size_at_each_offset_in_a_run(size):
    varint = b"\xff" * (size - 1) + b"\x7f"
    for before, after in itertools.product(range(82), (0, 1, 7, 8, 80)):
        payload = encode_record(encode_field(3, encode_field(1, b"\x05" * before + varint + b"\x06" * after)))
        assert (reference.parse_record(payload) is None) == (size > 10)
        check_records([payload], check_public_api=False)


def test_runs_of_mixed_sizes_and_each_truncation():
    random = Random(0)
    run = b"".join(encode_varint(random.getrandbits(random.randint(1, 64))) for _ in range(60))
    for stop in range(len(run) + 1):
        check_records([encode_record(encode_field(3, encode_field(1, run[:stop])))], check_public_api=False)


def test_each_truncation_and_each_flipped_bit_of_a_record():
    payload = serialize_example({"a": [1, -1], "b": [0.5], "é": [b"x", b""]}, {"s": [[300], None]})
    for index in range(len(payload)):
        check_records([payload, payload[:index]], check_public_api=False)
        for bit in range(8):
            check_records(
                [payload, payload[:index] + bytes([payload[index] ^ 1 << bit]) + payload[index + 1 :]],
                check_public_api=False,
            )


@pytest.mark.parametrize("depth", range(94, 103))
def test_groups_nest_as_deep_as_protobuf_allows(depth):
    groups = b"\x23" * depth + b"\x24" * depth
    in_a_step = encode_field(2, encode_field(1, encode_field(2, encode_field(1, encode_field(3, groups)))))
    for payload in (
        serialize_example(a=[1]) + groups,
        encode_record(groups),
        encode_record(encode_field(3, groups)),
        in_a_step,
    ):
        check_records([payload], check_public_api=False)


def test_keys_that_differ_in_one_byte_are_distinct():
    keys = ["a" * index + "b" + "a" * (size - index - 1) for size in range(1, 34) for index in range(size)]
    check_records([serialize_example({key: [number] for number, key in enumerate(keys)})] * 2, check_public_api=False)


@pytest.mark.parametrize("scalar", [[7], [-1], [0.5], [b"x"]])
def test_a_column_of_scalars_with_one_record_that_differs(scalar):
    plain = serialize_example(a=scalar, z=[1])
    others = [
        serialize_example(a=values, z=[1])
        for values in ([1, 2], [300], [0.5, 1.5], [2.5], [b"", b"y"], [b"y" * 200], None)
    ]
    for other, row in itertools.product(
        [*others, serialize_example(z=[1]), b"", plain + plain, plain + others[0]], range(4)
    ):
        check_records([plain] * row + [other] + [plain] * (3 - row))


def test_utf8_validation_matches_python():
    edges = [0x00, 0x41, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC1, 0xC2, 0xDF, 0xE0, 0xED, 0xEF, 0xF0, 0xF4, 0xF5]
    for lead, second, rest, padding in itertools.product(edges, edges, (b"", b"\x80", b"\xbf\xbf", b"A"), (0, 6, 9)):
        text = b"x" * padding + bytes([lead, second]) + rest
        spans = Spans.within(np.frombuffer(text, np.uint8).copy(), [0], [len(text)])
        assert (spans.find_non_text() < 0) == (text.decode(errors="ignore").encode() == text), text
