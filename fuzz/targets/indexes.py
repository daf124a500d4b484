"""No sidecar, cache entry or DALI index may crash a reader or make it return a record that is not in the file.

An input's first byte selects the data file and the index type, and the rest is the index. Most cases get a valid
header and checksum, which the fuzzer would seldom produce.
"""

import functools
import os
import shutil
import struct
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import tfrex
from tests.support import COMPRESSORS, save_records, serialize_example
from tfrex.kernels.framing.frames import crc32c

MAX_BYTES = 1024
_PAYLOADS = [serialize_example({"n": [n], "text": [b"x" * n]}, {"steps": [[0.5]] * n}) for n in range(4)]
_CASES = [
    (compression, kind, fix_checksum)
    for compression in COMPRESSORS
    for kind, fix_checksum in [
        ("dali", False),
        *((kind, r) for kind in ("sidecar", "offsets", "statistics") for r in (0, 1)),
    ]
]
_HEADER = struct.Struct("<8sIIQQ")


@functools.cache
def _create_files(compression):
    """Create a data file. Return its directory, path and schema, and the (path, bytes) of each index type."""
    temporary = tempfile.TemporaryDirectory()
    directory = Path(temporary.name)
    path = save_records(directory / "data", _PAYLOADS, compression)
    with mock.patch.dict(os.environ, TFREX_CACHE=str(directory / "cache")):
        schema = tfrex.open(path).schema
        index_paths = {
            "statistics" if b'"keys"' in p.read_bytes() else "offsets": p for p in directory.glob("cache/*.tfrex-cache")
        }
        index_paths["sidecar"] = Path(*tfrex.write_index(path))
    indexes = {kind: (index_path, index_path.read_bytes()) for kind, index_path in index_paths.items()}
    sizes = [len(payload) + 16 for payload in _PAYLOADS]
    indexes["dali"] = directory / "data.idx", "".join(f"{sum(sizes[:i])} {n}\n" for i, n in enumerate(sizes)).encode()
    return temporary, path, schema, indexes


def check_input(data):
    compression, kind, fix_checksum = _CASES[sum(data[:1]) % len(_CASES)]
    _, path, schema, indexes = _create_files(compression)
    indexes["sidecar"][0].unlink(missing_ok=True)
    shutil.rmtree(path.parent / "cache")
    (path.parent / "cache").mkdir()
    indexes[kind][0].write_bytes(_encode_index(data[1:]) if fix_checksum else data[1:])
    options = {"threads": 1, "dali_index": indexes[kind][0] if kind == "dali" else None}
    with mock.patch.dict(os.environ, TFREX_CACHE=str(path.parent / "cache")):
        if fix_checksum or kind == "dali":
            _check_only_real_records(
                path, options, kind in ("sidecar", "statistics"), compression != "none" or _declares_compression(data)
            )
        elif data[1:] == indexes[kind][1] or not _has_valid_checksum(data[1:]):  # A corrupt index is rebuilt.
            assert tfrex.open(path, message=bytes, **options)[list(range(len(_PAYLOADS)))] == _PAYLOADS
            assert tfrex.open(path, **options).schema == schema


def _declares_compression(data):
    """Return whether a forged index may mark a plain file as compressed, which tfrex trusts without checking."""
    return b"gzip" in data or b"zlib" in data


def _check_only_real_records(path, options, has_feature_statistics, may_stop_early):
    dataset = tfrex.open(path, message=bytes, **options)
    with suppress(tfrex.TFRecordError):
        for row in range(len(dataset)):
            with suppress(tfrex.TFRecordError):
                assert dataset[row] in _PAYLOADS
        # Only inflating a whole file could detect that a forged index omits its last records.
        expected = _PAYLOADS[: len(dataset)] if may_stop_early else _PAYLOADS
        with suppress(tfrex.TFRecordError):
            assert dataset[list(range(len(dataset)))] == expected
        assert sorted(row for batch in tfrex.Loader(dataset, 3) for row in batch) == sorted(expected)
    if has_feature_statistics:
        with suppress(tfrex.TFRecordError):
            assert [row["n"] for row in tfrex.open(path, **options)] == list(range(len(_PAYLOADS)))


def _encode_index(body):
    """Encode an index with a valid header from `body`: the metadata, a line feed, and the offsets."""
    metadata, _, offsets = body.partition(b"\n")
    metadata, count = metadata + b" " * (-len(metadata) % 8), len(offsets) // 8
    checked = struct.pack("<QQ", len(metadata), count) + metadata + offsets[: 8 * count]
    return b"TFRXIDX\n" + struct.pack("<II", 1, crc32c(checked)) + checked


def _has_valid_checksum(index):
    return len(index) >= _HEADER.size and _HEADER.unpack_from(index)[2] == crc32c(index[16:])


def generate_seeds():
    for case_index, (compression, kind, fix_checksum) in enumerate(_CASES):
        index = _create_files(compression)[3][kind][1]
        if fix_checksum:
            metadata_end = _HEADER.size + _HEADER.unpack_from(index)[3]
            index = index[_HEADER.size : metadata_end] + b"\n" + index[metadata_end:]
        yield bytes([case_index]) + index
