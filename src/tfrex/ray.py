"""Ray Data: `read` returns a `ray.data.Dataset` of Arrow blocks, and `write` saves one."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import ray
from ray.data import Datasink, Datasource, ReadTask
from ray.data.block import Block, BlockAccessor, BlockMetadata

from tfrex import api
from tfrex.dataset.dataset import Dataset
from tfrex.distributed.commit_protocol import DistributedWriteJob, StagedFiles
from tfrex.distributed.planner import Item, ReadPlan, Result, plan_distributed_read
from tfrex.distributed.tasks import PartitionTask
from tfrex.errors import SchemaError
from tfrex.schema.schema import SchemaLike
from tfrex.storage.options import StorageOptions
from tfrex.storage.source_resolution import Source
from tfrex.storage.stores import find_store
from tfrex.writer.writer import WriteResult

if TYPE_CHECKING:
    from ray.data._internal.execution.interfaces import TaskContext

__all__ = ["read", "write"]

_RAGGED_TENSOR_TYPE = "ray.data.arrow_variable_shaped_tensor"
_PICKLED_OBJECT_TYPE = "ray.data.arrow_pickled_object"


def read(
    source: "Source | Dataset",
    *,
    sample: int | str | None = None,
    task_size: int | str | None = None,
    concurrency: int | None = None,
    ray_remote_args: Mapping[str, object] | None = None,
    **options: Any,
) -> ray.data.Dataset:
    """The rows of a source, with the columns of `to_arrow()`. `options` are those of `tfrex.open`.

    - With no schema given or stored, the cluster infers it now, from all the records. `sample`, as in "64MB", infers it
      from that much instead, and then a record that does not fit is an error.
    - `task_size` is the bytes of files for one task. By default each core gets two tasks, of up to 128 MiB.
    - `concurrency` and `ray_remote_args` are as for Ray's own readers.
    """
    if isinstance(source, Dataset) and options:
        raise TypeError(f"source is an open Dataset; pass {', '.join(options)} to tfrex.open")
    dataset = source if isinstance(source, Dataset) else api.open(source, **options)
    if not ray.is_initialized():
        ray.init()
    core_count = max(1, int(ray.cluster_resources().get("CPU", 1)))
    plan, tasks = plan_distributed_read(
        dataset, core_count, task_size, sample, partial(_map_on_cluster, ray_remote_args or {})
    )
    # By default, Ray would split each task's output into blocks of a megabyte.
    return ray.data.read_datasource(
        TFRexDatasource(plan, tasks),
        override_num_blocks=len(tasks),
        concurrency=concurrency,
        **({"ray_remote_args": ray_remote_args} if ray_remote_args else {}),
    )


def write(
    dataset: ray.data.Dataset,
    dest: str | os.PathLike[str],
    *,
    schema: SchemaLike | None = None,
    overrides: SchemaLike | None = None,
    compression: str | None = None,
    shard_size: int | str | None = None,
    overwrite: bool = False,
    append: bool = False,
    storage_options: StorageOptions | None = None,
    concurrency: int | None = None,
    ray_remote_args: Mapping[str, object] | None = None,
) -> WriteResult:
    """Write a `ray.data.Dataset`, all or nothing, with a shard for each block. The options are `tfrex.write`'s.

    The shards are `dest-00000-of-00008`. If `dest` is a directory or ends in a slash, they go inside it, and `append`
    adds them to those that are there.
    """
    store, path = find_store(dest, storage_options)
    job = DistributedWriteJob(
        dest,
        is_directory=path.endswith(("/", os.sep)) or store.is_directory(path),
        overwrite=overwrite,
        append=append,
        schema=schema,
        overrides=overrides,
        compression=compression,
        shard_size=shard_size,
        storage_options=storage_options,
    )
    sink = TFRexDatasink(job)
    try:
        dataset.write_datasink(sink, concurrency=concurrency, ray_remote_args=ray_remote_args)
    except BaseException:  # Ray does not call `on_write_failed` on Ctrl-C.
        job.abort()
        raise
    return sink.result


def _map_on_cluster(
    remote_args: Mapping[str, object], function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[Result]:
    call = ray.remote(_apply_function).options(**remote_args)
    pending = [call.remote(function, item) for item in items][::-1]
    try:
        while pending:
            yield ray.get(pending.pop())
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    finally:
        for result in pending:
            ray.cancel(result)


def _apply_function(function: Callable[[Item], Result], item: Item) -> Result:
    return function(item)


class TFRexDatasource(Datasource):
    def __init__(self, plan: ReadPlan, tasks: list[PartitionTask], projection_map: dict[str, str] | None = None):
        super().__init__()
        self._plan, self._tasks = plan, tasks
        self._projection_map = projection_map

    def supports_projection_pushdown(self) -> bool:
        return True

    def apply_projection(self, projection_map: dict[str, str] | None) -> "TFRexDatasource":
        """Ray's implementation would keep the previous column order, and ignore unknown names."""
        if projection_map is None:
            return self
        names = list(projection_map)
        return TFRexDatasource(self._plan.select(names), self._tasks, {name: name for name in names})

    def estimate_inmemory_data_size(self) -> int:
        return sum(task.nbytes for task in self._tasks)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, data_context: object = None
    ) -> list[ReadTask]:
        schema = self._plan.arrow_schema
        limit_option = {} if per_task_row_limit is None else {"per_task_row_limit": per_task_row_limit}  # Ray 2.50+.
        return [
            ReadTask(
                _create_read_function(self._plan, task),
                BlockMetadata(num_rows=task.rows, size_bytes=task.nbytes, exec_stats=None, input_files=task.paths),
                schema=None if index else schema,  # Ray would compare them all.
                **limit_option,
            )
            for index, task in enumerate(self._tasks)
        ]


