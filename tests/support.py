"""Shared test helpers. Framing and serialization follow the format and protobuf, and use none of tfrex's kernels."""

import gzip
import importlib
import json
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

from tfrex import train

ROOT = Path(__file__).parent.parent
COMPRESSORS = {"none": bytes, "gzip": lambda data: gzip.compress(data, mtime=0), "zlib": zlib.compress}


def import_optional_dependency(name):
    """Import module `name`. If it is missing, fail the test under `make test-all` and skip it otherwise."""
    return importlib.import_module(name) if os.environ.get("TFREX_REQUIRE_PARTNERS") else pytest.importorskip(name)


def list_corpus_files():
    if not (directory := os.environ.get("TFREX_CORPUS")):
        return []
    entries = map(json.loads, Path(directory, "manifest.jsonl").read_text().splitlines())
    return [{**entry, "location": Path(directory, entry["file"])} for entry in entries]


def _compute_byte_crc(crc):
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_compute_byte_crc(byte) for byte in range(256)]


def compute_masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc = _CRC_TABLE[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def build_header(length):
    packed = struct.pack("<Q", length)
    return packed + compute_masked_crc(packed)


def build_frames(*payloads):
    return b"".join(build_header(len(payload)) + payload + compute_masked_crc(payload) for payload in payloads)


def save_records(path, payloads, compression="none"):
    path.write_bytes(COMPRESSORS[compression](build_frames(*payloads)))
    return path


def build_feature(values):
    """Build a Feature from None (no kind), an int64 or float32 array, or a list of ints, floats or bytes.

    An empty list becomes a BytesList.
    """
    if values is None:
        return train.Feature()
    kind = values.dtype.kind if isinstance(values, np.ndarray) else type(next(iter(values), b"")).__name__[0]
    name = {"i": "int64_list", "f": "float_list", "b": "bytes_list"}[kind]
    return train.Feature(**{name: {"value": values.tolist() if isinstance(values, np.ndarray) else values}})


def serialize_example(context=None, lists=None, **features):
    """Serialize `context`, `features` and the feature lists in `lists` with protobuf, deterministically."""
    message = train.SequenceExample(
        context={"feature": {name: build_feature(values) for name, values in {**(context or {}), **features}.items()}}
    )
    for name, steps in (lists or {}).items():
        message.feature_lists.feature_list[name].feature.extend(map(build_feature, steps))
    return message.SerializeToString(deterministic=True)


def run_python(code, *arguments, **options):
    """Run `code` in a subprocess, assert that it succeeds, and return its standard output."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, **{"timeout": 300, **options})
    assert result.returncode == 0, result.stderr
    return result.stdout
