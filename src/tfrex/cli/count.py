from typing import Annotated

import typer

from tfrex import tools
from tfrex.cli import options
from tfrex.cli.printing import print_json, print_lines, print_table


def count(
    read_options: "options.ReadOptions",
    sources: options.Sources,
    per_file: Annotated[bool, typer.Option("--per-file", help="Print each file's count, and then the total.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Print the number of records."""
    counts = tools.count(options.get_complete_source(sources, read_options), **read_options)
    if as_json:
        print_json(counts)
    elif per_file:
        rows = [(str(file.records), file.path) for file in counts.files]
        print_table((), [*rows, (str(counts.records), "total")], right_aligned={0})
    else:
        print_lines(str(counts.records))
