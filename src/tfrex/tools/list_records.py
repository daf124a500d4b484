"""`head` and `cat`: records as payloads or as JSON Lines."""

import base64
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain, groupby
from operator import itemgetter
from typing import NamedTuple, Unpack

from tfrex.api import ReadOptions
from tfrex.kernels.example.decoder import find_examples
from tfrex.records.block import Block
from tfrex.storage.source_resolution import Source
from tfrex.tools.sources import iter_joined_blocks, open_explicit_split, open_records, slice_blocks


class Record(NamedTuple):
    """A payload, its file's path, and its zero-based index in that file."""

    path: str
    number: int
    payload: bytes


def head(
    source: Source, count: int = 5, *, skip: int = 0, **read_options: Unpack[ReadOptions]
) -> Generator[Record, None, None]:
    """Yield `count` records of any payload type after the first `skip`, and read no further."""

    def iter_records(blocks: Generator[Block, None, None]) -> Generator[Record, None, None]:
        with closing(blocks):
            for block in blocks:
                for row, payload in enumerate(block.payloads):
                    path, record_index = block.locate(row)
                    yield Record(str(path), record_index, payload)

    return iter_records(slice_blocks(open_records(source, **read_options).scan(), skip, count))


def head_json(
    source: Source, count: int = 5, *, skip: int = 0, **read_options: Unpack[ReadOptions]
) -> Generator[bytes, None, None]:
    """Yield the records of `head` as JSON Lines. A payload that is not an Example is `{"$base64": "..."}`."""
    from tfrex.convert.jsonl.writer import format_json_lines

    def iter_runs(block: Block) -> Iterator[tuple[int, Block]]:
        start = 0
        for are_examples, rows in groupby(find_examples(block.payloads)):
            yield are_examples, (run := block.slice(start, start + len(list(rows))))
            start += len(run)

    with closing(slice_blocks(open_records(source, **read_options).scan(), skip, count)) as blocks:
        for are_examples, runs in groupby(chain.from_iterable(map(iter_runs, blocks)), itemgetter(0)):
            if are_examples:
                yield from format_json_lines(run for _, run in runs)
            else:
                payloads = chain.from_iterable(run.payloads for _, run in runs)
                yield from (b'{"$base64":"%s"}\n' % base64.b64encode(payload) for payload in payloads)


def cat(
    source: Source,
    *,
    columns: Sequence[str] | None = None,
    limit: int | None = None,
    progress: bool = False,
    **read_options: Unpack[ReadOptions],
) -> Generator[bytes, None, None]:
    """Yield Examples and SequenceExamples as JSON Lines that `tfrex.convert` reads back, in chunks of whole lines.

    With `limit`, only that many records are read.
    """
    from tfrex.convert.jsonl.writer import format_json_lines

    records = open_explicit_split(source, **read_options)
    if limit is None:
        return format_json_lines(iter_joined_blocks(records, "Reading" if progress else None), columns, records.threads)
    return format_json_lines(slice_blocks(records.scan(), 0, limit), columns)
