"""Convert features.json to a schema.

Each field keeps the nodes that lead to it in `metadata["tfds"]`, as `[depth, node without its children]`, where the
depth counts the dicts above the node. `write_tfds` uses them to declare the same features.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from tfrex.errors import SchemaError, TFRecordError
from tfrex.inference.infer_schema import collect_sample_statistics
from tfrex.records.file_source import FileSource
from tfrex.schema.field import Field, Shape
from tfrex.schema.schema import Schema
from tfrex.tfds.dataset_directory import FEATURES_FILE, DatasetDirectory, build_metadata_error
from tfrex.tfds.feature_nodes import OPAQUE, Node, parse_node
from tfrex.tfds.schema_checks import check_field

FeaturePath = tuple[str, ...]
NodeChain = list[list[Any]]  # [depth, node] pairs, as stored in JSON.

_SAMPLE_RECORD_COUNT = 32
_DTYPES = {"string": "bytes", "object": "bytes", "str": "bytes", "float": "float64", "half": "float16"}
_ENCODINGS = {"none": None, "bytes": "raw", "zlib": "zlib"}
_UNREADABLE = "tfds_unreadable"


def read_schema(
    directory: DatasetDirectory, records: FileSource, overrides: Schema, columns: Sequence[str] | None
) -> Schema | None:
    """Return None if `directory` has no features.json. `records` are sampled only for unknown feature classes."""
    sample = cache(lambda: collect_sample_statistics(records, _SAMPLE_RECORD_COUNT).to_schema())
    if (declared := _read_declared_schema(directory, sample)) is None:
        return None
    location = _get_features_location(directory)
    leaves = declared.leaves()
    overrides = overrides.map(lambda name, field: _merge_override(leaves, name, field))
    _check_fields(overrides, declared, location)
    schema = declared.override(overrides)
    schema = schema if columns is None else schema.select(columns)
    for name, field in schema.leaves().items():
        if _UNREADABLE in (field.metadata or {}):
            raise SchemaError(
                "TFDS stores no boundaries for a sequence of tensors with an unknown dimension and no encoding; "
                f"leave it out with columns=, or get the bare values with overrides={{{name!r}: tfrex.{field!r}}}",
                location,
                feature=name,
            )
    return schema


def check_schema(directory: DatasetDirectory, schema: Schema) -> None:
    """Raise SchemaError if a field of the user's `schema` contradicts features.json."""
    try:
        declared = _read_declared_schema(directory, sample=Schema)
    except TFRecordError:  # An explicit schema is a way to read a dataset whose features.json is invalid.
        return
    if declared is not None:
        _check_fields(schema, declared, _get_features_location(directory))


def _check_fields(schema: Schema, declared: Schema, location: str) -> None:
    declared_fields = declared.leaves()
    for name, field in schema.leaves().items():
        expected = declared_fields.get(field.key or name)
        if expected is not None and not is_opaque(expected) and _UNREADABLE not in (expected.metadata or {}):
            check_field(name, field, expected, location)


def _read_declared_schema(directory: DatasetDirectory, sample: Callable[[], Schema]) -> Schema | None:
    if (data := directory.read(FEATURES_FILE)) is None:
        return None
    try:
        declared = _FeaturesReader(directory, sample).read_entry(parse_node(json.loads(data)), (), (), [])
        if not isinstance(declared, Schema):
            raise ValueError("expected a FeaturesDict as its root")
    except SchemaError:
        raise
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise build_metadata_error(_get_features_location(directory), error) from None
    return declared


def _get_features_location(directory: DatasetDirectory) -> str:
    return directory.store.get_url(directory.store.join(directory.path, FEATURES_FILE))


def is_opaque(field: Field) -> bool:
    return any(node["kind"] == OPAQUE for _, node in get_node_chain(field))


def get_node_chain(field: Field) -> NodeChain:
    return (field.metadata or {}).get("tfds", [])


def get_label_file_name(path: FeaturePath) -> str:
    return "-".join(name.replace("/", ".") for name in path) + ".labels.txt"


def parse_dimension(size: str | int | None) -> int | None:
    return None if size is None or int(size) < 0 else int(size)


