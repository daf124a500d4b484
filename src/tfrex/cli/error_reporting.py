"""Converts an exception to a one-line message and an exit code."""

import inspect
import os
import shlex
import signal
import sys
import warnings
from collections.abc import Callable, Collection
from functools import wraps

import typer

from tfrex.cli.printing import buffer_output, discard_output, is_stdout_closed, print_message
from tfrex.errors import Hint, Message, Option, TFRecordError

EXIT_FAILURE = 1
EXIT_USAGE = 2
EXIT_DATA_LOSS = 3

_PARAMETER_NAMES = {"overwrite": "force", "overrides": "schema"}  # Where a command's name differs from Python's.
_FLAG_NAMES = {"source_format": "--from", "dest_format": "--to"}


def report_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command`: a plain ValueError is a usage error, any other a failure. `TFREX_DEBUG=1` re-raises it."""
    parameters = inspect.signature(command).parameters

    @wraps(command)
    def run(**arguments: object) -> None:
        warnings.showwarning = lambda message, *details: print_message(
            f"tfrex: warning: {format_message(str(message), parameters)}"
        )
        signal.signal(
            signal.SIGTERM, lambda signal_number, frame: sys.exit(128 + signal_number)
        )  # So that staged files are removed.
        buffer_output()
        try:
            command(**arguments)
            sys.stdout.flush()
        except (typer.Exit, typer.Abort, typer.BadParameter):
            raise
        except Exception as error:
            # A connection to a store can raise BrokenPipeError too, and that is a failure.
            if isinstance(error, BrokenPipeError) and is_stdout_closed():
                return discard_output(sys.stdout)
            if os.environ.get("TFREX_DEBUG"):
                raise
            print_message(f"tfrex: {format_message(_describe_error(error), parameters)}")
            discard_output(sys.stdout)  # It may be what failed.
            raise typer.Exit(EXIT_USAGE if type(error) is ValueError else EXIT_FAILURE) from None

    return run


def format_message(message: str, parameters: Collection[str] = ()) -> str:
    """Return the command-line wording of `message`, for a command that has these `parameters`."""
    if isinstance(message, Option):
        return _format_flag(message, parameters) or message
    if isinstance(message, Hint):
        if not all(_format_flag(part, parameters) for part in message.parts if isinstance(part, Option)):
            return ""
        if message.cli is not None:
            return message.cli
    if isinstance(message, Message):
        return "".join(format_message(part, parameters) for part in message.parts)
    return message


def _format_flag(option: Option, parameters: Collection[str]) -> str | None:
    """Return `option` as a flag with its value, or None if `parameters` has no equivalent."""
    name, value = _PARAMETER_NAMES.get(option.name, option.name), option.value
    if (name, value) == ("on_corrupt", "skip"):
        name, value = "skip_damage", True
    if name not in parameters:
        return None
    flag = _FLAG_NAMES.get(name, "--" + name.replace("_", "-"))
    return flag if value is None or value is True else f"{flag} {shlex.quote(str(value))}"


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"{error.filename}: " + error.strerror
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, TFRecordError | ValueError | ImportError):
        return str(error)
    return f"{type(error).__name__}: {error} (set TFREX_DEBUG=1 for a traceback)"
