"""Exports TFRecord files to the other formats."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from typing import IO

import numpy as np

from tfrex import api
from tfrex.codec.decoders import ExampleDecoder, decode_block
from tfrex.concurrency.progress import Progress
from tfrex.convert.job import ConversionJob, ConversionResult, ConvertError
from tfrex.convert.jsonl.writer import format_json_lines
from tfrex.dataset.dataset import Dataset, get_parts
from tfrex.errors import SchemaError
from tfrex.inference.feature_statistics import FeatureStatistics
from tfrex.inference.infer_schema import collect_block_statistics, collect_full_statistics, infer_from_statistics
from tfrex.kernels.framing import frames
from tfrex.records.block import Block
from tfrex.records.file_source import FileSource
from tfrex.records.record_source import RecordSource
from tfrex.records.shard_writer import StreamSink, choose_compression, create_sink
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema
from tfrex.storage.files import DataFile
from tfrex.writer.writer import Writer, _undecoded, write

ProgressCallback = Callable[[int], None]


def export_records(
    job: ConversionJob,
    files: Sequence[DataFile],
    output_format: str,
    options: api.ReadOptions,
    delimiter: str,
    label: str | None,
) -> ConversionResult:
    # A path is opened again, since a TFDS directory is more than its files. A stream cannot be.
    source = job.source if all(f.is_named for f in files) else files
    options = {**options, "threads": job.threads, "storage_options": job.storage_options}

    def open_dataset() -> Dataset:
        return api.open(source, overrides=job.overrides or None, columns=job.columns, **options)

    if output_format == "tfrecord":
        return _copy_records(job, open_dataset())
    if output_format == "parquet":
        return _export_parquet(job, _undecoded(open_dataset(), Schema(job.overrides)))
    stored = api.open(source, message=bytes, **options)
    if output_format == "images":
        from tfrex.convert.image_directory import write_images

        with Progress("Converting", get_parts(stored).records.total_size) as progress:
            return write_images(job, get_parts(stored).records.scan(progress.advance), files, label)
    return _export_text(
        job, stored, open_dataset() if job.overrides else None, None if output_format == "jsonl" else delimiter
    )


def _copy_records(job: ConversionJob, dataset: Dataset) -> ConversionResult:
    if job.columns is None and not job.declared_fields:
        raise ValueError(
            "both sides are TFRecord. End the output's name in .csv, .jsonl or .parquet, or in / for images; "
            "`tfrex reshard` splits, joins and compresses TFRecord files"
        )
    options = job.compression, job.shards, job.shard_size, job.overwrite, False, job.storage_options
    return job.build_result(*write(job.dest, dataset, None, job.overrides, *options, threads=job.threads))


def _export_parquet(job: ConversionJob, dataset: Dataset) -> ConversionResult:
    from tfrex.convert.parquet import CODECS, write_parquet

    codec = (job.compression or CODECS[0]).lower()
    if codec not in CODECS:
        raise ValueError(f"Parquet's compression must be one of {', '.join(CODECS)}; found {job.compression!r}")
    if not dataset.schema and len(dataset):
        raise ConvertError("the records have no features, and a table needs a column")
    size = get_parts(dataset).records.total_size or 0
    rows = max(1, len(dataset)) if size else 1

    def write_part(part: Dataset, stream: IO[bytes], on_progress: ProgressCallback) -> int:
        return write_parquet(
            part,
            stream,
            isinstance(job.dest, str | os.PathLike),
            codec,
            lambda count: on_progress(count * size // rows),
        )

    return _write_shards(job, dataset, write_part)


def _export_text(
    job: ConversionJob, stored: Dataset, declared: Dataset | None, delimiter: str | None
) -> ConversionResult:
    """Write CSV, or JSON Lines if `delimiter` is None."""
    compression = choose_compression(job.compression, job.dest)
    transcode = statistics = None
    fields: dict[str, Field] = {}
    if declared is not None:
        transcode, fields = _build_transcoder(declared, job)
    elif delimiter is not None:
        fields = infer_from_statistics(
            lambda names: _collect_statistics(get_parts(stored).records, names), Schema(), job.columns, as_stored=True
        ).leaves()
    elif not get_parts(stored).records.is_one_pass:
        with suppress(SchemaError):  # Too many keys are harmless here, and any other error recurs.
            statistics = _collect_statistics(get_parts(stored).records, None)
    if delimiter is not None and not fields and len(stored):
        raise ConvertError("the records have no features, and a table needs a column")

    def write_part(part: Dataset, stream: IO[bytes], on_progress: ProgressCallback) -> int:
        count = 0

        def iter_blocks() -> Iterator[Block]:
            nonlocal count
            for block in get_parts(part).records.scan(on_progress):
                count += len(block)
                yield block if transcode is None else transcode(block)

        if delimiter is None:
            chunks = format_json_lines(iter_blocks(), job.columns, job.threads, statistics)
        else:
            from tfrex.convert.csv.writer import format_csv_lines

            chunks = format_csv_lines(job, iter_blocks(), fields, delimiter)
        sink = StreamSink(stream, compression, job.threads)
        try:
            with closing(chunks):
                for chunk in chunks if fields or delimiter is None else ():
                    sink.write(np.frombuffer(chunk, np.uint8))
            sink.finish()
        finally:
            sink.abort()
        return count

    return _write_shards(job, stored, write_part)


def _build_transcoder(dataset: Dataset, job: ConversionJob) -> tuple[Callable[[Block], Block], dict[str, Field]]:
    """Return a function that validates a block and applies encodings and defaults, and the resulting fields.

    Numbers wider than int64 and float32 stay encoded.
    """

    def choose_field(name: str, field: Field) -> Field:
        is_decodable = (
            not field.dtype.startswith(("float64", "complex", "bfloat", "uint64")) and None not in field.shape[1:]
        )
        return field if name in job.declared_fields and is_decodable else field.as_stored()

    def to_plain_field(field: Field) -> Field:
        is_single = not field.shape and not field.outer
        shape, optional_steps = () if is_single else (None,), field.sequence
        return Field(
            field.dtype, shape, optional=True, sequence=field.sequence, optional_steps=optional_steps, key=field.key
        )

    decoder = ExampleDecoder(dataset.schema.map(choose_field))
    fields = {name: to_plain_field(field) for name, field in decoder.arrow_compatible_schema.leaves().items()}

    leaves = decoder.schema.leaves().values()
    changes_values = any(f.encoding or f.default is not None or f.key is not None or f.is_compound for f in leaves)

    def transcode(block: Block) -> Block:
        columns = decode_block(decoder.to_columns, block).get_result()
        if not changes_values:
            return block
        framed = io.BytesIO()
        with Writer(framed, fields, threads=1) as writer:
            writer.write_batch(columns)
        return Block(frames.scan_payloads(np.frombuffer(framed.getvalue(), np.uint8), 1 << 60), block.locate)

    return transcode, fields


def _collect_statistics(records: RecordSource, names: Sequence[str] | None) -> FeatureStatistics:
    if isinstance(records, FileSource):
        return collect_full_statistics(records, names)
    return collect_block_statistics(FeatureStatistics(), records.scan(), records.threads, names)


def _write_shards(
    job: ConversionJob, dataset: Dataset, write_part: Callable[[Dataset, IO[bytes], ProgressCallback], int]
) -> ConversionResult:
    sink = create_sink(job.dest, "none", 1, job.shards, None, job.overwrite, job.storage_options)
    with sink, Progress("Converting", get_parts(dataset).records.total_size) as progress:
        parts = (dataset.shard(job.shards, index) for index in range(job.shards)) if job.shards else [dataset]
        count = sum(write_part(part, sink.start_file(), progress.advance) for part in parts)
        return job.build_result(sink.finish(), count)
