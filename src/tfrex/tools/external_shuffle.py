"""A uniform shuffle of more records than fit in memory.

Each record gets a random 64-bit key from its index and the seed, and the records are sorted by key. Data that exceeds
the memory limit is partitioned into temporary files by the key's leading bits, and each file is sorted recursively.
Keys are unique, so the order depends only on the seed and the record count, not on the memory limit or the files.
"""

from collections.abc import Generator, Iterator
from contextlib import ExitStack
from itertools import chain, pairwise
from typing import IO, NamedTuple

import numpy as np

from tfrex.columns.types import Array
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.kernels.common.memory import allocate_bytes
from tfrex.kernels.common.spans import Spans
from tfrex.records.block import BLOCK_BYTES
from tfrex.records.permutation import derive_key, hash_integers
from tfrex.storage.files import create_temporary_file

_BUCKET_BITS = 6  # Three levels of 64 open files stay under the lowest usual limit, of 256.
_ROW_OVERHEAD = 96  # Bytes besides the payload: the frame, the key, the sort index, and copies of the pointer.
_PARTITION_BATCH_BYTES = 8 << 20


class _KeyedChunk(NamedTuple):
    keys: Array
    payloads: Spans

    @property
    def nbytes(self) -> int:
        return self.payloads.nbytes + _ROW_OVERHEAD * len(self.keys)


def shuffle_blocks(
    blocks: Iterator[Spans], seed: int, memory: int, temp_directory: str | None, threads: int
) -> Generator[Spans, None, None]:
    """Yield the payloads in shuffled order, buffering about `memory` bytes and spilling to `temp_directory`."""

    def assign_keys(key: int) -> Iterator[_KeyedChunk]:
        position = 0
        for payloads in blocks:
            yield _KeyedChunk(hash_integers(np.arange(position, position + len(payloads)), key), payloads)
            position += len(payloads)

    def sort_externally(chunks: Iterator[_KeyedChunk], used_bits: int) -> Generator[Spans, None, None]:
        buffered = _take_chunks(chunks, memory)
        if not (overflow := _take_chunks(chunks, 1)):
            yield from _sort_in_memory(buffered)
            return
        with ExitStack() as stack:
            buckets = [stack.enter_context(create_temporary_file(temp_directory)) for _ in range(1 << _BUCKET_BITS)]
            chunks = chain(_drain_chunks(buffered), _drain_chunks(overflow), chunks)
            batches = iter(lambda: _take_chunks(chunks, min(memory, _PARTITION_BATCH_BYTES)), [])
            for partitions in ordered_map(
                lambda batch: _partition_into_buckets(batch, used_bits), batches, min(threads, 2)
            ):
                for bucket, arrays in zip(buckets, partitions, strict=True):
                    bucket.writelines(array.data for array in arrays)
            for bucket in buckets:
                with bucket:
                    yield from sort_externally(_read_bucket(bucket), used_bits + _BUCKET_BITS)

    return sort_externally(assign_keys(derive_key("reshard", seed)), 0)


def _take_chunks(chunks: Iterator[_KeyedChunk], min_bytes: int) -> list[_KeyedChunk]:
    taken = []
    while min_bytes > 0 and (chunk := next(chunks, None)) is not None:
        taken.append(chunk)
        min_bytes -= chunk.nbytes
    return taken


def _drain_chunks(chunks: list[_KeyedChunk]) -> Iterator[_KeyedChunk]:
    """Yield `chunks` in any order, removing each from the list so that it can be freed."""
    while chunks:
        yield chunks.pop()


def _join_chunks(chunks: list[_KeyedChunk]) -> _KeyedChunk:
    return _KeyedChunk(np.concatenate([p.keys for p in chunks]), Spans.concatenate([p.payloads for p in chunks]))


def _sort_in_memory(chunks: list[_KeyedChunk]) -> Iterator[Spans]:
    if chunks:
        keys, payloads = joined = _join_chunks(chunks)
        order = np.argsort(keys)
        step = max(1, BLOCK_BYTES * len(keys) // max(1, joined.nbytes))
        for start in range(0, len(keys), step):
            yield payloads.take(order[start : start + step])


def _partition_into_buckets(chunks: list[_KeyedChunk], used_bits: int) -> list[list[Array]]:
    """Return the arrays to append to each bucket: a count, the keys, the payload offsets, and the payload bytes."""
    keys, payloads = _join_chunks(chunks)
    bucket_ids = (keys << np.uint64(used_bits) >> np.uint64(64 - _BUCKET_BITS)).astype(np.uint8)
    order = np.argsort(bucket_ids, kind="stable")
    keys, payloads = keys[order], payloads.take(order)
    offsets, data = payloads.get_offsets(), payloads.join()
    return [
        [np.array([b - a], np.int64), keys[a:b], offsets[a : b + 1], data[offsets[a] : offsets[b]]] if a < b else []
        for a, b in pairwise(np.searchsorted(bucket_ids[order], np.arange((1 << _BUCKET_BITS) + 1)).tolist())
    ]


def _read_bucket(bucket: IO[bytes]) -> Iterator[_KeyedChunk]:
    bucket.seek(0)
    while header := bucket.read(8):
        count = np.frombuffer(header, np.int64).item()
        keys = np.frombuffer(bucket.read(8 * count), np.uint64)
        offsets = np.frombuffer(bucket.read(8 * count + 8), np.int64)
        offsets = offsets - offsets[0]
        data = allocate_bytes(int(offsets[-1]))
        size = bucket.readinto(data)  # type: ignore[attr-defined]
        yield _KeyedChunk(keys, Spans.within(data[:size], offsets[:-1], offsets[1:]))
