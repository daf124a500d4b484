"""A minimal TFRecord and Example encoder, so that the data is independent of every candidate."""

import gzip
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np


def encode_entry(name: str, dtype: str, value: object) -> bytes:
    """Encode one feature as an entry of the `Features` map."""
    if dtype == "int64":
        feature = encode_field(3, encode_field(1, b"".join(map(encode_varint, np.ravel(value).tolist()))))
    elif dtype == "float32":
        feature = encode_field(2, encode_field(1, np.asarray(value, "<f4").tobytes()))
    else:
        feature = encode_field(1, encode_field(1, value.encode() if dtype == "string" else value))
    return encode_field(1, encode_field(1, name.encode()) + encode_field(2, feature))


def encode_example(entries: list[bytes]) -> bytes:
    return encode_field(1, b"".join(entries))


def encode_frame(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return length + _compute_masked_crc(length) + payload + _compute_masked_crc(payload)


def read_payloads(path: str | Path) -> Iterator[bytes]:
    """Yield a file's payloads without verifying checksums. A name that ends in `.gz` means gzip."""
    with (gzip.open if str(path).endswith(".gz") else open)(path, "rb") as file:
        while header := file.read(12):
            yield file.read(int.from_bytes(header[:8], "little") + 4)[:-4]


def encode_field(number: int, body: bytes) -> bytes:
    return encode_varint(number << 3 | 2) + encode_varint(len(body)) + body


def encode_varint(value: int) -> bytes:
    value &= (1 << 64) - 1
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _compute_table_entry(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_compute_table_entry(byte) for byte in range(256)]


def _compute_masked_crc(data: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[crc & 255 ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", (crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF)
