"""Convert a schema to the nodes of features.json. A field from TFDS keeps its original node if that still matches."""

from dataclasses import replace

from tfrex.errors import SchemaError
from tfrex.rlds.step_schema import STEPS
from tfrex.schema.field import Field, Shape
from tfrex.schema.schema import Schema
from tfrex.tfds.feature_nodes import OPAQUE, JsonObject, Node, create_node, serialize_dimension, serialize_shape
from tfrex.tfds.features_reader import (
    FeaturePath,
    build_schema_entry,
    get_label_file_name,
    get_node_chain,
    is_opaque,
    parse_dimension,
)

_ENCODINGS = {None: "none", "raw": "bytes", "zlib": "zlib"}


def to_storable_schema(schema: Schema, may_describe_one_step: bool = False) -> Schema:
    """Return the closest schema that TFDS can store. With `may_describe_one_step`, steps may omit their dimension."""
    step_entries = {
        name.removeprefix(f"{STEPS}/"): entry for name, entry in schema.items() if name.startswith(f"{STEPS}/")
    }
    if step_entries and STEPS not in schema:
        schema = Schema(
            {STEPS: step_entries} | {name: entry for name, entry in schema.items() if not name.startswith(f"{STEPS}/")}
        )
    schema = schema.map(_to_storable_field)
    if may_describe_one_step and isinstance(steps := schema.get(STEPS), Schema):
        fields = steps.leaves().values()
        if not any(map(get_node_chain, fields)) and not all(_has_sequence_level(field, (), None) for field in fields):
            schema = Schema({**schema, STEPS: steps.map(lambda name, field: to_list_field(f"{STEPS}/{name}", field))})
    return schema


def to_list_field(name: str, field: Field) -> Field:
    """Return the field for a list of values of `field`."""
    if field.optional:
        raise SchemaError("TFDS cannot store a missing value in a sequence; fill it in", feature=name)
    if field.encoding is not None or field.outer:
        return replace(field, outer=(None, *field.outer))
    if None in field.shape[1:]:
        return replace(field, outer=(None,), encoding="raw")
    if None in field.shape:
        return replace(field, shape=field.shape[1:], outer=(None, None))
    return field.with_outer((None,))


def _to_storable_field(name: str, field: Field) -> Field:
    shape, encoding = field.value_shape, field.encoding
    if encoding == "tensor":
        encoding = None if field.dtype in ("bytes", "string") else "raw"
    if encoding == "image" and len(shape) == 2:
        shape = (*shape, 1)
    try:
        storable = replace(
            field,
            shape=shape,
            encoding=encoding,
            with_shape=encoding in ("raw", "zlib") and shape.count(None) > 1,
            optional=field.optional and field.default is None,
            key=None,
            default=None,
            resize=None,
            interpolation=None,
            palette_indices=False,
            sequence=False,
            optional_steps=False,
        )
        return to_list_field(name, storable) if field.sequence else storable
    except SchemaError:
        raise
    except ValueError as error:
        raise SchemaError(f"TFDS has no feature for {field}: {error}", feature=name) from None


