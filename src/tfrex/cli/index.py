from typing import Annotated

import typer

from tfrex import tools
from tfrex.cli import options
from tfrex.cli.printing import print_json, print_lines
from tfrex.errors import redact_credentials


def index(
    read_options: "options.ReadOptions",
    sources: Annotated[list[str], typer.Argument(metavar="SRC", help="A file, directory, glob, shard set or URL.")],
    dali: Annotated[bool, typer.Option("--dali", help="Write NVIDIA DALI's `FILE.idx` instead.")] = False,
    steps: Annotated[bool, typer.Option("--steps", help="Also write the step index of RLDS episodes.")] = False,
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace an existing DALI index.")] = False,
    as_json: options.AsJson = False,
) -> None:
    """Write an index beside each file, and print the paths.

    Copied with the data, the index lets `tfrex.open` skip its first pass on other machines.
    """
    if "-" in sources:
        raise ValueError(
            "standard input cannot be indexed, since an index is stored beside its file; pass a path instead of `-`"
        )
    locations = tools.index(options.parse_source(sources), dali=dali, steps=steps, overwrite=force, **read_options)
    paths = list(map(redact_credentials, locations))
    if as_json:
        print_json({"paths": paths})
    else:
        print_lines(*paths)
