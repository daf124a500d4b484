"""Plans a distributed read: a decoder and a list of tasks, without reading all records on the driver."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeVar

from tfrex.codec.decode_errors import DecodeErrorHandler
from tfrex.codec.decoders import Decoder, ExampleDecoder
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.dataset.dataset import Dataset, get_parts
from tfrex.distributed.tasks import (
    PartitionTask,
    TaskSizes,
    estimate_total_bytes,
    find_large_files,
    plan_file_tasks,
    plan_row_tasks,
)
from tfrex.errors import SchemaError
from tfrex.inference.feature_statistics import FeatureStatistics
from tfrex.inference.infer_schema import (
    InferringDecoder,
    cache_statistics,
    collect_block_statistics,
    infer_from_statistics,
    load_stored_statistics,
)
from tfrex.records.block import Block, regroup_blocks
from tfrex.records.file_source import FileSource
from tfrex.records.index import cache
from tfrex.records.shard_writer import parse_size
from tfrex.records.split_points import (
    FileRangeSource,
    InvalidSplitPointError,
    SplitPoints,
    find_exact_split_points,
    probe_split_points,
)
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema, suggest_name

if TYPE_CHECKING:
    import pyarrow as pa

Item = TypeVar("Item")
Result = TypeVar("Result")

SAMPLE_BYTES = 64 << 20
_SAMPLED_FILE_COUNT_RANGE = 32, 256
_SAMPLE_HINT = " (the schema was inferred from a sample: pass a schema, increase `sample`, or run `tfrex index`)"


class ClusterMap(Protocol):
    """`map` on a cluster: yields the results in order, and raises the first error with its original class."""

    def __call__(self, function: Callable[[Item], Result], items: Sequence[Item], /) -> Iterable[Result]: ...


class ReadPlan(NamedTuple):
    """How each task's records become Arrow batches. `names` are the columns to keep, if the decoder gives more."""

    decoder: Decoder
    sampled: bool = False
    names: list[str] | None = None
    error_handler: DecodeErrorHandler | None = None

    @property
    def arrow_schema(self) -> "pa.Schema":
        schema = self.decoder.arrow_schema
        return schema if self.names is None else schema.empty_table().select(self.names).schema

    def select(self, names: Sequence[str]) -> "ReadPlan":
        """Return a plan for the top-level columns `names`, in that order."""
        decoder, available = self.decoder, self.names or self.decoder.schema
        for name in names:
            if name not in available:
                raise SchemaError(f"there is no such column{suggest_name(name, available)}", feature=name)
        # Under `on_decode_error` every column decides which rows there are, and a projection must not change that.
        if type(decoder) is not ExampleDecoder or self.error_handler is not None:
            return self._replace(names=list(names))
        projected = Schema({name: decoder.schema[name] for name in names})
        return self._replace(decoder=ExampleDecoder(projected, max_bytes=decoder.max_bytes))

    def batches(self, task: PartitionTask) -> Generator["pa.RecordBatch", None, None]:
        try:
            with closing(task.iter_batches(self.decoder, self.error_handler and self._report_error)) as batches:
                for batch in batches:
                    yield batch if self.names is None else batch.select(self.names)
        except SchemaError as error:
            if not self.sampled:
                raise
            raise SchemaError(error.reason + _SAMPLE_HINT, error.path, error.record, error.feature) from None

    def _report_error(self, error: SchemaError) -> None:
        """A valid record may contradict a sampled schema. That must fail the job, and not drop the record."""
        assert self.error_handler is not None
        if self.sampled and error.feature is not None:
            fields = self.decoder.schema.leaves()
            if not any(field.encoding and (field.key or name) == error.feature for name, field in fields.items()):
                raise error
        self.error_handler.report(error)


