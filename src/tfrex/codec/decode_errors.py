"""`on_decode_error`: find the rows of a block that cannot be decoded, and skip or replace them."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from tfrex.codec.decoders import Decoder, DecodeResult, decode_block
from tfrex.columns.types import Array, concatenate_rows
from tfrex.errors import DataLossWarning, RowError, SchemaError
from tfrex.records.block import Block
from tfrex.records.permutation import permute
from tfrex.records.record_source import RecordSource

OnDecodeError: TypeAlias = Literal["raise", "skip"] | Callable[[SchemaError], object]

_MAX_REPLACEMENT_ATTEMPTS = 1000


class DecodeErrorHandler(NamedTuple):
    """`report` receives the error of each undecodable row.

    `validator` is set where the output keeps encoded values as they are stored. It decodes them nevertheless, so that
    every interface drops the same rows.
    """

    report: Callable[[SchemaError], object]
    validator: Decoder | None = None

    def with_validator(self, decoder: Decoder) -> "DecodeErrorHandler":
        return self._replace(validator=self.validator or decoder)

    def add_validation(self, decode: Callable[[Block], object]) -> Callable[[Block], object]:
        return decode if self.validator is None else partial(_validate_and_decode, self.validator, decode)


def create_error_handler(on_decode_error: OnDecodeError) -> DecodeErrorHandler | None:
    """Return the handler for `on_decode_error`, or None for "raise"."""
    if callable(on_decode_error):
        return DecodeErrorHandler(on_decode_error)
    if on_decode_error not in ("raise", "skip"):
        raise ValueError(f'on_decode_error must be "raise", "skip" or a function, found {on_decode_error!r}')
    return None if on_decode_error == "raise" else DecodeErrorHandler(_warn_of_data_loss)


def _warn_of_data_loss(error: SchemaError) -> None:
    warnings.warn(f"skipped an undecodable row: {error}", DataLossWarning, stacklevel=3)


def _validate_and_decode(validator: Decoder, decode: Callable[[Block], object], block: Block) -> object:
    validate_block(validator, block)
    return decode(block)


def validate_block(decoder: Decoder, block: Block) -> None:
    """Decode the rows in bounded memory and discard the result. Raises RowError."""
    for start in range(0, len(block), decoder.max_rows):
        try:
            decoder.to_row_batch(block.slice(start, min(start + decoder.max_rows, len(block))))
        except RowError as error:
            raise RowError(start + error.row, error.reason, error.feature) from None


class DecodedRuns(NamedTuple):
    """Each run holds consecutive valid rows, perhaps none, and the error of the undecodable row after them, if any.

    `fatal_error` follows the last run and cannot be skipped: file corruption, or a limit on a whole batch.
    """

    runs: list[DecodeResult]
    fatal_error: Exception | None


def decode_valid_rows(decode: Callable[[Block], object], block: Block) -> DecodedRuns:
    """A row is undecodable if it fails on its own, so the result does not depend on the block boundaries.

    After an error the attempt size restarts from the last run's length, which keeps the total work linear.
    """
    runs: list[DecodeResult] = []
    start, attempt_size = 0, len(block)
    while start < len(block):
        run = decode_block(decode, block.slice(start, min(start + attempt_size, len(block))))
        start += run.rows
        if run.error is not None:
            if decode_block(decode, block.slice(start, start + 1)).error is None:
                return DecodedRuns([*runs, run._replace(error=None)], run.error)
            start += 1
        runs.append(run)
        attempt_size = 2 * run.rows or 1
    return DecodedRuns(runs, block.error)


def decode_with_replacement(
    decode: Callable[[Block], object], records: RecordSource, block: Block, get_key: Callable[[int], int]
) -> tuple[Any, Array | None]:
    """Return a batch of `len(block)` rows, and an array of each row's SchemaError or None (None if there are none).

    The undecodable row at index `i` of the block is replaced by a random row of `records` that depends only on
    `get_key(i)`.
    """
    runs, fatal_error = decode_valid_rows(decode, block)
    if fatal_error is not None:
        raise fatal_error
    if len(runs) == 1 and runs[0].error is None:
        return runs[0].result, None
    batches, errors, index = [], np.full(len(block), None, object), 0
    for run in runs:
        if run.rows:
            batches.append(run.result)
            index += run.rows
        if isinstance(run.error, SchemaError):
            batches.append(_decode_replacement(decode, records, get_key(index), run.error))
            errors[index] = run.error
            index += 1
    return concatenate_rows(batches), errors


def _decode_replacement(
    decode: Callable[[Block], object], records: RecordSource, key: int, error: SchemaError
) -> object:
    row_count = records.count()
    candidates = permute(np.arange(min(row_count, _MAX_REPLACEMENT_ATTEMPTS)), row_count, key).tolist()
    for row in candidates:
        if (candidate := decode_block(decode, records.take_one(row).raise_if_failed())).error is None:
            return candidate.result
    reason = f"on_decode_error found no replacement in {len(candidates):,} rows, so check the schema: {error.reason}"
    raise SchemaError(reason, error.path, error.record, error.feature)
