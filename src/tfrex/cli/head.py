import shutil
import sys
from typing import Annotated

import typer

from tfrex import tools
from tfrex.cli import options
from tfrex.cli.printing import has_broken_pipe, print_lines, print_message, print_table, write_stdout
from tfrex.formatting.quantities import format_size


def head(
    read_options: "options.ReadOptions",
    sources: options.Sources,
    count: Annotated[int, typer.Option("--records", "-n", min=0, help="How many records to show.")] = 5,
    skip: options.Skip = 0,
    text: Annotated[bool, typer.Option("--text", help="Print whole records in protobuf's text format.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line for each record, as `cat` does.")] = False,
) -> None:
    """Show the first records.

    Images, tensors and long lists are summarised. A payload that is not an Example shows its protobuf fields.
    """
    if text and as_json:
        raise ValueError("pass --text or --json, not both")
    source = options.parse_source(sources)
    if as_json:
        for lines in tools.head_json(source, count, skip=skip, **read_options):
            write_stdout(lines)
        return
    printed_count = 0
    for printed_count, record in enumerate(tools.head(source, count, skip=skip, **read_options), start=1):
        if has_broken_pipe():
            return
        print_lines(*[""] * (printed_count > 1))
        _print_record(record.path, record.number, record.payload, text)
    if count and not printed_count:
        print_message(f"There are no records{f' after the first {skip:,}' if skip else ''}.")


def _print_record(path: str, record_index: int, payload: bytes, text: bool) -> None:
    from tfrex.formatting.records import format_value, parse_row, to_text_format

    row = parse_row(payload)
    title = f"{path}, record {record_index} ({format_size(len(payload))}{', not an Example' if row is None else ''})"
    print_lines(f"# {title}" if text else title, bold=True)
    if row is None:
        from tfrex.formatting.wire_fields import describe_payload

        print_lines(*(f"  {line}" for line in describe_payload(payload)))
    elif text:
        print_lines(*to_text_format(payload).split("\n")[:-1])
    elif not row:
        print_lines("  no features")
    else:
        line_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else 140
        width = max(40, line_width - max(map(len, row)) - 34)
        print_table((), [(f"  {name}", *format_value(row[name], width)) for name in sorted(row)])
