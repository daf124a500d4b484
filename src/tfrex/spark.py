"""Spark: after `register(spark)`, `spark.read.format("tfrex")` and `df.write.format("tfrex")` move Arrow batches."""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql.datasource import (
    DataSource,
    DataSourceArrowWriter,
    DataSourceReader,
    InputPartition,
    WriterCommitMessage,
)
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType

from tfrex import api
from tfrex.codec.decoders import ExampleDecoder
from tfrex.dataset.dataset import Dataset, get_parts
from tfrex.distributed import spark_types
from tfrex.distributed.commit_protocol import DistributedWriteJob, StagedFiles
from tfrex.distributed.planner import SAMPLE_BYTES, ReadPlan, plan_distributed_read, sample_files_statistics
from tfrex.distributed.tasks import PartitionTask
from tfrex.inference.infer_schema import InferringDecoder
from tfrex.records.shard_writer import parse_size
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema, suggest_name

__all__ = ["register"]

_OptionParser: TypeAlias = Callable[[str], object]


def register(spark: SparkSession) -> None:
    """Add the format "tfrex" to a session. Every executor needs tfrex installed."""
    # Spark plans in a process with no session, so the class stores the core count. Spark Connect does not report it.
    cores = spark.sparkContext.defaultParallelism if hasattr(spark, "_jsc") else TFRexDataSource.cores
    spark.dataSource.register(type("TFRexDataSource", (TFRexDataSource,), {"cores": cores}))


def _parse_path(text: str) -> str:
    return re.sub(r"^file:(?=/[^/])", "", text)  # As Hadoop writes local paths.


def _create_choice_parser(**choices: object) -> _OptionParser:
    def parse_choice(text: str) -> Any:
        if text.lower() not in choices:
            raise ValueError(f"expected {' or '.join(choices)}")
        return choices[text.lower()]

    return parse_choice


def _parse_names(text: str) -> list[str]:
    return json.loads(text) if text.lstrip().startswith("[") else [name.strip() for name in text.split(",")]


_COMMON_OPTIONS: dict[str, _OptionParser] = {
    "path": _parse_path,
    "schema": Schema.from_json,
    "overrides": Schema.from_json,
    "storage_options": json.loads,
}
_READ_OPTIONS: dict[str, _OptionParser] = _COMMON_OPTIONS | {
    "paths": lambda text: list(map(_parse_path, json.loads(text))),
    "columns": _parse_names,
    "split": str,
    "message": _create_choice_parser(bytes=bytes),
    "partial": _create_choice_parser(true=True, false=False),
    "on_corrupt": str,
    "on_decode_error": str,
    "max_record_bytes": parse_size,
    "sample": parse_size,
    "task_size": parse_size,
}
_WRITE_OPTIONS: dict[str, _OptionParser] = _COMMON_OPTIONS | {"compression": str, "shard_size": parse_size}


def _parse_options(options: Mapping[str, str], parsers: Mapping[str, _OptionParser]) -> dict[str, Any]:
    """Parse the string `options`. Spark lowercases the keys, so both `taskSize` and `task_size` are accepted."""
    names = {name.replace("_", ""): name for name in parsers}
    parsed: dict[str, object] = {}
    for key, text in options.items():
        if (name := names.get(key.lower().replace("_", ""))) is None:
            raise ValueError(f"tfrex has no option {key!r} here{suggest_name(key, parsers)}")
        try:
            parsed[name] = parsers[name](text)
        except ValueError as error:
            raise ValueError(f"invalid value for the option {name!r}: {error}") from None
    if not parsed.get("path") and not parsed.get("paths"):
        raise ValueError("tfrex needs a path, as in load(path) or save(path)")
    return parsed


