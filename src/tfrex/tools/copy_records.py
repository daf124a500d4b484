"""`reshard` and `repair`: copy payloads to new files without decoding them."""

import os
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple, Unpack

from tfrex.api import ReadOptions
from tfrex.columns.types import Array
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.errors import CorruptRecordError, ErrorCode, Gap, Option, get_error_code
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.framing import frames
from tfrex.records.file_source import FileSource
from tfrex.records.record_source import RecordSource
from tfrex.records.shard_writer import Sink, create_sink, parse_size
from tfrex.storage.options import StorageOptions
from tfrex.storage.output_validation import Dest, check_output_overlap
from tfrex.storage.source_resolution import Source
from tfrex.storage.stores import LocalStore, find_store
from tfrex.tools.count_records import count_records
from tfrex.tools.external_shuffle import shuffle_blocks
from tfrex.tools.sources import iter_joined_blocks, open_explicit_split


class CopyResult(NamedTuple):
    """The paths written, their record count, and the byte ranges of the source that `repair` dropped."""

    paths: list[str]
    records: int
    gaps: list[Gap]


def reshard(
    source: Source,
    dest: Dest,
    *,
    shards: int | None = None,
    shard_size: int | str | None = None,
    compression: str | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    memory: int | str | None = None,
    temp_dir: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    **read_options: Unpack[ReadOptions],
) -> CopyResult:
    """Merge, split or recompress files atomically. The output options are those of `tfrex.write`.

    `shuffle` gives a uniformly random order, which depends only on `seed` (0) and the record count. It buffers about
    `memory` bytes (256MB), and spills the rest uncompressed to `temp_dir` (by default, the output's directory).
    """
    for name, value in {"seed": seed, "memory": memory, "temp_dir": temp_dir}.items():
        if value is not None and not shuffle:
            raise ValueError(Option(name) + " needs " + Option("shuffle", True))
    records, memory = open_explicit_split(source, **read_options), parse_size("256MB" if memory is None else memory)
    storage_options = read_options.get("storage_options")
    check_output_overlap(records.files, dest, storage_options)
    with create_sink(dest, compression, records.threads, shards, shard_size, overwrite, storage_options) as sink:
        sink.set_total(lambda: _count_if_rereadable(records))
        payloads = _iter_payloads(records, "Shuffling" if shuffle else "Copying")
        with closing(payloads):
            directory = _prepare_temp_directory(dest, temp_dir, storage_options) if shuffle else None
            ordered = shuffle_blocks(payloads, seed or 0, memory, directory, records.threads) if shuffle else payloads
            count = _write_blocks(ordered, sink, records.threads)
        return CopyResult(sink.finish(), count, [])


def repair(
    source: Source,
    dest: Dest,
    *,
    compression: str | None = None,
    overwrite: bool = False,
    **read_options: Unpack[ReadOptions],
) -> CopyResult:
    """Copy every intact record into one file. If the source is corrupt and has none, raise and write nothing."""
    gaps: list[Gap] = []

    def on_gap(gap: Gap) -> None:
        if get_error_code(gap.reason) is ErrorCode.RECORD_TOO_LARGE:  # The record may be intact, so it is not dropped.
            raise CorruptRecordError(gap.reason, gap.path, offset=gap.start)
        gaps.append(gap)

    records = open_explicit_split(source, on_gap, **read_options)
    storage_options = read_options.get("storage_options")
    check_output_overlap(records.files, dest, storage_options)
    with create_sink(dest, compression, records.threads, overwrite=overwrite, storage_options=storage_options) as sink:
        count = _write_blocks(_iter_payloads(records, "Repairing"), sink, records.threads)
        if gaps and not count:
            raise CorruptRecordError("no intact record to keep: " + gaps[0].reason, gaps[0].path)
        return CopyResult(sink.finish(), count, gaps)


def _iter_payloads(records: RecordSource, label: str) -> Generator[Spans, None, None]:
    with closing(iter_joined_blocks(records, label)) as blocks:
        for block in blocks:
            yield block.payloads


def _write_blocks(blocks: Iterator[Spans], sink: Sink, threads: int) -> int:
    def frame_block(payloads: Spans) -> tuple[Array, Array]:
        return frames.frame_payloads(payloads), payloads.get_offsets(frames.FRAME_OVERHEAD)

    count = 0
    with closing(ordered_map(frame_block, blocks, threads, lambda payloads: payloads.nbytes)) as framed_blocks:
        for framed, offsets in framed_blocks:
            sink.write(framed, offsets)
            count += len(offsets) - 1
    return count


def _count_if_rereadable(records: RecordSource) -> int | None:
    """Return the total that equal shards need, or None if a second pass is impossible or slow."""
    if not isinstance(records, FileSource):
        return records.count()
    if records.is_one_pass or any(file.is_remote for file in records.files):
        return None
    return count_records(records).records


def _prepare_temp_directory(
    dest: Dest, temp_dir: str | os.PathLike[str] | None, storage_options: StorageOptions | None
) -> str | None:
    # The output's disk has space for the data, while the system's temporary directory may be small or in memory.
    if temp_dir is None and isinstance(dest, str | os.PathLike):
        store, path = find_store(dest, storage_options)
        temp_dir = os.path.dirname(path) or "." if isinstance(store, LocalStore) else None
    if temp_dir is None:
        return None
    os.makedirs(temp_dir, exist_ok=True)
    return os.fspath(temp_dir)
