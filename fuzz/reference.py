"""The reference decoder: a record's values according to protobuf, and whether tfrex must reject the record."""

import struct
import unicodedata
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from tfrex import Steps, train

# A SequenceExample whose maps are plain lists, which preserves duplicate and incomplete entries.
_RAW_RECORD_DESCRIPTOR = """
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_BYTES label: LABEL_OPTIONAL }
  field { name: "values" number: 2 type: TYPE_BYTES label: LABEL_REPEATED }
}
message_type { name: "Map" field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED } }
message_type {
  name: "Record"
  field { name: "context" number: 1 type_name: "Map" label: LABEL_OPTIONAL }
  field { name: "lists" number: 2 type_name: "Map" label: LABEL_OPTIONAL }
}
"""


def build_message_class(name: str, declarations: str) -> Any:
    """Return the message class `name` from `declarations`, a FileDescriptorProto in text format."""
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(declarations, descriptor_pb2.FileDescriptorProto(name="fuzz.proto", syntax="proto3")))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


_RawRecord = build_message_class("Record", _RAW_RECORD_DESCRIPTOR)


def parse_record(payload: bytes) -> Any:
    """Return the SequenceExample, or None if `payload` is another message type."""
    try:
        message = train.SequenceExample.FromString(payload)
    except DecodeError:
        return None
    raw_record = _RawRecord.FromString(payload)
    entries = [*raw_record.context.entries, *raw_record.lists.entries]
    if any(map(_has_unknown_fields, entries or [raw_record])):
        return None
    keys_without_values = "".join(entry.key.decode() for entry in entries if not entry.values)
    return None if has_control_characters(keys_without_values) else message


def has_control_characters(text: str) -> bool:
    return "Cc" in map(unicodedata.category, text)


def _has_unknown_fields(message: Any) -> bool:
    size = message.ByteSize()
    message.DiscardUnknownFields()
    return message.ByteSize() != size


def extract_cells(message: Any) -> dict[tuple[str, bool], Any]:
    """Map each (key, is_feature_list) to its cell, or to its list of cells. A cell is a (kind, values) pair."""
    context = {(key, False): normalize_feature(feature) for key, feature in message.context.feature.items()}
    lists = message.feature_lists.feature_list
    return context | {(key, True): Steps(map(normalize_feature, steps.feature)) for key, steps in lists.items()}


def normalize_feature(feature: Any) -> tuple[str, Any] | None:
    """Return the feature's cell, in which -0.0 differs from 0.0 and NaN equals itself."""
    kind = feature.WhichOneof("kind")
    return kind and _make_cell(kind, list(getattr(feature, kind).value))


def normalize_value(value: Any) -> Any:
    """Return the cell for a value from `tfrex.read`."""
    if value is None or isinstance(value, Steps):
        return value and Steps(map(normalize_value, value))
    if isinstance(value, list):
        return _make_cell("bytes_list", list(value))
    return _make_cell({"int64": "int64_list", "float32": "float_list"}[value.dtype.name], value.tolist())


def _make_cell(kind: str, values: list[Any]) -> tuple[str, Any]:
    return kind, struct.pack(f"{len(values)}d", *values) if kind == "float_list" else values
