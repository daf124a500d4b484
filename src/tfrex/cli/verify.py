from pathlib import Path
from typing import Annotated

import typer

import tfrex
from tfrex.cli import options
from tfrex.cli.error_reporting import EXIT_FAILURE, format_message
from tfrex.cli.printing import print_json, print_lines, print_message
from tfrex.formatting.quantities import format_count


def verify(
    read_options: "options.ReadOptions",
    sources: options.Sources,
    decode: Annotated[bool, typer.Option("--decode", help="Also decode the values, and list those that fail.")] = False,
    schema: Annotated[
        Path | None, typer.Option("--schema", metavar="FILE", help="Decode with the schema in this JSON file.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Check every file, and list each invalid one with its cause.

    It looks for wrong checksums, truncation, missing shards, counts that differ from a TFDS directory's metadata, and
    features whose kind changes. The exit code is 1 if it finds any.
    """
    result = tfrex.tools.verify(
        options.parse_source(sources),
        decode=decode,
        schema=None if schema is None else tfrex.Schema.from_json(schema.read_bytes()),
        **read_options,
    )
    parameters = ("schema", "split", "partial", "max_record_bytes")
    problems = [problem._replace(reason=format_message(problem.reason, parameters)) for problem in result.problems]
    notes = [format_message(note, parameters) for note in result.notes]
    if as_json:
        print_json(result._replace(problems=problems, notes=notes))
    else:
        for note in notes:
            print_message(f"Note: {note}")
        print_lines(*map(str, problems))
        outcome = "OK" if result.ok else format_count(len(problems), "problem")
        print_lines(
            f"{outcome}: {format_count(result.records, 'record')} read in {format_count(result.files, 'file')}",
            bold=True,
        )
    if not result.ok:
        raise typer.Exit(EXIT_FAILURE)
