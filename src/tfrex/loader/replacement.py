"""Carry the replacements of undecodable rows from the worker threads to the delivery of their batch.

A batch without replacements is passed as it is, so that valid data has no added cost.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tfrex.codec.decode_errors import DecodeErrorHandler
from tfrex.columns.types import Array, concatenate_rows, take_rows
from tfrex.kernels.example.batches import slice_batch


class ReplacedBatch(NamedTuple):
    """`reports` has an item for each row: None, or the call that reports the error of the row that it replaced."""

    batch: Any
    reports: Array


def deliver_batch(batch: object, count_replacements: Callable[[int], None]) -> object:
    """Unwrap a ReplacedBatch, and report its errors in the consumer's thread."""
    if not isinstance(batch, ReplacedBatch):
        return batch
    reports = list(filter(None, batch.reports))
    for report in reports:
        report()
    count_replacements(len(reports))
    return batch.batch


def attach_errors(batch: object, errors: Array | None, handler: DecodeErrorHandler) -> object:
    if errors is None:
        return batch
    return ReplacedBatch(batch, np.array([error and partial(handler.report, error) for error in errors], object))


def take_batch_rows(batch: object, rows: Array | slice) -> object:
    """`take_rows` that also accepts a ReplacedBatch."""
    if isinstance(batch, ReplacedBatch):
        return ReplacedBatch(take_rows(batch.batch, rows), batch.reports[rows])
    return slice_batch(batch, rows.start, rows.stop) if isinstance(rows, slice) else take_rows(batch, rows)


def concatenate_batches(batches: Sequence[Any], row_counts: Sequence[int]) -> object:
    """`concatenate_rows` that also accepts ReplacedBatches."""
    if not any(isinstance(batch, ReplacedBatch) for batch in batches):
        return concatenate_rows(batches)
    parts = [
        batch if isinstance(batch, ReplacedBatch) else ReplacedBatch(batch, np.full(row_count, None))
        for batch, row_count in zip(batches, row_counts, strict=True)
    ]
    return ReplacedBatch(concatenate_rows([p.batch for p in parts]), np.concatenate([p.reports for p in parts]))
