from random import Random

import pytest

from fuzz.inputs import compute_checksum
from tests.support import compute_masked_crc
from tfrex.kernels.framing.frames import crc32c


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(
    ("data", "expected"),
    [  # The check value of CRC-32C, and the examples of RFC 3720, B.4.
        (b"", 0),
        (b"123456789", 0xE3069283),
        (bytes(32), 0x8A9136AA),
        (b"\xff" * 32, 0x62A8AB43),
        (bytes(range(32)), 0x46DD794E),
        (bytes(range(31, -1, -1)), 0x113FDB5C),
    ],
)
def test_known_values(data, expected, portable):
    assert crc32c(data, portable) == expected


def test_the_instruction_agrees_with_the_table_at_every_size_and_alignment():
    data = memoryview(Random(0).randbytes(2500))
    for start in range(8):
        parts = [data[start:stop] for stop in range(start, len(data))]
        assert [crc32c(part) for part in parts] == [crc32c(part, portable=True) for part in parts]


def test_the_table_agrees_with_the_format():
    data = Random(0).randbytes(5000)
    assert compute_checksum(data) == compute_masked_crc(data)
