"""Polars: a Dataset as a LazyFrame."""

from collections.abc import Iterator
from contextlib import closing

import polars as pl
from polars.io.plugins import register_io_source

from tfrex.dataset.dataset import Dataset, get_parts
from tfrex.distributed.planner import ReadPlan
from tfrex.distributed.tasks import PartitionTask

__all__ = ["scan"]


def scan(dataset: Dataset) -> pl.LazyFrame:
    """A LazyFrame that reads the files anew for each query, and decodes only the columns that the query uses.

    `polars.scan_arrow_c_stream` opens its stream once, and finds no rows the second time.
    """
    if not isinstance(dataset, Dataset):
        raise TypeError(f"expected a Dataset from tfrex.open, found {type(dataset).__name__}")
    records, decoder, _, error_handler = get_parts(dataset)

    def get_schema() -> pl.Schema:
        return pl.DataFrame(decoder.resolve().arrow_schema.empty_table()).schema

    def iter_frames(
        columns: list[str] | None, predicate: pl.Expr | None, row_limit: int | None, batch_size: int | None
    ) -> Iterator[pl.DataFrame]:
        plan = ReadPlan(decoder.resolve(), error_handler=error_handler)
        plan = plan if columns is None else plan.select(columns or list(plan.decoder.schema)[:1])
        with closing(plan.batches(PartitionTask(records, 0))) as batches:
            for batch in batches:
                # Polars applies neither the limit nor the predicate again, and the limit comes first.
                frame = pl.DataFrame(batch if row_limit is None else batch.slice(0, row_limit))
                yield frame if predicate is None else frame.filter(predicate)
                if row_limit is not None and (row_limit := row_limit - batch.num_rows) <= 0:
                    return

    return register_io_source(iter_frames, schema=get_schema)
