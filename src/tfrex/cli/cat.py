import os
import sys
from typing import Annotated

import typer

from tfrex import tools
from tfrex.cli import options
from tfrex.cli.printing import write_stdout


def cat(
    read_options: "options.ReadOptions",
    sources: options.Sources,
    columns: options.Columns = None,
    limit: Annotated[int | None, typer.Option("--records", "-n", min=0, help="Stop after this many records.")] = None,
) -> None:
    """Print all records as JSON Lines, which `convert` reads back without loss."""
    source, names = options.get_complete_source(sources, read_options), options.parse_columns(columns)
    # A progress bar would be interleaved with the lines on a terminal or in a pager.
    progress = os.path.isfile(sys.stdout.fileno())
    for lines in tools.cat(source, columns=names, limit=limit, progress=progress, **read_options):
        write_stdout(lines)
