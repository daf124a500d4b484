"""Divides records into tasks by size: small files are grouped, and large uncompressed files are split."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tfrex.codec.decode_errors import DecodeErrorHandler
from tfrex.codec.decoders import Decoder
from tfrex.dataset.dataset import Dataset
from tfrex.errors import SchemaError
from tfrex.operations.filtering import FilteredSource
from tfrex.records.file_source import FileSource
from tfrex.records.record_source import RecordSource
from tfrex.records.shard_writer import parse_size
from tfrex.records.split_points import FileRangeSource, SplitPoints
from tfrex.records.subset import Subset

if TYPE_CHECKING:
    import pyarrow as pa

_MIN_TASK_BYTES = 1 << 20
_MIN_RANGE_BYTES = 16 << 20
_MAX_TASK_BYTES = 128 << 20
_OPEN_COST_BYTES = 128 << 10  # Opening a file takes about as long as reading this much.
_MAX_SPLIT_POINTS = 1024  # Each costs the driver a read, and this many tasks are enough for any cluster.


class PartitionTask(NamedTuple):
    """The records for one core. `rows` is None if the count is unknown until they are read."""

    records: RecordSource
    nbytes: int
    rows: int | None = None

    @property
    def paths(self) -> list[str] | None:
        return [file.path for file in self.records.files] if isinstance(self.records, FileSource) else None

    def locate_errors(self) -> AbstractContextManager[None]:
        """Return the context in which to read the records, which gives errors their location in the file."""
        return self.records.locate_errors() if isinstance(self.records, FileRangeSource) else nullcontext()

    def iter_batches(
        self, decoder: Decoder, report: Callable[[SchemaError], object] | None = None
    ) -> Generator["pa.RecordBatch", None, None]:
        """With `report`, undecodable rows are skipped, and it receives their errors."""
        reported: list[
            SchemaError
        ] = []  # Reported outside `locate_errors`, which would offset a re-raised error twice.
        handler = None if report is None else DecodeErrorHandler(reported.append)
        with closing(Dataset(self.records, decoder, "", handler).arrow_batches(None)) as batches:  # type: ignore[type-var]
            while True:
                with self.locate_errors():
                    batch = next(batches, None)
                while report is not None and reported:
                    error = reported.pop(0)
                    report(self.records.locate_error(error) if isinstance(self.records, FileRangeSource) else error)
                if batch is None:
                    return
                yield batch


class TaskSizes(NamedTuple):
    """The target bytes of a task that is a `group` of files, and of one that is a `part` of a file."""

    group: int
    part: int

    @staticmethod
    def from_total_bytes(total: int, cores: int, task_size: int | str | None) -> "TaskSizes":
        if task_size is not None:
            group = part = parse_size(task_size)
        else:
            group = min(max(total // (2 * cores), _MIN_TASK_BYTES), _MAX_TASK_BYTES)
            part = max(group, _MIN_RANGE_BYTES)
        return TaskSizes(group, max(part, total // _MAX_SPLIT_POINTS))


def estimate_total_bytes(records: FileSource) -> int:
    if not all(file.is_named for file in records.files):
        raise TypeError("the tasks of a cluster cannot share a file object or a pipe; pass a path or a URL")
    return sum((file.size or 0) + _OPEN_COST_BYTES for file in records.files)


def find_large_files(records: FileSource, sizes: TaskSizes) -> list[int]:
    """Return the indexes of the files to split. Skipping corruption and checking declared counts need whole files."""
    if records.skips_corruption or records.index_manager.declared_counts is not None:
        return []
    return [file_index for file_index, file in enumerate(records.files) if (file.size or 0) >= 1.5 * sizes.part]


def plan_file_tasks(
    records: FileSource, sizes: TaskSizes, split_points: Mapping[int, SplitPoints]
) -> Iterator[PartitionTask]:
    """Yield tasks in record order. `split_points` is keyed by file index."""

    def create_group_task(file_indexes: list[int]) -> PartitionTask:
        group = records.select_files(file_indexes)
        counts = group.index_manager.declared_counts
        return PartitionTask(group, group.total_size or 0, None if counts is None else sum(counts))

    pending: list[int] = []
    pending_bytes = 0
    for file_index, file in enumerate(records.files):
        size, offsets = file.size or 0, split_points[file_index].offsets if file_index in split_points else []
        if pending and (offsets or pending_bytes + size // 2 > sizes.group):
            yield create_group_task(pending)
            pending, pending_bytes = [], 0
        if offsets:
            for start, stop in pairwise([0, *offsets, size]):
                yield PartitionTask(FileRangeSource(file, start, stop, records.max_record_bytes), stop - start)
        else:
            pending.append(file_index)
            pending_bytes += size + _OPEN_COST_BYTES
    if pending:
        yield create_group_task(pending)


def plan_row_tasks(records: RecordSource, choose_sizes: Callable[[int], TaskSizes]) -> Iterator[PartitionTask]:
    """Divide a selection of rows into tasks, by the row count and the size of the first rows."""
    rows = records.count()
    total = int(rows * records.get_sizes(np.arange(min(rows, 64))).mean()) if rows else 0
    count = max(1, min(rows, round(total / choose_sizes(total).part)))
    for start, stop in pairwise(rows * task // count for task in range(count + 1)):
        if isinstance(records, FilteredSource):  # A task gets its own rows, not the mask of all rows.
            subset = Subset(records.parent, records.rows[start:stop])
        else:
            subset = Subset(records, range(start, stop))
        subset.threads = 1
        yield PartitionTask(subset, total // count, stop - start)
