"""Formats a record's values: abbreviated for a table, and in full for the record's page."""

import re
from typing import NamedTuple

import numpy as np

from tfrex.columns.types import Steps
from tfrex.errors import escape_text
from tfrex.formatting.content import format_preview, identify_content
from tfrex.formatting.quantities import format_count, format_size
from tfrex.formatting.records import format_value
from tfrex.formatting.wire_fields import describe_payload
from tfrex.viewer.entries import PAYLOAD, EmbeddedImage, Labels, StoredValue, ViewerRecord, get_class_name

_MAX_NUMBERS = 2000
_MAX_STRINGS = 100
_MAX_CHARACTERS = 20_000
_MAX_IMAGES = 24
_CAPTION_FEATURE = re.compile(r"(?!.*objects?/).*(label|class|caption|instruction|synset)", re.IGNORECASE)


class TableCell(NamedTuple):
    """`style` is "number", "text", "missing" or "other"."""

    text: str
    style: str = "other"
    picture: EmbeddedImage | None = None


class FeatureDetail(NamedTuple):
    """One feature on a record's page. `omitted` states how many values are not shown."""

    name: str
    kind: str
    lines: list[TableCell]
    pictures: list[EmbeddedImage]
    omitted: str = ""


def build_short_cell(entry: ViewerRecord, name: str, labels: Labels, width: int = 48) -> TableCell:
    if (value := entry.row.get(name)) is None:
        return TableCell("unset" if name in entry.row else "missing", "missing")
    if (picture := entry.get_image(name)) is not None:
        count = len(entry.get_strings(name))
        return TableCell(f"x{count:,}" if count > 1 else "", "other", picture)
    if not entry.is_example:
        return TableCell(" ".join(line.strip() for line in describe_payload(value[0], 16, width))[: 4 * width])
    return build_value_cell(value, name, labels, width)


def build_value_cell(value: StoredValue, name: str, labels: Labels, width: int) -> TableCell:
    """Format the values of a feature, or of one step, in about `width` characters."""
    if value is None:
        return TableCell("unset", "missing")
    if isinstance(value, np.ndarray) and len(value) == 1:
        label = get_class_name(labels, name, value[0])
        return TableCell(f"{value[0]!s} ({escape_text(label)})" if label else str(value[0]), "number")
    text = format_value(value, width).values
    if isinstance(value, Steps) or text.endswith("...]"):
        text += f" {format_count(len(value), 'step' if isinstance(value, Steps) else 'value')}"
    return TableCell(text, "text" if text.startswith('"') else "other")


def build_caption(entry: ViewerRecord, labels: Labels) -> str:
    """Return an image caption from up to two features whose names suggest a label."""
    names = [name for name, value in entry.row.items() if value is not None and _CAPTION_FEATURE.match(name[-200:])]
    values = [(name, entry.row[name]) for name in names if not isinstance(entry.row[name], Steps)]
    texts = [build_value_cell(value[:1], name, labels, 48).text for name, value in values if len(value)]
    return " ".join(texts[:2])


def build_detail(entry: ViewerRecord, name: str, labels: Labels) -> FeatureDetail:
    value = entry.row[name]
    kind = format_value(value, 1).kind
    if pictures := entry.get_images(name, _MAX_IMAGES):
        return FeatureDetail(name, kind, [], pictures, _format_omitted(len(entry.get_strings(name)) - len(pictures)))
    if isinstance(value, Steps) and len(value) == 1:
        value = value[0]
    if not entry.is_example and identify_content(value[0]).kind != "text":
        return FeatureDetail(
            PAYLOAD, "not an Example", [TableCell("\n".join(describe_payload(value[0], 500, 200)))], []
        )
    is_scalar = isinstance(value, np.ndarray) and len(value) == 1
    if value is None or isinstance(value, Steps) or len(value) == 0 or is_scalar:
        return FeatureDetail(name, kind, [build_value_cell(value, name, labels, 400)], [])
    if isinstance(value, np.ndarray):
        text = ", ".join(get_class_name(labels, name, number) or str(number) for number in value[:_MAX_NUMBERS])
        return FeatureDetail(name, kind, [TableCell(escape_text(text))], [], _format_omitted(len(value) - _MAX_NUMBERS))
    shown = value[:_MAX_STRINGS]
    lines = [_build_string_cell(item, _MAX_CHARACTERS // len(shown)) for item in shown]
    return FeatureDetail(name, kind, lines, [], _format_omitted(len(value) - len(shown)))


def _build_string_cell(data: bytes, max_length: int) -> TableCell:
    content = identify_content(data)
    if content.kind == "example":
        return TableCell("\n".join([content.summary, *describe_payload(data, max_length // 50 + 1)]))
    if content.kind != "text":
        return TableCell(format_preview(data))
    text = data[: 4 * max_length + 4].decode(errors="ignore")  # The slice may split a character.
    return TableCell(
        text if len(text) <= max_length else f"{text[:max_length]}... ({format_size(len(data))} in all)", "text"
    )


def _format_omitted(count: int) -> str:
    return f"and {count:,} more" if count > 0 else ""
