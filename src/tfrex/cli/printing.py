"""Data goes to standard output and messages to standard error, both with terminal control characters escaped."""

import base64
import io
import json
import math
import os
import select
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import TextIO

import typer

from tfrex.errors import escape_text, redact_credentials
from tfrex.formatting.quantities import format_count

_MAX_COLUMN_WIDTH = 80  # A longer cell misaligns only its row.
_discarded_streams: set[TextIO] = set()


def print_lines(*lines: str, bold: bool = False) -> None:
    """Print lines of a report. If the pipe is closed, the command continues, to compute its exit code."""
    texts = map(escape_text, lines)
    _write_lines(sys.stdout, (typer.style(text, bold=True) for text in texts) if bold and _is_styled() else texts)


def print_message(message: str) -> None:
    """Print one line to standard error, with credentials redacted."""
    _write_lines(sys.stderr, [escape_text(redact_credentials(message))])


def print_write_summary(records: int, paths: Sequence[str]) -> None:
    first = paths[0].removeprefix(os.path.join(os.getcwd(), "")) if paths else "standard output"
    destination = f"{len(paths):,} files, from {first}" if len(paths) > 1 else first
    print_message(f"Wrote {format_count(records, 'record')} to {destination}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], right_aligned: Collection[int] = ()) -> None:
    """Print aligned columns that never wrap, so that `grep` finds whole rows. `right_aligned` has column indices."""
    from rich.cells import cell_len

    table = [[escape_text(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [min(max(map(cell_len, column)), _MAX_COLUMN_WIDTH) for column in zip(*table, strict=True)]

    def pad_cell(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return padding + cell if column in right_aligned else cell + padding

    lines = ["  ".join(pad_cell(column, cell) for column, cell in enumerate(row)).rstrip(" ") for row in table]
    print_lines(*lines[: bool(header)], bold=True)
    print_lines(*lines[bool(header) :])


def print_json(report: object) -> None:
    """Print plain values, named tuples and dataclasses as strict JSON, in which NaN and the infinities are text."""
    _write_lines(sys.stdout, [json.dumps(_to_json_value(report), indent=2, allow_nan=False)])


def write_stdout(data: bytes) -> None:
    """Write `data`, which must be terminal-safe. If the pipe is closed, the command ends."""
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def buffer_output() -> None:
    """Buffer standard output: under `PYTHONUNBUFFERED`, the rest of a short write would be dropped silently."""
    if isinstance(getattr(sys.stdout, "buffer", None), io.RawIOBase):
        sys.stdout = open(sys.stdout.fileno(), "w", encoding=sys.stdout.encoding, closefd=False)  # noqa: SIM115


def is_stdout_closed() -> bool:
    """Return whether standard output is a pipe with no reader. Without `poll`, assume that it is."""
    if not hasattr(select, "poll"):
        return True
    poll = select.poll()
    poll.register(sys.stdout, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))


def has_broken_pipe() -> bool:
    """Return whether a write to standard output has failed with a broken pipe."""
    return sys.stdout in _discarded_streams


def discard_output(file: TextIO) -> None:
    """After a pipe has closed, keep later writes and the interpreter's last flush from failing too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), file.fileno())
    _discarded_streams.add(file)


def _is_styled() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def _write_lines(file: TextIO, lines: Iterable[str]) -> None:
    text = "".join(f"{line}\n" for line in lines)
    try:
        file.write(text.encode(file.encoding, "backslashreplace").decode(file.encoding))
        file.flush()
    except BrokenPipeError:
        discard_output(file)


def _to_json_value(value: object) -> object:
    if isinstance(value, bytes):
        return {"$base64": base64.b64encode(value).decode()}
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif hasattr(value, "__dataclass_fields__"):
        value = {name: getattr(value, name) for name in value.__dataclass_fields__}
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
