"""Converts JSON Lines to TFRecord."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import pyarrow as pa

from tfrex.codec.feature_encoders import FeatureEncoders
from tfrex.columns.types import Row, Steps
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.concurrency.progress import Progress
from tfrex.convert.inputs import LineChunk, PartitionValues, find_partition_values, read_lines
from tfrex.convert.job import ConversionJob, ConversionResult, ConvertError, TypeInferenceChangedError
from tfrex.convert.jsonl.arrow_parsing import ArrowChunk, try_convert_columns, try_parse_columns
from tfrex.convert.jsonl.parsing import parse_lines
from tfrex.convert.jsonl.values import ConflictingFeature, JsonValueConverter
from tfrex.errors import RowError, SchemaError
from tfrex.kernels.common.spans import Spans
from tfrex.storage.files import DataFile
from tfrex.writer.table_chunks import build_table_chunk

_CHUNK_BYTES = 1 << 20


class _JsonChunk(NamedTuple):
    """Converted lines, as rows or as columns."""

    path: str
    line_numbers: Sequence[int]
    data: list[Row] | dict[str, pa.Array]


def read_jsonl(job: ConversionJob, files: Sequence[DataFile]) -> ConversionResult:
    """Try a single pass if the output can be discarded, since most files show every kind in their first lines."""
    converter = JsonValueConverter(job)
    if job.can_restart:
        with suppress(TypeInferenceChangedError):
            return _write_records(job, files, converter, None)
    record_count = sum(len(chunk.line_numbers) for chunk in _iter_chunks(job, files, converter, "Finding the types"))
    converter.is_stale = False
    return _write_records(job, files, converter, record_count)


def _write_records(
    job: ConversionJob, files: Sequence[DataFile], converter: JsonValueConverter, record_count: int | None
) -> ConversionResult:
    with (
        job.create_writer(record_count) as writer,
        closing(_iter_chunks(job, files, converter, "Converting")) as chunks,
    ):
        for path, line_numbers, data in chunks:
            if converter.is_stale:
                raise TypeInferenceChangedError
            first_record = writer.count
            try:
                if isinstance(data, dict):
                    writer.write_chunks([build_table_chunk(data, len(line_numbers))])
                else:
                    writer.write_rows((_resolve_conflicts(r, job) for r in data) if converter.has_conflicts else data)
            except (SchemaError, RowError) as error:
                raise ConvertError(
                    error.reason, path, line_numbers[writer.count - first_record], error.feature
                ) from None
        job.check_names(converter.names)
    converter.add_notes()
    return job.build_result(*writer.close())


def _iter_chunks(
    job: ConversionJob, files: Sequence[DataFile], converter: JsonValueConverter, label: str
) -> Generator[_JsonChunk, None, None]:
    def try_parse(
        task: tuple[str, PartitionValues, LineChunk],
    ) -> tuple[str, PartitionValues, LineChunk, ArrowChunk | None]:
        _, partition_values, lines = task
        is_plain = not (partition_values or job.declared_fields) and job.columns is None
        return *task, try_parse_columns(lines.text) if is_plain else None

    with Progress(label, sum(file.size or 0 for file in files)) as progress:
        tasks = (
            (file.path, partition_values, lines)
            for file, partition_values in zip(files, find_partition_values(job, files), strict=True)
            for lines in read_lines(file, job.encoding, _CHUNK_BYTES, progress.advance)
        )
        for path, partition_values, lines, parsed in ordered_map(try_parse, tasks, job.threads):
            if parsed and (columns := try_convert_columns(parsed, converter)):
                row_count = len(next(iter(columns.values())))
                yield _JsonChunk(path, range(lines.first_line, lines.first_line + row_count), columns)
                continue
            rows, line_numbers = parse_lines(lines, path)
            for name, value in partition_values.items():
                for row in rows:
                    row.setdefault(name, value)
            try:
                converter.convert_rows(rows)
            except RowError as error:
                raise ConvertError(error.reason, path, line_numbers[error.row], error.feature) from None
            yield _JsonChunk(path, line_numbers, rows)


def _resolve_conflicts(row: Row, job: ConversionJob) -> Row | bytes:
    """Serialize `row` with protobuf if it has a ConflictingFeature, since the writer allows one kind for each name."""
    from tfrex import train

    features = list(_iter_features(row, ""))
    if not any(type(value) is ConflictingFeature for _, value in features):
        return row

    def build_feature(name: str, cell: object) -> Any:
        # New encoders for each cell, so that no earlier cell sets the kind.
        values = FeatureEncoders(None, job.overrides, allow_rounding=True).find_encoder(name, None, ()).coerce(cell)
        if values is None:
            return train.Feature()
        if isinstance(values, Spans):
            return train.Feature(bytes_list=train.BytesList(value=list(values)))
        if values.dtype.kind != "f":
            return train.Feature(int64_list=train.Int64List(value=values))
        # A packed FloatList has this encoding. Python floats would change the bits of some NaNs.
        packed = train.BytesList(value=[values.tobytes()]).SerializeToString()
        return train.Feature(float_list=train.FloatList.FromString(packed))

    message = train.SequenceExample()
    for name, value in features:
        declared = job.declared_fields.get(name)
        key = declared.key if declared and declared.key is not None else name
        key, value = value if type(value) is ConflictingFeature else (key, value)
        is_list = isinstance(value, Steps) or (declared and declared.sequence)
        if key in (message.feature_lists.feature_list if is_list else message.context.feature):
            raise RowError(0, "two values have this name; rename one", name)
        if is_list and isinstance(value, list):
            message.feature_lists.feature_list[key].feature.extend(build_feature(name, step) for step in value)
        elif not is_list:
            message.context.feature[key].CopyFrom(build_feature(name, value))
    return message.SerializeToString(deterministic=True)


def _iter_features(row: Row, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        yield from _iter_features(value, f"{prefix}{key}/") if isinstance(value, dict) else [(prefix + key, value)]
