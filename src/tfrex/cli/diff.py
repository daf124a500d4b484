from typing import TYPE_CHECKING, Annotated

import typer

from tfrex import tools
from tfrex.cli import options
from tfrex.cli.error_reporting import EXIT_FAILURE
from tfrex.cli.printing import print_json, print_lines
from tfrex.formatting.quantities import format_count

if TYPE_CHECKING:
    from tfrex.tools.diff_sources import Change


def diff(
    read_options: "options.ReadOptions",
    a: Annotated[str, typer.Argument(metavar="A", help=options.SOURCE_HELP)],
    b: Annotated[str, typer.Argument(metavar="B", help="Another source.")],
    limit: Annotated[int, typer.Option("--records", "-n", min=0, help="How many differing records to show.")] = 5,
    as_json: options.AsJson = False,
) -> None:
    """Show how two sources differ in schema and in their first records.

    Key order, sharding and compression are ignored. The exit code is 1 if they differ.
    """
    source_a, source_b = options.parse_sources([a, b])
    result = tools.diff(source_a, source_b, limit=limit, **read_options)
    if as_json:
        print_json(result)
    elif result.same:
        print_lines(f"No difference in {format_count(result.count_a, 'record')}")
    else:
        print_lines(
            f"- {a}: {format_count(result.count_a, 'record')}", f"+ {b}: {format_count(result.count_b, 'record')}"
        )
        if result.schema:
            _print_changes("schema", result.schema)
        for record in result.records:
            _print_changes(f"record {record.record}", record.changes)
        if result.has_more:
            print_lines("", f"{'More' if result.records else 'Some'} records differ; -n shows more.")
        elif not result.records and result.count_a and result.count_b:
            print_lines("", f"No difference in the first {format_count(min(result.count_a, result.count_b), 'record')}")
    if not result.same:
        raise typer.Exit(EXIT_FAILURE)


def _print_changes(title: str, changes: "list[Change]") -> None:
    print_lines("")
    print_lines(title, bold=True)
    for feature, a, b, location in changes:
        name = "payload" if feature is None else feature
        label = f"{name} (at {location})" if location else name
        print_lines(*(f"{sign} {label}: {text}" for sign, text in (("-", a), ("+", b)) if text is not None))
