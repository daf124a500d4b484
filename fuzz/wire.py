"""Encode and mutate protobuf's wire format, including encodings that protobuf never writes."""

from collections.abc import Callable
from random import Random


def encode_varint(number: int, padding: int = 0) -> bytes:
    """Encode `number` as a varint, with `padding` redundant bytes."""
    number &= (1 << 64) - 1
    count = max(1, -(-number.bit_length() // 7)) + padding
    return bytes(number >> 7 * i & 0x7F | (0x80 if i < count - 1 else 0) for i in range(count))


def encode_field(number: int, *parts: bytes) -> bytes:
    """Encode a length-delimited field."""
    body = b"".join(parts)
    return encode_varint(number << 3 | 2) + encode_varint(len(body)) + body


def split_fields(data: bytes) -> tuple[list[tuple[int, bytes]], bytes]:
    """Return the leading length-delimited fields with one-byte tags, as (number, body), and the remaining bytes."""
    fields, offset = [], 0
    while len(data) - offset >= 2 and data[offset] & 0x87 == 2:
        size, start = data[offset + 1], offset + 2
        if size > 127 and start < len(data):
            size, start = size & 0x7F | data[start] << 7, start + 1
        if size >> 14 or start + size > len(data):
            break
        fields.append((data[offset] >> 3, data[start : start + size]))
        offset = start + size
    return fields, data[offset:]


def mutate_fields(data: bytes, random: Random, mutate_bytes: Callable[[bytes], bytes]) -> bytes:
    """Mutate a field at any depth and update the enclosing lengths, which a byte-level mutation would invalidate."""
    fields, remainder = split_fields(data)
    if not fields or random.random() < 0.08:
        return mutate_bytes(data)
    parts = [encode_field(number, body) for number, body in fields]
    index = random.randrange(len(fields))
    (number, body), mutation = fields[index], random.randrange(40)
    if mutation == 0:
        del parts[index]
    elif mutation < 3:
        parts.insert(random.randrange(len(parts) + 1), parts[index])
    elif mutation == 3:
        parts[index] = encode_field(random.randrange(1, 5), body)
    elif mutation == 4:
        parts[index] = (
            encode_varint(number << 3 | 2, random.randrange(6)) + encode_varint(len(body), random.randrange(6)) + body
        )
    elif mutation == 5:
        remainder = mutate_bytes(remainder)
    else:
        parts[index] = encode_field(number, mutate_fields(body, random, mutate_bytes))
    return b"".join(parts) + remainder
