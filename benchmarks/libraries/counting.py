"""Consume the output of every candidate in the same way."""

from collections.abc import Iterable, Mapping

from benchmarks.workloads import Workload


def count_rows(rows: Iterable[object]) -> int:
    return sum(1 for _ in rows)


def count_batch_records(batches: Iterable[Mapping], workload: Workload) -> int:
    """Count the records in batches that are dicts of columns."""
    name = find_dense_feature(workload)
    return sum(len(batch[name]) for batch in batches)


def find_dense_feature(workload: Workload) -> str:
    """Return the name of a feature whose column has one item per record in every library."""
    return next(feature.name for feature in workload.features if None not in feature.shape)
