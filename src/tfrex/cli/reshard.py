from typing import Annotated

import typer

from tfrex import tools
from tfrex.cli import options
from tfrex.cli.printing import print_json, print_write_summary
from tfrex.errors import redact_credentials


def reshard(
    read_options: "options.ReadOptions",
    sources: options.Sources,
    dest: options.Dest,
    shards: options.Shards = None,
    shard_size: options.ShardSize = None,
    compression: options.Compression = None,
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Put the records in a uniformly random order.")] = False,
    seed: Annotated[int | None, typer.Option("--seed", help="Chooses the shuffle's order. The default is 0.")] = None,
    memory: Annotated[
        str | None, typer.Option("--memory", metavar="SIZE", help="The shuffle's memory limit. The default is 256MB.")
    ] = None,
    temp_dir: Annotated[
        str | None,
        typer.Option("--temp-dir", metavar="DIR", help="For the shuffle's temporary files. By default, beside DEST."),
    ] = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Merge, split, recompress or shuffle files, with the payloads unchanged."""
    result = tools.reshard(
        options.get_complete_source(sources, read_options),
        options.parse_destination(dest, as_json),
        shards=shards,
        shard_size=shard_size,
        compression=compression,
        shuffle=shuffle,
        seed=seed,
        memory=memory,
        temp_dir=temp_dir,
        overwrite=force,
        **read_options,
    )
    if as_json:
        print_json({"paths": list(map(redact_credentials, result.paths)), "records": result.records})
    else:
        print_write_summary(result.records, result.paths)
