"""Each feature's range, lengths, most frequent values and size, from one pass in bounded memory."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Unpack

from tfrex.api import ReadOptions
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.errors import SchemaError
from tfrex.records.block import Block, regroup_blocks
from tfrex.records.file_source import OnCorrupt
from tfrex.schema.schema import suggest_name, to_name_list
from tfrex.stats.accumulators import BlockStatistics, StatsAccumulator, accumulate_block, matches_column
from tfrex.stats.results import Stats
from tfrex.storage.source_resolution import Source
from tfrex.tools.sources import iter_blocks, open_records, slice_blocks

_MAX_BLOCK_ROWS = 1 << 16
_BLOCK_BYTES_PER_KEY = 4096
_MAX_JOINED_BYTES = 7 << 20


def stats(
    source: Source,
    *,
    columns: Sequence[str] | None = None,
    limit: int | None = None,
    top: int = 10,
    on_corrupt: OnCorrupt = "raise",
    **read_options: Unpack[ReadOptions],
) -> Stats:
    """Compute statistics of the records as stored, even if they match no single schema or are not Examples.

    `columns` selects features by name or prefix. `limit` stops after that many records. `top` is the number of most
    frequent values to return for each feature.
    """
    if top < 0 or (limit is not None and limit < 1):
        raise ValueError(f"limit must be at least 1 and top at least 0, found limit={limit} and top={top}")
    names = to_name_list(columns)
    records = open_records(source, on_corrupt, **read_options)
    accumulator, first_keys = StatsAccumulator(), list[str]()
    blocks = slice_blocks(iter_blocks(records, "Reading"), 0, limit)
    with closing(accumulate_blocks(blocks, records.threads, names)) as parts:
        for part in parts:
            accumulator.add(part)
            first_keys = first_keys or part.keys
            del part
    result = accumulator.get_result(top)
    for name in names if names and result.records and not result.more_features else ():
        if not any(matches_column(key, name) for key in result.features):
            raise SchemaError(f"there is no such feature{suggest_name(name, first_keys)}", feature=name)
    return result


def accumulate_blocks(
    blocks: Generator[Block, None, None], threads: int, columns: Sequence[str] | None = None
) -> Generator[BlockStatistics, None, None]:
    """Yield each block's statistics, computed in threads. A read error is raised after the preceding records."""

    def process_block(block: Block) -> tuple[BlockStatistics, Exception | None]:
        return accumulate_block(block.payloads, columns), block.error

    min_bytes: int | None = None  # Set from the first block, before any thread starts.
    joined = _join_small_blocks(regroup_blocks(blocks, 1, _MAX_BLOCK_ROWS), lambda: min_bytes or 0)

    # A varint of one byte takes eight once it is decoded.
    with closing(ordered_map(process_block, joined, threads, lambda block: 8 * block.nbytes)) as results:
        for part, error in results:
            if min_bytes is None:  # Each key costs a few microseconds a block, so wide data gets larger blocks.
                min_bytes = min(_BLOCK_BYTES_PER_KEY * len(part.features), _MAX_JOINED_BYTES)
            yield part
            if error is not None:
                raise error
            del part


def _join_small_blocks(
    blocks: Generator[Block, None, None], min_bytes: Callable[[], int]
) -> Generator[Block, None, None]:
    with closing(blocks):
        for first in blocks:
            parts = [first]
            while sum(part.nbytes for part in parts) < min_bytes() and (block := next(blocks, None)) is not None:
                parts.append(block)
            joined = first.join(parts[1:])
            yield Block(joined.payloads, joined.locate, parts[-1].error)