def plan_distributed_read(
    dataset: Dataset,
    cores: int,
    task_size: int | str | None = None,
    sample: int | str | None = None,
    run: ClusterMap | None = None,
) -> tuple[ReadPlan, list[PartitionTask]]:
    """Return the read plan and at least one task, in row order.

    With `run`, the cluster verifies guessed split points first, and infers the schema unless `sample` gives a byte
    count to infer it from. Without `run`, the schema is sampled, and an invalid split point fails the job.
    """
    choose_sizes = partial(TaskSizes.from_total_bytes, cores=cores, task_size=task_size)
    records, source, _, error_handler = get_parts(dataset)
    if sample is not None and not isinstance(source, InferringDecoder):
        raise ValueError(f"sample={sample!r} limits schema inference, but this dataset's schema is declared; remove it")
    files = _SplitPlanner(records, choose_sizes, run) if type(records) is FileSource else None
    if not isinstance(source, InferringDecoder) or source.resolved_decoder is not None:
        plan = ReadPlan(source.resolve())
    elif run is None or sample is not None:
        sample_bytes = parse_size(sample or SAMPLE_BYTES)
        plan = _infer_read_plan(source, partial(sample_files_statistics, source.records, sample_bytes), is_sample=True)
    else:
        planner = files or _SplitPlanner(source.records, choose_sizes, run)
        plan = _infer_read_plan(source, planner.collect_statistics, is_sample=False)
    tasks = list(plan_row_tasks(records, choose_sizes)) if files is None else files.get_verified_tasks()
    if error_handler is not None:
        tasks = [task._replace(rows=None) for task in tasks]  # Ray would answer `count()` from these.
    return plan._replace(error_handler=error_handler), tasks


def _infer_read_plan(
    source: InferringDecoder, collect_statistics: Callable[[Sequence[str] | None], FeatureStatistics], is_sample: bool
) -> ReadPlan:
    sampled = False

    def get_statistics(names: Sequence[str] | None) -> FeatureStatistics:
        nonlocal sampled
        stored = load_stored_statistics(source.records, names)
        sampled = is_sample and stored is None
        return stored or collect_statistics(names)

    try:
        schema = infer_from_statistics(get_statistics, source.overrides, source.columns)
    except SchemaError as error:
        if not sampled or error.record is not None:
            raise
        raise SchemaError(error.reason + _SAMPLE_HINT, feature=error.feature) from None
    if sampled:
        declared = source.overrides.leaves()
        schema = schema.map(lambda name, field: field if name in declared else _relax_field(field))
    reject_unknown_features = sampled and source.columns is None
    return ReadPlan(ExampleDecoder(schema, reject_unknown_features, source.records.max_record_bytes), sampled)


def _relax_field(field: Field) -> Field:
    """Make `field` optional and variable-length, since a sample can prove neither presence nor a fixed length."""
    return replace(field, optional=True, optional_steps=field.sequence, shape=(None,) if field.shape else ())


