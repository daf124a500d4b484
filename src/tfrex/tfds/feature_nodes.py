"""Normalize the nodes of features.json from each of its formats.

A normalized node is `{"class": full name, "kind": content field name, "content": ..., "doc": ...}`. No class is ever
imported: the content field says how a feature is stored.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

JsonObject: TypeAlias = dict[str, Any]
Node: TypeAlias = JsonObject

PACKAGE = "tensorflow_datasets.core.features."
# The classes of TFDS, each with its module and its content field.
CLASSES = {
    "FeaturesDict": ("features_dict", "featuresDict"),
    "Sequence": ("sequence_feature", "sequence"),
    "Dataset": ("dataset_feature", "sequence"),
    "Tensor": ("tensor_feature", "tensor"),
    "Scalar": ("scalar", "tensor"),
    "Image": ("image_feature", "image"),
    "LabeledImage": ("labeled_image", "image"),
    "Video": ("video_feature", "video"),
    "Audio": ("audio_feature", "audio"),
    "ClassLabel": ("class_label_feature", "classLabel"),
    "Text": ("text_feature", "text"),
    "BBoxFeature": ("bounding_boxes", "boundingBox"),
    "Translation": ("translation_feature", "translation"),
    "TranslationVariableLanguages": ("translation_feature", "translation"),
}
OPAQUE = "jsonFeature"  # The kind of a custom class, whose storage layout is unknown.

_KINDS = {kind for _, kind in CLASSES.values()}
# Values that the legacy format implies, and that TFDS requires in the current format.
_REQUIRED_CONTENT = {
    "audio": {"encoding": "NONE", "dtype": "int64"},
    "video": {"dtype": "uint8"},
    "image": {"dtype": "uint8"},
}
_DOCUMENTATION_KEYS = ("description", "valueRange")


def create_node(name: str, **content: object) -> Node:
    module, kind = CLASSES[name]
    return {"class": f"{PACKAGE}{module}.{name}", "kind": kind, "content": content, "doc": {}}


def parse_node(value: JsonObject) -> Node:
    """Return the normalized node. An invalid `value` raises a built-in exception."""
    if "type" in value:
        name, content = value["type"], value["content"]
        if not (message := value.get("proto_cls")):
            return _parse_legacy_node(name, content, {})
        kind = message.rpartition(".")[2].removesuffix("Feature")
        value = {"pythonClassName": name, kind[0].lower() + kind[1:]: _parse_content(content)}
    value = _convert_keys_to_camel_case(value)
    name, doc = value.get("pythonClassName", ""), {key: value[key] for key in _DOCUMENTATION_KEYS if key in value}
    if (content_kind := next((key for key in value if key in _KINDS), None)) is None:
        return _parse_legacy_node(name, _parse_content(value.get(OPAQUE, {}).get("json", "{}")), doc)
    content = _convert_keys_to_camel_case(value[content_kind])
    if content_kind == "featuresDict":
        content["features"] = {key: parse_node(node) for key, node in content.get("features", {}).items()}
    elif content_kind == "sequence":
        content["feature"] = parse_node(content["feature"])
    return {"class": name, "kind": content_kind, "content": content, "doc": doc}


def serialize_node(node: Node) -> JsonObject:
    content = _REQUIRED_CONTENT.get(node["kind"], {}) | node["content"]
    if node["kind"] == "featuresDict":
        content["features"] = {name: serialize_node(child) for name, child in content["features"].items()}
    elif node["kind"] == "sequence":
        content["feature"] = serialize_node(content["feature"])
    return {"pythonClassName": node["class"], node["kind"]: content, **node["doc"]}


def serialize_shape(shape: Sequence[int | None]) -> JsonObject:
    return {"dimensions": [serialize_dimension(size) for size in shape]} if shape else {}


def serialize_dimension(size: int | None) -> str:
    return str(-1 if size is None else size)


def _parse_legacy_node(name: str, settings: JsonObject, doc: JsonObject) -> Node:
    """Parse a node of the legacy format, in which `settings` are the class's constructor arguments."""
    class_name = name.rpartition(".")[2]
    if not name.startswith(PACKAGE) or class_name not in CLASSES or settings.get("use_encoder") is True:
        return {"class": name, "kind": OPAQUE, "content": {"json": json.dumps(settings)}, "doc": doc}
    if class_name == "FeaturesDict":
        return {
            **create_node(class_name, features={key: parse_node(node) for key, node in settings.items()}),
            "doc": doc,
        }
    content = {key: value for key, value in _convert_keys_to_camel_case(settings).items() if value is not None}
    content.pop("useEncoder", None)  # The current format has no such setting.
    if "feature" in content:
        content |= {"feature": parse_node(content["feature"]), "length": serialize_dimension(content.get("length"))}
    if "shape" in content:
        content["shape"] = serialize_shape(content["shape"])
    if class_name == "LabeledImage":
        labels = content.pop("labels", 0)
        content["label"] = {"numClasses": labels if isinstance(labels, int) else len(labels)}
    if class_name == "TranslationVariableLanguages":
        content["variableLanguagesPerExample"] = True
    return {**create_node(class_name, **content), "doc": doc}


def _parse_content(content: str | JsonObject) -> JsonObject:
    return json.loads(content) if isinstance(content, str) else content


def _convert_keys_to_camel_case(message: JsonObject) -> JsonObject:
    return {re.sub(r"_(.)", lambda match: match[1].upper(), key): value for key, value in message.items()}
