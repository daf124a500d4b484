import inspect
import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import tfrex
from tfrex.cli import options
from tfrex.cli.error_reporting import EXIT_DATA_LOSS, format_message
from tfrex.cli.printing import print_json, print_message, print_write_summary


class Format(StrEnum):
    TFRECORD = "tfrecord"
    CSV = "csv"
    TSV = "tsv"
    JSONL = "jsonl"
    PARQUET = "parquet"
    IMAGES = "images"


_FIELD_PATTERN = re.compile(
    r"(?P<name>.+)=(?P<dtype>\w+)(?P<list>\[(?P<size>\d*)\])?(?::(?P<encoding>\w+))?", re.DOTALL
)


def _make_option(flag: str, metavar: str | None, text: str, panel: str | None = None) -> object:
    return typer.Option(flag, metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


def convert(
    read_options: "options.ReadOptions",
    sources: options.Sources,
    dest: options.Dest,
    source_format: Annotated[
        Format | None, _make_option("--from", None, "The format of SRC, if it is not detected.")
    ] = None,
    dest_format: Annotated[
        Format | None, _make_option("--to", None, "The format of DEST, if it has no known suffix.")
    ] = None,
    columns: options.Columns = None,
    schema: Annotated[
        list[str] | None,
        _make_option(
            "--schema", "TYPES", "Types, as in `zip=string,ids=int64[]`, or a file from `tfrex schema --as json`."
        ),
    ] = None,
    shards: options.Shards = None,
    shard_size: options.ShardSize = None,
    compression: Annotated[
        str | None,
        _make_option(
            "--compression", "NAME", "`gzip`, `zlib` or `none`; for Parquet, `snappy`, `zstd`, `gzip` or `none`."
        ),
    ] = None,
    force: options.Force = False,
    encoding: Annotated[
        str, _make_option("--encoding", "NAME", "Of a text source, such as `cp1252`.", "CSV")
    ] = "utf-8",
    delimiter: Annotated[
        str | None, _make_option("--delimiter", "CHAR", "Between cells; `tab` is a tab.", "CSV")
    ] = None,
    decimal: Annotated[str | None, _make_option("--decimal", "CHAR", "The decimal mark: `.` or `,`.", "CSV")] = None,
    skip_rows: Annotated[int | None, _make_option("--skip-rows", "N", "The lines above the header.", "CSV")] = None,
    names: Annotated[list[str] | None, _make_option("--names", "A,B", "For a file with no header.", "CSV")] = None,
    missing: Annotated[
        list[str] | None, _make_option("--missing", "TEXT", "Marks a missing value, such as `NA`.", "CSV")
    ] = None,
    extra_rows: Annotated[
        str | None, _make_option("--extra-rows", "WHAT", "`keep` or `skip` a row of units or of totals.", "CSV")
    ] = None,
    quoting: Annotated[
        str | None,
        _make_option("--quoting", "MODE", "`csv` if quotes enclose cells, or `none` if they are data.", "CSV"),
    ] = None,
    formula_escapes: Annotated[
        str | None, _make_option("--formula-escapes", "MODE", "`keep` or `strip` the apostrophe in `'=1+1`.", "CSV")
    ] = None,
    label: Annotated[
        str | None, _make_option("--label", "NAME", "The feature that sorts images into directories.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Convert to or from CSV, JSON Lines, Parquet or a directory of images.

    The formats follow the names: `.csv`, `.tsv`, `.jsonl`, `.parquet`, a final `/` for images, and else TFRecord.
    """
    is_terminal_safe = dest_format == Format.JSONL and compression in (None, "none")
    result = tfrex.convert.convert(
        options.get_complete_source(sources, read_options),
        options.parse_destination(dest, as_json, is_terminal_safe),
        source_format=source_format and source_format.value,
        dest_format=dest_format and dest_format.value,
        columns=options.parse_columns(columns),
        overrides=_parse_overrides(schema or []),
        shards=shards,
        shard_size=shard_size,
        compression=compression,
        overwrite=force,
        encoding=encoding,
        delimiter="\t" if delimiter in ("tab", r"\t") else delimiter,
        decimal=decimal,
        skip_rows=skip_rows,
        names=options.parse_columns(names),
        missing=missing or (),
        extra_rows=extra_rows,
        quoting=quoting,
        formula_escapes=formula_escapes,
        label=label,
        **read_options,
    )
    notes = [format_message(note, inspect.signature(convert).parameters) for note in result.notes]
    if as_json:
        print_json(result._replace(notes=notes))
    else:
        for note in notes:
            print_message(f"tfrex: note: {note}")
        if result.paths:
            print_write_summary(result.records, result.paths)
    if result.skipped:
        raise typer.Exit(EXIT_DATA_LOSS)


def _parse_overrides(arguments: list[str]) -> "dict[str, tfrex.Field]":
    """Parse `--schema` arguments: each is a schema's JSON file, or types such as `zip=string,price=float64:raw`."""
    fields: dict[str, tfrex.Field] = {}
    for argument in arguments:
        if "=" not in argument or Path(argument[:4096]).suffix == ".json":
            fields |= tfrex.Schema.from_json(Path(argument).read_bytes()).leaves()
            continue
        for entry in options.parse_columns([argument]) or ():
            if (match := _FIELD_PATTERN.fullmatch(entry)) is None:
                raise ValueError(f"--schema takes name=type, as in zip=string or ids=int64[]; found {entry!r}")
            shape = (int(match["size"]) if match["size"] else None,) if match["list"] else ()
            fields[match["name"]] = tfrex.Field(match["dtype"], shape, optional=True, encoding=match["encoding"])
    return fields
