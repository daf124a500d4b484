"""Slices and joins decoded blocks into batches of a fixed size."""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from tfrex.codec.decoders import DecodeResult
from tfrex.columns.types import concatenate_rows
from tfrex.kernels.example.batches import slice_batch

if TYPE_CHECKING:
    import pyarrow as pa

BatchT = TypeVar("BatchT")


class BatchOperations(NamedTuple, Generic[BatchT]):
    slice: Callable[[BatchT, int, int], BatchT]
    join: Callable[[list[BatchT]], BatchT]


def _join_arrow(batches: list["pa.RecordBatch"]) -> "pa.RecordBatch":
    import pyarrow

    return pyarrow.concat_batches(batches) if len(batches) > 1 else batches[0]


NUMPY_OPERATIONS = BatchOperations(slice_batch, concatenate_rows)
ARROW_OPERATIONS = BatchOperations(lambda batch, start, stop: batch.slice(start, stop - start), _join_arrow)


def rebatch(
    results: Iterable[DecodeResult], operations: BatchOperations[BatchT], batch_size: int, drop_remainder: bool
) -> Iterator[BatchT]:
    """Yield batches of `batch_size` rows, copying only those that span blocks. An error is raised after prior rows."""
    pending: list[BatchT] = []
    missing_rows = batch_size
    decode_error: Exception | None = None
    try:
        for result, rows, _ in results:
            start = 0
            while start < rows:
                stop = min(rows, start + missing_rows)
                pending.append(result if stop - start == rows else operations.slice(result, start, stop))
                start, missing_rows = stop, missing_rows - (stop - start)
                if not missing_rows:
                    batch, pending, missing_rows = operations.join(pending), [], batch_size
                    yield batch
                    del batch
            del result
    except Exception as error:
        decode_error = error
    if pending and not drop_remainder:
        yield operations.join(pending)
    if decode_error is not None:
        raise decode_error