def _create_read_function(plan: ReadPlan, task: PartitionTask) -> Callable[[], Iterator[pa.Table]]:
    def read_tables() -> Iterator[pa.Table]:
        yield plan.arrow_schema.empty_table()  # So that a task with no rows has the columns too.
        for batch in plan.batches(task):
            # Ray counts rows by asking for no columns, and loses the rows of a table that has none.
            yield pa.Table.from_batches([batch]) if batch.num_columns else pa.table({"_": pa.nulls(batch.num_rows)})

    return read_tables


class TFRexDatasink(Datasink):
    result: WriteResult

    def __init__(self, job: DistributedWriteJob):
        self._job = job

    def write(self, blocks: Iterable[Block], ctx: "TaskContext") -> tuple[int, StagedFiles]:
        return ctx.task_idx, self._job.stage(map(_to_standard_table, blocks))

    def on_write_complete(self, write_result: "ray.data.datasource.WriteResult") -> None:
        self.result = self._job.commit([staged for _, staged in sorted(write_result.write_returns)])


def _to_standard_table(block: Block) -> pa.Table:
    table = BlockAccessor.for_block(block).to_arrow()
    for index, field in enumerate(table.schema):
        if _has_ray_type(field.type):
            column = _to_standard_array(table.column(index).combine_chunks(), field.name)
            table = table.set_column(index, field.with_type(column.type), column)
    return table


def _has_ray_type(arrow_type: pa.DataType) -> bool:
    if pa.types.is_struct(arrow_type):
        return any(_has_ray_type(field.type) for field in arrow_type)
    return getattr(arrow_type, "extension_name", "") in (_RAGGED_TENSOR_TYPE, _PICKLED_OBJECT_TYPE)


def _to_standard_array(array: pa.Array, name: str) -> pa.Array:
    """Convert Ray's extension types, whose storage layout would otherwise be written instead of their values."""
    if not _has_ray_type(array.type):
        return array
    if pa.types.is_struct(array.type):
        names = [field.name for field in array.type]
        children = [
            _to_standard_array(child, f"{name}/{key}") for key, child in zip(names, array.flatten(), strict=True)
        ]
        return pa.StructArray.from_arrays(children, names)
    if array.type.extension_name == _PICKLED_OBJECT_TYPE:
        raise SchemaError("the column holds Python objects; turn them into numbers, text or arrays", feature=name)
    return array.storage.flatten()[array.storage.type.get_field_index("data")]
