"""Decode fuzzer input into choices, and encode TFRecord frames."""

import struct
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

from tfrex.kernels.framing.frames import crc32c


class ChoiceReader:
    """Reads an input sequentially, and returns zeros after its end."""

    def __init__(self, data: bytes):
        self._data, self._offset = data, 0

    def __bool__(self) -> bool:
        return self._offset < len(self._data)

    def read_bytes(self, count: int) -> bytes:
        self._offset += count
        return self._data[self._offset - count : self._offset].ljust(count, b"\0")

    def read_remaining(self) -> bytes:
        return self.read_bytes(max(0, len(self._data) - self._offset))

    def read_int(self, limit: int) -> int:
        return int.from_bytes(self.read_bytes(-(-(limit - 1).bit_length() // 8)), "little") % limit

    def read_choice(self, options: Sequence[Any]) -> Any:
        return options[self.read_int(len(options))]


def generate_random_inputs(count: int, size: int) -> Iterator[bytes]:
    """Return `count` random seeds of `size` bytes, for a target that reads its input with `ChoiceReader`."""
    random = Random(0)
    return (random.randbytes(size) for _ in range(count))


def compute_checksum(data: bytes) -> bytes:
    """Return the masked CRC-32C. The kernel's portable version is tested separately, and Python would be too slow."""
    crc = crc32c(data, portable=True)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def encode_header(length: int) -> bytes:
    packed = struct.pack("<Q", length)
    return packed + compute_checksum(packed)


def encode_frames(*payloads: bytes) -> bytes:
    return b"".join(encode_header(len(payload)) + payload + compute_checksum(payload) for payload in payloads)
