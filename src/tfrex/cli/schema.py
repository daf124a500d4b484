import json
from enum import StrEnum
from typing import Annotated

import typer

from tfrex import tools
from tfrex.cli import options
from tfrex.cli.printing import print_json, print_lines, print_table
from tfrex.formatting.quantities import format_count


class SchemaFormat(StrEnum):
    PYTHON = "python"
    TENSORFLOW = "tensorflow"
    JSON = "json"


def schema(
    read_options: "options.ReadOptions",
    sources: options.Sources,
    schema_format: Annotated[
        SchemaFormat | None,
        typer.Option("--as", help="Print the schema as code for tfrex or TensorFlow, or as JSON for `--schema`."),
    ] = None,
    limit: Annotated[int | None, typer.Option("--limit", min=1, help="Read only this many records.")] = None,
    columns: options.Columns = None,
    as_json: options.AsJson = False,
) -> None:
    """Show each feature's type, shape and presence, and the content type of its bytes."""
    if schema_format is not None and as_json:
        raise ValueError("pass --as or --json, not both")
    result = tools.schema(
        options.parse_source(sources), limit=limit, columns=options.parse_columns(columns), **read_options
    )
    if as_json:
        is_example = result.payload is None
        record_count = result.records if is_example else None
        print_json({"examples": is_example, "records": record_count, "features": result.features})
    elif schema_format is None:
        _print_features(result)
    elif result.schema is not None and schema_format is SchemaFormat.JSON:
        print_json(json.loads(result.schema.to_json()))
    elif result.schema is not None:
        code = result.schema.to_python() if schema_format is SchemaFormat.PYTHON else result.schema.to_tensorflow()
        print_lines(*code.rstrip("\n").split("\n"))
    if result.problem is not None and (result.payload is None or schema_format is not None):
        raise result.problem


def _print_features(result: "tools.SchemaDescription") -> None:
    if result.payload is not None:
        from tfrex.formatting.wire_fields import describe_payload

        print_lines("These records are not Examples, so they have no schema. The first holds:")
        print_lines(*(f"  {line}" for line in describe_payload(result.payload)))
        return
    if result.features:
        header = ("feature", "type", "shape", "present", "content", "declared as")
        rows = [
            (f.name, f.type, f.shape, _format_presence(f.present, result.records), f.content, f.declared)
            for f in result.features
        ]
        column_count = len(header) if any(feature.declared for feature in result.features) else -1
        print_table(header[:column_count], [row[:column_count] for row in rows])
        print_lines("")
    print_lines(f"{format_count(len(result.features), 'feature')} in {format_count(result.records, 'record')}")


def _format_presence(present: int, records: int) -> str:
    if present in (0, records):
        return "always" if present else "never"
    return f"{present:,} ({min(max(present / records, 0.001), 0.999):.1%})"
