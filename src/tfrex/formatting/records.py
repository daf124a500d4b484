"""Human-readable text for one record."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from tfrex.columns.types import Array, Row, Steps
from tfrex.errors import RowError, escape_text
from tfrex.formatting.content import format_preview
from tfrex.formatting.quantities import format_count
from tfrex.kernels.common.spans import Spans
from tfrex.kernels.example.decoder import discover_columns
from tfrex.kernels.example.rows import iter_stored_rows

StoredValue: TypeAlias = Array | list[bytes] | Steps | None  # The value of a feature in a row of `tfrex.read`.


class FormattedValue(NamedTuple):
    """A feature's kind and length, as in "int64[512]", and as many of its values as fit a line."""

    kind: str
    values: str


def parse_row(payload: bytes) -> Row | None:
    """Return the row of `tfrex.read` for `payload`, or None if it is not an Example or SequenceExample."""
    try:
        return next(iter_stored_rows(discover_columns(Spans.of([payload])), 1))[0]
    except RowError:
        return None


def format_value(value: StoredValue, width: int = 80) -> FormattedValue:
    """Format `value` as terminal-safe text, truncated near `width` characters."""
    if isinstance(value, Steps):
        kinds = " or ".join(dict.fromkeys(_get_kind_name(step) for step in value if step is not None))
        return FormattedValue(
            f"{format_count(len(value), 'step')}{kinds and f' of {kinds}'}", _format_list(value, width)
        )
    if value is None:
        return FormattedValue("no kind", "")
    if len(value) == 1:
        return FormattedValue(_get_kind_name(value), _format_item(value[0], width))
    return FormattedValue(f"{_get_kind_name(value)}[{len(value)}]", _format_list(value, width))


def to_text_format(payload: bytes) -> str:
    """Return an Example or SequenceExample in protobuf's text format."""
    from google.protobuf import text_format

    from tfrex import train

    sequence = train.SequenceExample.FromString(payload)
    message = sequence if sequence.HasField("feature_lists") else train.Example.FromString(payload)
    # Names that a terminal cannot show must be escaped in protobuf's way, or the text would not parse back.
    names = "".join([*sequence.context.feature, *sequence.feature_lists.feature_list])
    return text_format.MessageToString(message, as_utf8=escape_text(names) == names)


def _get_kind_name(values: object) -> str:
    return values.dtype.name if isinstance(values, np.ndarray) else "bytes"


def _format_item(item: object, width: int) -> str:
    if isinstance(item, bytes):
        return format_preview(item, width)
    return _format_list(item, width) if isinstance(item, list | np.ndarray) else "none" if item is None else str(item)


def _format_list(items: Iterable[object], width: int) -> str:
    texts: list[str] = []
    remaining_width = width
    for item in items:
        text = _format_item(item, width)
        remaining_width -= len(text) + 2
        if texts and remaining_width < 0:
            texts.append("...")
            break
        texts.append(text)
    return f"[{', '.join(texts)}]"
