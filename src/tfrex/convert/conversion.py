"""The `convert` function: detects both formats, validates the options, and imports only the module that it needs."""

import codecs
import os
from collections.abc import Iterator, Sequence
from typing import Any

from tfrex.api import ReadOptions
from tfrex.concurrency.thread_budget import resolve_thread_count
from tfrex.convert.job import ConversionJob, ConversionResult, Dest
from tfrex.errors import Option
from tfrex.records.scanner import MAX_RECORD_BYTES
from tfrex.schema.schema import Schema, SchemaLike, to_name_list
from tfrex.storage.options import StorageOptions
from tfrex.storage.output_validation import check_output_overlap
from tfrex.storage.source_resolution import Source


def convert(
    source: Source,
    dest: Dest,
    *,
    source_format: str | None = None,
    dest_format: str | None = None,
    columns: Sequence[str] | None = None,
    overrides: SchemaLike | None = None,
    shards: int | None = None,
    shard_size: int | str | None = None,
    compression: str | None = None,
    overwrite: bool = False,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    decimal: str | None = None,
    skip_rows: int | None = None,
    names: Sequence[str] | None = None,
    missing: Sequence[str] = (),
    extra_rows: str | None = None,
    quoting: str | None = None,
    formula_escapes: str | None = None,
    label: str | None = None,
    split: str | None = None,
    partial: bool = False,
    max_record_bytes: int = MAX_RECORD_BYTES,
    threads: int | None = None,
    storage_options: StorageOptions | None = None,
) -> ConversionResult:
    """Convert to or from TFRecord, in bounded memory and all or nothing.

    - The formats are "tfrecord", "csv", "tsv", "jsonl", "parquet" and "images". Unless given, they follow the names,
      and then the source's content. A `dest` that ends in a slash is a directory of images.
    - `columns` keeps some columns, and `overrides` declares the Fields of some.
    - `encoding` is that of a CSV or JSON Lines source.
    - `delimiter` and `decimal` ("." or ",") resolve an ambiguous CSV file, `skip_rows` counts the lines above
      its header, `names` replaces a header, and `missing` lists texts that mean no value.
    - `extra_rows` ("keep" or "skip") says what to do with a row of units below the header, or of totals at the end.
    - `quoting` says whether double quotes enclose cells ("csv") or are data ("none"), as in plain TSV.
    - `formula_escapes` ("keep" or "strip") says what to do with the apostrophe in a cell such as `'=1+1`.
    - `label` is the feature that sorts images into directories.
    - The rest are as in `tfrex.open` and `tfrex.write`.
    """
    from tfrex.convert import format_detection

    try:
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"unknown text encoding {encoding!r}; try cp1252, utf-16 or shift_jis") from None
    if isinstance(source, Iterator) and not hasattr(source, "read"):
        source = list[Any](source)  # It is iterated twice.
    options = shards, shard_size, compression, overwrite, resolve_thread_count(threads), storage_options
    job = ConversionJob(
        source, dest, to_name_list(columns), Schema(overrides).leaves(), *options, codecs.lookup(encoding).name
    )
    output_format = format_detection.detect_dest_format(dest, dest_format)
    input_format, files = format_detection.detect_source_format(job, source_format, output_format, partial, split)
    if "tfrecord" not in (input_format, output_format):
        raise ValueError(
            f"one side must be TFRecord, but this is {input_format} to {output_format}; convert in two steps"
        )
    reads_csv = input_format in ("csv", "tsv")
    for name, is_given, applies, purpose in [
        ("delimiter", delimiter is not None, reads_csv or output_format in ("csv", "tsv"), "CSV"),
        ("decimal", decimal is not None, reads_csv, "reading CSV"),
        ("skip_rows", skip_rows is not None, reads_csv, "reading CSV"),
        ("names", names is not None, reads_csv, "reading CSV"),
        ("missing", bool(missing), reads_csv, "reading CSV"),
        ("extra_rows", extra_rows is not None, reads_csv, "reading CSV"),
        ("quoting", quoting is not None, reads_csv, "reading CSV"),
        ("formula_escapes", formula_escapes is not None, reads_csv, "reading CSV"),
        ("encoding", job.encoding != "utf-8", reads_csv or input_format == "jsonl", "reading CSV or JSON Lines"),
        ("label", label is not None, output_format == "images", "writing images"),
        ("split", split is not None, input_format == "tfrecord", "reading a TFDS directory"),
        ("max_record_bytes", max_record_bytes != MAX_RECORD_BYTES, input_format == "tfrecord", "reading TFRecord"),
        ("partial", partial, input_format != "images", "reading a set of shards"),
        ("overrides", bool(job.declared_fields), output_format != "images", "writing records or tables"),
        ("shards", shards is not None, output_format != "images", "writing files"),
        ("compression", compression is not None, output_format != "images", "writing files"),
        ("shard_size", shard_size is not None, output_format == "tfrecord", "writing TFRecord"),
    ]:
        if is_given and not applies:
            raise ValueError(
                "the option " + Option(name) + f" is for {purpose}, but this is {input_format} to {output_format}"
            )
    if delimiter is not None and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0'):
        raise ValueError(f"the delimiter must be one ASCII character, and no quote; found {delimiter!r}")
    if output_format != "images":
        check_output_overlap(files, dest, storage_options)
        if isinstance(dest, str | os.PathLike):
            from tfrex.storage.atomic_output import AtomicOutput

            AtomicOutput(dest, overwrite, storage_options)  # Refuses an existing output before any long pass.

    if input_format == "tfrecord":
        from tfrex.convert.export import export_records

        read_options: ReadOptions = {"split": split, "partial": partial, "max_record_bytes": max_record_bytes}
        return export_records(
            job, files, output_format, read_options, delimiter or ("\t" if output_format == "tsv" else ","), label
        )
    if reads_csv:
        from tfrex.convert.csv.layout import CsvOptions
        from tfrex.convert.csv.reader import read_csv

        missing = to_name_list(missing) or []
        csv_options = delimiter, decimal, skip_rows, to_name_list(names), missing, extra_rows, quoting, formula_escapes
        return read_csv(job, files, CsvOptions(*csv_options, input_format == "tsv"))
    if input_format == "jsonl":
        from tfrex.convert.jsonl.reader import read_jsonl

        return read_jsonl(job, files)
    if input_format == "parquet":
        from tfrex.convert.parquet import read_parquet

        return read_parquet(job, files)
    from tfrex.convert.image_directory import read_images

    return read_images(job)
