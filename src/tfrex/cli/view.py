from contextlib import suppress
from typing import Annotated

import typer

from tfrex.cli import options
from tfrex.cli.error_reporting import EXIT_DATA_LOSS
from tfrex.cli.printing import print_lines, print_message


def view(
    read_options: "options.ReadOptions",
    sources: options.Sources,
    html: Annotated[
        str | None, typer.Option("--html", metavar="FILE", help="Save a self-contained report, and serve nothing.")
    ] = None,
    port: Annotated[int, typer.Option("--port", min=0, max=65535, help="0 takes any free port.")] = 0,
    in_browser: Annotated[bool, typer.Option("--open", help="Open the URL in the default browser.")] = False,
    force: options.Force = False,
) -> None:
    """Browse features, records, images and episodes in a web browser.

    It serves this machine only, at the URL that it prints, until Ctrl-C.
    """
    from tfrex import viewer

    source = options.parse_source(sources)
    if html is not None:
        if html == "-":
            raise ValueError("--html needs the name of a file")
        if port or in_browser:
            raise ValueError("--html serves nothing, so it takes no --port or --open")
        gaps = viewer.save_report(source, html, overwrite=force, **read_options)
        print_message(f"Saved {html}.")
        if gaps:
            print_message("tfrex: the report omits corrupt records, and lists their locations")
            raise typer.Exit(EXIT_DATA_LOSS)
        return
    if force:
        raise ValueError("--force needs --html")
    with suppress(KeyboardInterrupt), viewer.Viewer(source, port, **read_options) as server:
        print_lines(server.url)
        print_message("Open that URL in a browser. Ctrl-C stops the viewer.")
        if in_browser:
            typer.launch(server.url)
        server.wait()
