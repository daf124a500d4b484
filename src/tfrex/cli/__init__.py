"""The `tfrex` command. Each subcommand is the function of its name in the module of its name.

A subcommand parses, calls the library and prints. It imports the library in its body, so that start-up stays fast.
"""

import sys
from importlib import import_module
from typing import Annotated

import typer

import tfrex
from tfrex.cli.error_reporting import report_errors
from tfrex.cli.options import add_read_options

_COMMANDS = (
    *("head", "cat", "count", "schema", "stats", "verify"),
    *("repair", "convert", "reshard", "index", "diff", "view"),
)


def main() -> None:
    app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode="markdown")
    app.callback(context_settings={"help_option_names": ["-h", "--help"]})(_handle_global_options)
    # Typer builds a validator for each option of each registered command, so only the invoked one is registered.
    for name in [name for name in _COMMANDS if name in sys.argv[1:2]] or _COMMANDS:
        command = getattr(import_module(f"tfrex.cli.{name}"), name)
        app.command(name)(report_errors(add_read_options(command)))
    app(prog_name="tfrex")


def _print_version(is_requested: bool) -> None:
    if not is_requested:
        return
    import platform

    import isal
    from zlib_ng import zlib_ng

    from tfrex.kernels.framing.frames import has_hardware_crc

    print(f"tfrex {tfrex.__version__}")
    print(f"CRC-32C: {'hardware instruction' if has_hardware_crc() else 'lookup table'} on {platform.machine()}")
    print(f"inflate: ISA-L {isal.ISAL_VERSION} (sequential), zlib-ng {zlib_ng.ZLIBNG_RUNTIME_VERSION} (seekable)")
    raise typer.Exit


def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show versions and exit.")
    ] = False,
) -> None:
    """Inspect, verify, repair and convert TFRecord files.

    Exit codes: 0 success, 1 failure or corruption found, 2 usage error, 3 finished with data loss.
    """
