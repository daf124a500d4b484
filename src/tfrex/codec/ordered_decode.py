"""Decodes blocks on a thread pool and yields the results in row order."""

import operator
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any

from tfrex.codec.decode_errors import DecodeErrorHandler, decode_valid_rows
from tfrex.codec.decoders import DecodeResult, decode_block
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.errors import SchemaError
from tfrex.records.record_source import BlockLoadTask


def decode_in_order(
    decode: Callable[[Any], object],
    tasks: Iterator[BlockLoadTask],
    threads: int,
    estimate_bytes: Callable[[BlockLoadTask], int] = operator.attrgetter("nbytes"),
    error_handler: DecodeErrorHandler | None = None,
) -> Generator[DecodeResult, None, None]:
    """Yield every row that precedes an error, then raise the error.

    With `error_handler`, undecodable rows are skipped, and reported in the consumer's thread in row order.
    """
    if error_handler is None:
        results = ordered_map(lambda task: decode_block(decode, task.load()), tasks, threads, estimate_bytes)
        with closing(results):
            for result in results:
                if result.rows:
                    yield result
                result.get_result()
                del result
        return
    decode = error_handler.add_validation(decode)
    blocks = ordered_map(lambda task: decode_valid_rows(decode, task.load()), tasks, threads, estimate_bytes)
    with closing(blocks):
        for runs, fatal_error in blocks:
            for run in runs:
                if run.rows:
                    yield run._replace(error=None)
                if isinstance(run.error, SchemaError):
                    error_handler.report(run.error)
                del run
            if fatal_error is not None:
                raise fatal_error
            del runs