def sample_files_statistics(records: FileSource, nbytes: int, names: Sequence[str] | None = None) -> FeatureStatistics:
    """Return the statistics of about `nbytes` of records, from the starts of evenly spaced files."""
    min_files, max_files = _SAMPLED_FILE_COUNT_RANGE
    count = min(max(nbytes * len(records.files) // estimate_total_bytes(records), min_files), max_files)
    file_indexes = list(range(len(records.files)))
    if len(file_indexes) > count:  # Jobs leave many empty shards, which a sample would be wasted on.
        file_indexes = [
            file_index for file_index in file_indexes if (records.files[file_index].size or 0) > 64
        ] or file_indexes
        file_indexes = sorted(
            {file_indexes[(len(file_indexes) - 1) * position // (count - 1)] for position in range(count)}
        )

    def iter_first_blocks(file_index: int) -> Generator[Block, None, None]:
        remaining_bytes = nbytes // len(file_indexes)
        with closing(records.select_files([file_index]).scan()) as blocks:
            for block in blocks:
                yield block
                if (remaining_bytes := remaining_bytes - block.nbytes - len(block)) <= 0:
                    return

    def sample_file(file_index: int) -> FeatureStatistics:
        return collect_block_statistics(FeatureStatistics(), iter_first_blocks(file_index), 1, names)

    total = FeatureStatistics()
    for statistics in ordered_map(sample_file, file_indexes, max(records.threads, records.concurrency)):
        total.add(statistics)
    return total


class _SplitPlanner:
    """Plans the tasks of some files, and plans them again if a guessed split point proves invalid."""

    def __init__(self, records: FileSource, choose_sizes: Callable[[int], TaskSizes], run: ClusterMap | None):
        self._records, self._run = records, run
        self._tasks: list[PartitionTask] = []
        self._sizes = choose_sizes(estimate_total_bytes(records))
        large_files = find_large_files(records, self._sizes)
        results = ordered_map(
            partial(probe_split_points, step=self._sizes.part), self._select_each_file(large_files), records.concurrency
        )
        self._split_points = {
            file_index: points for file_index, points in zip(large_files, results, strict=True) if points is not None
        }
        self._split_exactly([file_index for file_index in large_files if file_index not in self._split_points])

    def get_verified_tasks(self) -> list[PartitionTask]:
        """Return the tasks, after verifying guessed split points if there is a cluster."""
        if self._run is not None and (
            paths := {self._records.files[index].path for index in self._get_guessed_files()}
        ):
            ranges = (task for task in self._tasks if isinstance(task.records, FileRangeSource))
            try:
                list(self._run(_verify_task, [task for task in ranges if task.records.files[0].path in paths]))
            except InvalidSplitPointError:
                self._split_exactly(self._get_guessed_files())
        return self._tasks

    def collect_statistics(self, names: Sequence[str] | None) -> FeatureStatistics:
        """Return the statistics of all records. The same pass verifies the split points and counts each task's rows."""
        is_cacheable = all(map(cache.is_cacheable, self._records.files))
        try:
            total = self._run_statistics_pass(names)
        except InvalidSplitPointError:
            self._split_exactly(self._get_guessed_files())
            total = self._run_statistics_pass(names)
        self._split_points = {
            file_index: SplitPoints(points.offsets) for file_index, points in self._split_points.items()
        }
        if is_cacheable:
            cache_statistics(self._records, names, total)
        return total

    def _run_statistics_pass(self, names: Sequence[str] | None) -> FeatureStatistics:
        assert self._run is not None
        total, counted_tasks, file_start = FeatureStatistics(), [], 0
        for task, statistics in zip(
            self._tasks, self._run(partial(_collect_task_statistics, names=names), self._tasks), strict=True
        ):
            if isinstance(task.records, FileRangeSource):
                file_start = file_start if task.records.start else total.records
                for key_statistics in statistics.keys.values():
                    shift = total.records - file_start
                    key_statistics.first_locations = {
                        kind: (path, record + shift) for kind, (path, record) in key_statistics.first_locations.items()
                    }
            counted_tasks.append(task._replace(rows=statistics.records))
            total.add(statistics)
        self._tasks = counted_tasks
        return total

    def _get_guessed_files(self) -> list[int]:
        return [file_index for file_index, points in self._split_points.items() if points.guessed]

    def _select_each_file(self, file_indexes: list[int]) -> list[FileSource]:
        return [self._records.select_files([file_index]) for file_index in file_indexes]

    def _split_exactly(self, file_indexes: list[int]) -> None:
        """Split these files by their indexes, which the cluster builds. Without a cluster they are not split."""
        if self._run is not None:
            results = self._run(
                partial(find_exact_split_points, step=self._sizes.part), self._select_each_file(file_indexes)
            )
            self._split_points |= zip(file_indexes, results, strict=True)
        self._tasks = list(plan_file_tasks(self._records, self._sizes, self._split_points))


def _collect_task_statistics(task: PartitionTask, names: Sequence[str] | None) -> FeatureStatistics:
    with task.locate_errors():
        return collect_block_statistics(FeatureStatistics(), regroup_blocks(task.records.scan(), 1, 1 << 20), 1, names)


def _verify_task(task: PartitionTask) -> None:
    with task.locate_errors():
        for _ in task.records.scan():
            pass