def _merge_override(declared: dict[str, Field], name: str, field: Field) -> Field:
    """Add the declared sequences and labels to the override `field`, so that it can describe a single frame."""
    if (original := declared.get(name)) is None:
        if not field.optional and field.default is None and field.key is None:
            Schema(declared).select([name])  # Raises SchemaError with a suggested name.
        return field
    if field.encoding is not None and not field.outer:
        field = field.with_outer(original.outer)
    labels = field.labels or (original.labels if field.kind == original.kind else None)
    return replace(field, labels=labels, metadata=field.metadata or {"tfds": get_node_chain(original)})


class _FeaturesReader:
    def __init__(self, directory: DatasetDirectory, sample: Callable[[], Schema]):
        self._directory, self._sample = directory, sample

    def read_entry(self, node: Node, path: FeaturePath, outer: Shape, chain: NodeChain) -> Field | Schema:
        kind, content = node["kind"], node["content"]
        attributes = {key: value for key, value in content.items() if key not in ("feature", "features")}
        if kind != "featuresDict" or node["doc"]:
            chain = [*chain, [len(path), {**node, "content": attributes}]]
        if kind == "featuresDict":
            children = content["features"].items()
            return Schema({name: self.read_entry(child, (*path, name), outer, chain) for name, child in children})
        if kind == "sequence":
            return self.read_entry(content["feature"], path, (*outer, parse_dimension(content.get("length"))), chain)
        entry = self._infer_opaque_entry("/".join(path)) if kind == OPAQUE else build_schema_entry(node, outer)
        if isinstance(entry, Schema):
            return entry.map(lambda name, field: replace(field, metadata={"tfds": chain}))
        labels = self._read_labels(path) if kind == "classLabel" or "label" in content else None
        return replace(entry, labels=labels, metadata={**(entry.metadata or {}), "tfds": chain})

    def _read_labels(self, path: FeaturePath) -> list[str] | None:
        if (data := self._directory.read(get_label_file_name(path))) is None:
            return None
        return [name for line in data.decode("utf-8-sig").split("\n") if (name := line.strip())]

    def _infer_opaque_entry(self, key: str) -> Field | Schema:
        """Return the stored lists at `key`, or at the keys below it."""
        fields = {}
        for name, field in self._sample().items():
            if name == key or name.startswith(f"{key}/"):
                dtype = "bytes" if field.dtype == "string" else field.dtype
                fields[name[len(key) + 1 :]] = Field(dtype, () if dtype == "null" else (None,), optional=field.optional)
        return fields[""] if "" in fields else Schema(fields) or Field("null")


def build_schema_entry(node: Node, outer: Shape) -> Field | Schema:
    """Convert a leaf `node` of a known class. `outer` has the lengths of the enclosing sequences."""
    kind, content = node["kind"], node["content"]
    if kind == "translation":
        if content.get("variableLanguagesPerExample"):
            return Schema(dict.fromkeys(("language", "translation"), Field("string").with_outer((*outer, None))))
        return Schema(dict.fromkeys(content["languages"], Field("string").with_outer(outer)))
    shape = tuple(map(parse_dimension, content.get("shape", {}).get("dimensions", ())))
    if kind in ("image", "video"):
        if kind == "video":
            outer, shape = (*outer, shape[0] if shape else None), shape[1:]
        return Field(content.get("dtype") or "uint8", shape or (None, None, 3), encoding="image", outer=outer)
    encoding = _ENCODINGS[(content.get("encoding") or "none").lower()]
    if content.get("lazyDecode"):
        return Field("bytes").with_outer(outer)
    if kind in ("tensor", "audio"):
        return _build_tensor_field(
            content["dtype"], shape, encoding, bool(content.get("optional")) and not outer, outer
        )
    simple_fields = {"classLabel": Field("int64"), "text": Field("string"), "boundingBox": Field("float32", 4)}
    return simple_fields[kind].with_outer(outer)


def _build_tensor_field(dtype: str, shape: Shape, encoding: str | None, optional: bool, outer: Shape) -> Field:
    dtype = _DTYPES.get(dtype, dtype)
    if encoding is not None:
        return Field(dtype, shape, encoding=encoding, optional=optional, outer=outer, with_shape=shape.count(None) > 1)
    dtype = "float32" if dtype == "bfloat16" else dtype
    if None in shape and (len(outer) > 1 or None in outer):
        return Field(dtype, (None,), metadata={_UNREADABLE: True})
    return Field(dtype, shape, optional=optional).with_outer(outer)