class FeaturesDeclaration:
    """`root` is the root node of a storable schema, and `label_files` maps file names to their text.

    `sequences` has, for each outermost sequence of a dict, the fields whose lengths must agree. `jpeg_contents` has
    the content of each node that declares JPEG images, by the key under which they are stored.
    """

    def __init__(self, schema: Schema):
        if not schema:
            raise SchemaError("there are no features to write; pass schema=, or some rows")
        self.label_files: dict[str, str] = {}
        self.sequences: list[Schema] = []
        self.jpeg_contents: dict[str, JsonObject] = {}
        self.root = self._build_node(schema, (), (), 0)

    def _build_node(self, entry: Field | Schema, path: FeaturePath, outer: Shape, chain_index: int) -> Node:
        """`outer` has the lengths of the enclosing sequences. `chain_index` selects a saved node at this depth."""
        fields = list(entry.leaves().values()) if isinstance(entry, Schema) else [entry]
        chains = ([node for depth, node in get_node_chain(field) if depth == len(path)] for field in fields)
        saved: Node | None = next((chain[chain_index] for chain in chains if len(chain) > chain_index), None)
        if saved is None and path == (STEPS,) and not outer and isinstance(entry, Schema):
            saved = create_node("Dataset", length="-1")
        if saved is not None and saved["kind"] == "sequence":
            size = parse_dimension(saved["content"].get("length"))
            if not all(_has_sequence_level(field, outer, size) for field in fields):
                if any(map(get_node_chain, fields)):
                    return self._build_node(entry, path, outer, chain_index + 1)
                return self._build_new_node(entry, path, outer)
            if isinstance(entry, Schema) and not outer:
                prefix = "".join(f"{name}/" for name in path)
                self.sequences.append(
                    entry.map(lambda name, leaf: None if is_opaque(leaf) else replace(leaf, key=name), prefix)
                )
            inner = self._build_node(entry, path, (*outer, size), chain_index + 1)
            return {**saved, "content": {"feature": inner, "length": serialize_dimension(size)}}
        if saved is not None and saved["kind"] != "featuresDict" and _matches_node(saved, entry, outer):
            node = self._add_labels({**saved, "content": dict(saved["content"])}, entry, path)
            return self._declare_format(node, entry, path, outer)
        return {**self._build_new_node(entry, path, outer), "doc": saved["doc"] if saved else {}}

    def _build_new_node(self, entry: Field | Schema, path: FeaturePath, outer: Shape) -> Node:
        if isinstance(entry, Schema):
            children = {name: self._build_node(child, (*path, name), outer, 0) for name, child in entry.items()}
            return create_node("FeaturesDict", features=children)
        is_named = entry.dtype == "string" or entry.labels is not None
        sizes = entry.outer or (entry.shape if is_named and len(entry.shape) == 1 and not entry.optional else ())
        if len(sizes) > len(outer) and (entry.outer or entry.encoding is None):
            size = sizes[len(outer)]
            return create_node(
                "Sequence", feature=self._build_new_node(entry, path, (*outer, size)), length=serialize_dimension(size)
            )
        shape = entry.shape if entry.outer else entry.shape[len(outer) :]
        node = self._add_labels(_build_leaf_node("/".join(path), entry, shape, bool(outer)), entry, path)
        return self._declare_format(node, entry, path, outer)

    def _declare_format(self, node: Node, entry: Field | Schema, path: FeaturePath, outer: Shape) -> Node:
        if isinstance(entry, Field) and entry.format is not None:
            node["content"]["encodingFormat"] = entry.format
        if isinstance(entry, Field) and str(node["content"].get("encodingFormat")).lower() == "jpeg":
            is_ragged = len(outer) + (node["kind"] == "video") > 1
            self.jpeg_contents["/".join(path) + "/ragged_flat_values" * is_ragged] = node["content"]
        return node

    def _add_labels(self, node: Node, entry: Field | Schema, path: FeaturePath) -> Node:
        if isinstance(entry, Schema) or entry.labels is None:
            return node
        count = {"numClasses": str(len(entry.labels))}
        if node["kind"] != "classLabel" and "label" not in node["content"]:
            reason = "TFDS keeps class names only for int64 values that are never missing, and for images"
            raise SchemaError(f"{reason}; change the field, or drop its labels", feature="/".join(path))
        names = entry.labels
        if len(set(names)) < len(names) or any(not name or name != name.strip() or "\n" in name for name in names):
            reason = "TFDS needs distinct class names, each one line with no space at its ends; rename them"
            raise SchemaError(reason, feature="/".join(path))
        text = "".join(f"{name}\n" for name in names)
        if self.label_files.setdefault(get_label_file_name(path), text) != text:
            raise SchemaError("another feature's label file has the same name; rename one", feature="/".join(path))
        return {**node, "content": count if node["kind"] == "classLabel" else {**node["content"], "label": count}}


def _has_sequence_level(field: Field, outer: Shape, size: int | None) -> bool:
    """Return whether `field` keeps its layout inside `outer` and one more sequence of length `size`."""
    if is_opaque(field):
        return True
    if field.optional:
        return False
    if field.outer or field.encoding is not None or outer:
        return field.outer[len(outer) :][:1] == (size,)
    return field.shape[:1] == (size,)


def _matches_node(node: Node, entry: Field | Schema, outer: Shape) -> bool:
    def normalize_fields(part: Field | Schema, as_stored: bool = False) -> dict[str, Field]:
        fields = Schema({"": part}).leaves().items()
        return {
            name: replace(leaf.as_stored() if as_stored else leaf, labels=None, format=None, quality=None)
            for name, leaf in fields
        }

    if node["kind"] == OPAQUE:
        return all(leaf.encoding is None and leaf.shape in ((None,), ()) for leaf in normalize_fields(entry).values())
    declared = build_schema_entry(node, outer)
    return normalize_fields(entry) in (normalize_fields(declared), normalize_fields(declared, as_stored=True))


def _build_leaf_node(name: str, field: Field, shape: Shape, is_in_sequence: bool) -> Node:
    if field.dtype == "null":
        raise SchemaError(
            "cannot infer the dtype: every value is missing; declare it in schema=, or exclude it", feature=name
        )
    if field.optional and (is_in_sequence or field.encoding is not None or None in shape):
        reason = "TFDS cannot read a missing image, encoded value or list of free length"
        raise SchemaError(f"{reason}; declare it with a default, or leave it out", feature=name)
    if field.encoding == "image":
        if shape[-1:] == (None,):
            raise SchemaError("TFDS needs an image's channels, as in the shape (None, None, 3)", feature=name)
        if field.labels is not None:
            return create_node("LabeledImage", shape=serialize_shape(shape), dtype=field.dtype, label={})
        return create_node("Image", shape=serialize_shape(shape), dtype=field.dtype)
    is_scalar = not shape and not field.optional and field.encoding is None
    if is_scalar and field.dtype == "string":
        return create_node("Text")
    if is_scalar and field.dtype == "int64" and field.labels is not None:
        return create_node("ClassLabel")
    dtype = "string" if field.dtype == "bytes" else field.dtype
    optional = {"optional": True} if field.optional else {}
    return create_node(
        "Tensor", shape=serialize_shape(shape), dtype=dtype, encoding=_ENCODINGS[field.encoding], **optional
    )
