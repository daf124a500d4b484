import typer

from tfrex import tools
from tfrex.cli import options
from tfrex.cli.error_reporting import EXIT_DATA_LOSS
from tfrex.cli.printing import print_json, print_message, print_write_summary


def repair(
    read_options: "options.ReadOptions",
    sources: options.Sources,
    dest: options.Dest,
    compression: options.Compression = None,
    force: options.Force = False,
    as_json: options.AsJson = False,
) -> None:
    """Copy every intact record to a new file, and report each lost range.

    SRC is never changed. The exit code is 3 if anything was lost.
    """
    source, destination = options.get_complete_source(sources, read_options), options.parse_destination(dest, as_json)
    result = tools.repair(source, destination, compression=compression, overwrite=force, **read_options)
    if as_json:
        print_json(result)
    else:
        for path, start, stop, reason in result.gaps:
            lost = f"bytes {start} to {stop}" if start < stop else f"whatever came at byte {start}"
            print_message(f"{path}: lost {lost}: {reason}")
        print_write_summary(result.records, result.paths)
    if result.gaps:
        raise typer.Exit(EXIT_DATA_LOSS)