class TFRexDataSource(DataSource):
    cores = 16
    _cached_plan: tuple[ReadPlan, list[PartitionTask]] | None = None

    @classmethod
    def name(cls) -> str:
        return "tfrex"

    def schema(self) -> StructType:
        """Spark calls this on `load`, unless the user gave it a schema, and keeps this object for `reader`."""
        self._cached_plan = self._plan_read(None)
        plan = self._cached_plan[0]
        columns = spark_types.to_spark_columns(plan.arrow_schema, plan.decoder.arrow_compatible_schema)
        return _add_spark_metadata(from_arrow_schema(pa.schema(columns)), columns)

    def reader(self, schema: StructType) -> DataSourceReader:
        columns = _to_arrow_schema(schema)
        plan, tasks = self._cached_plan or self._plan_read(columns)
        self._cached_plan = None  # Spark sends this object to every task.
        return _SparkReader(plan, tasks, columns)

    def writer(self, schema: StructType, overwrite: bool) -> DataSourceArrowWriter:
        options = _parse_options(self.options, _WRITE_OPTIONS)
        overrides = options.pop("overrides", Schema()).leaves()
        if "schema" not in options:
            columns = _to_arrow_schema(schema)
            overrides = dict(spark_types.get_write_fields(c for c in columns if c.name not in overrides)) | overrides
        job = DistributedWriteJob(
            options.pop("path"),
            is_directory=True,
            overwrite=overwrite,
            append=not overwrite,
            overrides=overrides,
            **options,
        )
        return _SparkWriter(job, options.get("schema", Schema()).leaves() | overrides)

    def _plan_read(self, columns: pa.Schema | None) -> tuple[ReadPlan, list[PartitionTask]]:
        options = _parse_options(self.options, _READ_OPTIONS)
        sample, task_size = options.pop("sample", None), options.pop("task_size", None)
        paths = [*filter(None, [options.pop("path", None)]), *options.pop("paths", [])]
        dataset = api.open(paths[0] if len(paths) == 1 else paths, **options)
        if columns is not None and isinstance(decoder := get_parts(dataset).decoder, InferringDecoder):
            dataset, sample = _apply_declared_columns(dataset, decoder, columns, sample or SAMPLE_BYTES), None
        plan, tasks = plan_distributed_read(dataset, self.cores, task_size, sample)
        return plan if columns is None else plan.select(columns.names), tasks


def _apply_declared_columns(
    dataset: Dataset, inferring_decoder: InferringDecoder, columns: pa.Schema, sample: int
) -> Dataset:
    records, overrides = inferring_decoder.records, inferring_decoder.overrides
    undeclared = [column for column in columns if column.name not in overrides]
    statistics = sample_files_statistics(records, sample, list(spark_types.build_read_schema(undeclared, {}).leaves()))
    feature_lists = {name: key for name, (key, is_list) in statistics.get_names().items() if is_list}
    schema = spark_types.build_read_schema(undeclared, feature_lists).override(overrides)
    if inferring_decoder.columns is not None:
        schema = schema.select(inferring_decoder.columns)
    decoder = ExampleDecoder(schema, max_bytes=records.max_record_bytes)
    return Dataset(*get_parts(dataset)._replace(decoder=decoder))


class _SparkReader(DataSourceReader):
    def __init__(self, plan: ReadPlan, tasks: list[PartitionTask], columns: pa.Schema):
        self._plan, self._tasks, self._columns = plan, tasks, columns

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_tasks": []}  # Spark sends each task its own partition.

    def partitions(self) -> list[InputPartition]:
        return [InputPartition(task) for task in self._tasks]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        for batch in self._plan.batches(partition.value):
            yield batch.cast(self._columns) if batch.num_columns else batch


@dataclass
class _CommitMessage(WriterCommitMessage):
    staged: StagedFiles


class _SparkWriter(DataSourceArrowWriter):
    def __init__(self, job: DistributedWriteJob, fields: dict[str, Field]):
        self._job, self._fields = job, fields

    def write(self, iterator: Iterator[pa.RecordBatch]) -> _CommitMessage:
        return _CommitMessage(self._job.stage(map(self._cast_to_write_types, iterator)))

    def commit(self, messages: list[_CommitMessage]) -> None:
        self._job.commit([message.staged for message in messages])

    def abort(self, messages: list[_CommitMessage | None]) -> None:
        self._job.abort()

    def _cast_to_write_types(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        schema = pa.schema(f.with_type(spark_types.get_write_type(f.name, f.type, self._fields)) for f in batch.schema)
        return batch if schema == batch.schema else batch.cast(schema)


def _to_arrow_schema(schema: StructType) -> pa.Schema:
    """Older releases of Spark have no `timezone` parameter, and always use UTC."""
    has_timezone = "timezone" in inspect.signature(to_arrow_schema).parameters
    columns = to_arrow_schema(schema, **({"timezone": "UTC"} if has_timezone else {}))
    return pa.schema(list(_add_arrow_metadata(columns, schema)))


def _add_arrow_metadata(columns: Iterable[pa.Field], schema: StructType) -> Iterator[pa.Field]:
    """Spark 4.0 drops column metadata when it converts a schema, in both directions."""
    for column, field in zip(columns, schema.fields, strict=True):
        if isinstance(field.dataType, StructType):
            column = column.with_type(pa.struct(list(_add_arrow_metadata(column.type, field.dataType))))
        if field.metadata and not column.metadata:
            column = column.with_metadata({spark_types.SPARK_METADATA_KEY: json.dumps(field.metadata)})
        yield column


def _add_spark_metadata(schema: StructType, columns: Iterable[pa.Field]) -> StructType:
    for field, column in zip(schema.fields, columns, strict=True):
        if isinstance(field.dataType, StructType):
            _add_spark_metadata(field.dataType, column.type)
        field.metadata = json.loads((column.metadata or {}).get(spark_types.SPARK_METADATA_KEY, "{}"))
    return schema
