"""The arguments and options that commands share. `-` is standard input or output."""

import inspect
import sys
from collections.abc import Callable
from enum import StrEnum
from typing import IO, TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from tfrex.api import ReadOptions as ReadOptions


class CompressionName(StrEnum):
    NONE = "none"
    GZIP = "gzip"
    ZLIB = "zlib"


SOURCE_HELP = "A file, directory, glob, `name@N` shard set or URL, or `-` for standard input."

Sources = Annotated[list[str], typer.Argument(metavar="SRC", help=SOURCE_HELP, show_default=False)]
Dest = Annotated[str, typer.Argument(metavar="DEST", help="A path or URL, or `-` for standard output.")]
Skip = Annotated[int, typer.Option("--skip", min=0, help="Skip this many records first.")]
Force = Annotated[bool, typer.Option("--force", "-f", help="Replace an existing output.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Columns = Annotated[
    list[str] | None,
    typer.Option("--columns", metavar="A,B", help="Only these features. Separate them with commas, or repeat this."),
]
Shards = Annotated[int | None, typer.Option("--shards", min=1, help="Write this many files, of equal counts.")]
ShardSize = Annotated[
    str | None,
    typer.Option("--shard-size", metavar="SIZE", help="Write files of at most this size uncompressed, as in `100MB`."),
]
Compression = Annotated[
    CompressionName | None,
    typer.Option("--compression", case_sensitive=False, help="By default it follows the suffix `.gz` or `.zlib`."),
]
Split = Annotated[str | None, typer.Option("--split", help="A split of a TFDS directory, as in `test[:10%]`.")]
Partial = Annotated[bool, typer.Option("--partial", help="Read a set of shards although some are missing.")]
MaxRecordBytes = Annotated[str, typer.Option("--max-record-bytes", metavar="SIZE", help="Reject larger records.")]
StorageOption = Annotated[
    list[str] | None,
    typer.Option("--storage-option", metavar="KEY=VALUE", help="For a URL's client: `anon=true`. Repeatable."),
]


def add_read_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the first parameter of `command`, a ReadOptions, with the options that every command takes."""

    def run(
        split: Split = None,
        partial: Partial = False,
        max_record_bytes: MaxRecordBytes = "2GiB",
        storage_option: StorageOption = None,
        **arguments: object,
    ) -> None:
        from tfrex.records.shard_writer import parse_size

        options: ReadOptions = {"split": split, "partial": partial, "max_record_bytes": parse_size(max_record_bytes)}
        if storage_option:
            options["storage_options"] = dict(map(_parse_storage_option, storage_option))
        command(options, **arguments)

    _, *command_parameters = inspect.signature(command).parameters.values()
    *read_parameters, _ = inspect.signature(run).parameters.values()
    run.__signature__ = inspect.Signature([*command_parameters, *read_parameters])  # type: ignore[attr-defined]
    run.__doc__ = command.__doc__
    return run


def _parse_storage_option(option: str) -> tuple[str, object]:
    import json

    key, separator, value = option.partition("=")
    if not separator or not key:  # The text is not repeated, because it may be a secret.
        raise ValueError("--storage-option must have the form KEY=VALUE, as in anon=true")
    try:
        return key, json.loads(value.lower() if value.lower() in ("true", "false") else value)
    except ValueError:
        return key, value


def parse_source(names: list[str]) -> str | IO[bytes] | list[str | IO[bytes]]:
    """Return the library source for `names`. One name is not wrapped in a list, as a TFDS directory requires."""
    sources = parse_sources(names)
    return sources[0] if len(sources) == 1 else sources


def get_complete_source(names: list[str], read_options: "ReadOptions") -> str | IO[bytes] | list[str | IO[bytes]]:
    """Like `parse_source`, but check a glob that the shell expanded for missing shards, as a quoted glob is."""
    if not read_options["partial"]:
        from tfrex.storage.source_resolution import check_named_shards

        check_named_shards(names)
    return parse_source(names)


def parse_sources(names: list[str]) -> list[str | IO[bytes]]:
    if "-" in names:
        if names.count("-") > 1:
            raise ValueError("standard input can be read only once")
        if sys.stdin is None or sys.stdin.isatty():
            raise ValueError("`-` reads standard input, but nothing is piped into it")
    return [sys.stdin.buffer if name == "-" else name for name in names]


def parse_destination(name: str, as_json: bool = False, is_terminal_safe: bool = False) -> str | IO[bytes]:
    if name == "-" and as_json:
        raise ValueError("standard output cannot take both the data and a --json report")
    if name == "-" and not is_terminal_safe and sys.stdout.isatty():
        raise ValueError("`-` would write binary data to the terminal; redirect it, or name a file")
    return sys.stdout.buffer if name == "-" else name


def parse_columns(columns: list[str] | None) -> list[str] | None:
    """Return the names in `--columns a,b --columns c`. A name that contains a comma is quoted as in CSV."""
    import csv

    rows = csv.reader(columns or (), skipinitialspace=True)
    return [name for row in rows for name in row if name] or None
