"""Opening and scanning the records that a tool reads."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import TypeVar, Unpack

from tfrex.api import ReadOptions, resolve_source
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.concurrency.progress import Progress
from tfrex.concurrency.thread_pool import is_job_cancelled
from tfrex.records.block import Block, regroup_blocks
from tfrex.records.file_source import FileSource, OnCorrupt
from tfrex.records.read_planner import SMALL_FILE_BYTES
from tfrex.records.record_source import RecordSource
from tfrex.storage.files import DataFile
from tfrex.storage.source_resolution import Source, expand_globs
from tfrex.tfds import find_dataset_directory

Result = TypeVar("Result")

_MAX_JOINED_ROWS = 1 << 20


def open_records(source: Source, on_corrupt: OnCorrupt = "raise", **read_options: Unpack[ReadOptions]) -> RecordSource:
    """Open `source` for inspection. Without `split`, a TFDS directory gives all of its splits."""
    source = expand_globs(source, read_options.get("storage_options"))
    if (
        read_options.get("split") is None
        and find_dataset_directory(source, read_options.get("storage_options")) is not None
    ):
        read_options["split"] = "all"
    return open_explicit_split(source, on_corrupt, **read_options)


def open_explicit_split(
    source: Source, on_corrupt: OnCorrupt = "raise", **read_options: Unpack[ReadOptions]
) -> RecordSource:
    """Open `source` for copying. With several splits, `split` is required, so test and training data are not mixed."""
    return resolve_source(source, on_corrupt, **read_options).records


def iter_blocks(records: RecordSource, label: str | None = None) -> Generator[Block, None, None]:
    """Scan `records`. With `label`, a long pass shows a progress bar."""
    if label is None:
        yield from records.scan()
    else:
        with Progress(label, records.total_size) as progress:
            yield from records.scan(progress.advance)


def iter_joined_blocks(records: RecordSource, label: str | None = None) -> Generator[Block, None, None]:
    """Like `iter_blocks`, but small files share a block, which amortizes the cost per block."""
    if len(records.files) == 1:  # It may be a pipe, whose records should not wait for later ones.
        yield from iter_blocks(records, label)
        return
    with closing(regroup_blocks(iter_blocks(records, label), 1, _MAX_JOINED_ROWS)) as blocks:
        for block in blocks:
            if len(block):
                yield Block(block.payloads, block.locate)
            block.raise_if_failed()


def slice_blocks(blocks: Generator[Block, None, None], skip: int, count: int | None) -> Generator[Block, None, None]:
    """Yield the blocks of `count` records (None for all) after the first `skip`, and read no further."""
    if skip < 0 or (count or 0) < 0:
        raise ValueError(f"count and skip must not be negative, found count={count} and skip={skip}")

    def iter_slices(skip: int, remaining: int) -> Generator[Block, None, None]:
        with closing(blocks):
            while remaining and (block := next(blocks, None)) is not None:
                start = min(skip, len(block))
                stop = min(start + remaining, len(block))
                skip, remaining = skip - start, remaining - (stop - start)
                if start < stop:
                    yield block.slice(start, stop)

    return iter_slices(skip, 1 << 63 if count is None else count)


def map_files(
    function: Callable[[int, Iterator[Block], int], Result], records: FileSource, label: str
) -> Generator[Result, None, None]:
    """Yield `function(file_index, blocks, threads)` for each file, so that an error in one does not end the scan."""
    # Processing a small file is mostly Python code that holds the GIL, so threads would slow it down.
    are_small = (records.total_size or 0) < SMALL_FILE_BYTES * len(records.files)
    threads = max(1 if are_small else records.threads, records.concurrency)
    threads_per_file = -(-records.threads // max(1, min(threads, len(records.files))))

    def scan_file(file: DataFile) -> Generator[Block, None, None]:
        source = FileSource([file], max_record_bytes=records.max_record_bytes, threads=threads_per_file)
        with closing(source.scan(progress.advance)) as blocks:
            for block in blocks:
                if is_job_cancelled():
                    raise InterruptedError
                yield block

    def process_file(file_index: int) -> Result:
        with closing(scan_file(records.files[file_index])) as blocks:
            return function(file_index, blocks, threads_per_file)

    with Progress(label, records.total_size) as progress:
        yield from ordered_map(process_file, range(len(records.files)), threads, ahead=8 * threads, is_eager=True)
