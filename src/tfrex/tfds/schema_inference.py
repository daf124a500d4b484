"""Flatten nested rows, and infer their schema for `write_tfds`."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from tfrex.columns.coercion import ValueConversionError, is_null, to_typed_array
from tfrex.errors import RowError, SchemaError
from tfrex.rlds.step_schema import STEPS
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema
from tfrex.storage.signatures import PNG_MAGIC
from tfrex.tfds.feature_nodes import create_node
from tfrex.tfds.features_reader import FeaturePath
from tfrex.tfds.features_writer import to_list_field

FlatRow: TypeAlias = dict[FeaturePath, object]
ListDepths: TypeAlias = dict[FeaturePath, int]  # The number of nested lists of dicts at each path.

_SCALAR_TYPES = {bool, int, float, str, bytes}
_IMAGE_SIGNATURES = (b"\xff\xd8\xff", PNG_MAGIC)
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def flatten_row(
    value: object, path: FeaturePath, list_depths: ListDepths, leaf_names: Collection[str] = (), level: int = 1
) -> FlatRow:
    """Return the leaves of `value` by path. A list of dicts gives a list for each leaf, and updates `list_depths`.

    `leaf_names` are the full names of the schema's fields, if there is a schema. Raises RowError.
    """
    if isinstance(value, Mapping):
        columns: FlatRow = {}
        for name, part in value.items():
            if not isinstance(name, str):
                raise RowError(0, f"feature names must be str, found {name!r}")
            if type(part) in _SCALAR_TYPES or type(part) is np.ndarray:
                columns[(*path, name)] = part
            else:
                columns.update(flatten_row(part, (*path, name), list_depths, leaf_names))
        return columns
    if not isinstance(value, list | tuple | Iterator) or (name := "/".join(path)) in leaf_names:
        return {path: value}
    value = list(value)
    if not _contains_dicts(value):
        descendants = [leaf for leaf in leaf_names if leaf.startswith(f"{name}/")]
        return (
            {(leaf,): value for leaf in descendants} if descendants and _is_empty_nested_list(value) else {path: value}
        )
    list_depths[path] = max(list_depths.get(path, 0), level)
    items = [flatten_row(item, path, list_depths, leaf_names, level + 1) for item in value]
    paths = {"/".join(leaf): leaf for item in items for leaf in item}
    named_rows = [{"/".join(leaf): part for leaf, part in item.items()} for item in items]
    return {
        leaf: [_get_leaf_value(item, name) for item in named_rows]
        for name, leaf in paths.items()
        if not _has_descendants(name, paths)
    }


def _get_leaf_value(item: Mapping[str, object], name: str) -> object:
    """Return the value at `name` or at its nearest ancestor: an empty list of dicts applies to all of its leaves."""
    while name not in item and "/" in name:
        name = name.rpartition("/")[0]
    return item.get(name)


def _has_descendants(name: str, names: Iterable[str]) -> bool:
    return any(other.startswith(f"{name}/") for other in names)


def _contains_dicts(value: object) -> bool:
    if not isinstance(value, list | tuple) or (value and not isinstance(value[0], Mapping | list | tuple)):
        return isinstance(value, Mapping)
    return any(map(_contains_dicts, value))


def _is_empty_nested_list(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(_is_empty_nested_list, value))


def infer_row_schema(rows: list[FlatRow], list_depths: ListDepths, declared: Mapping[FeaturePath, Field]) -> Schema:
    """Infer a schema from results of `flatten_row`. The `declared` fields are used unchanged."""
    paths = {"/".join(path): path for row in rows for path in row} | {"/".join(path): path for path in declared}
    named_rows = [{"/".join(path): value for path, value in row.items()} for row in rows]
    entries: dict[str, Any] = {}
    for name, path in paths.items():
        if _has_descendants(name, paths) and all(_is_empty_nested_list(row.get(name, ())) for row in named_rows):
            continue
        try:
            field = declared.get(path) or _infer_column_field(
                path, [_get_leaf_value(row, name) for row in named_rows], list_depths
            )
        except SchemaError:
            raise
        except (TypeError, ValueError) as error:
            raise SchemaError(f"cannot infer the type ({error}); pass schema=", feature=name) from None
        parent = entries
        for component in path[:-1]:
            if isinstance(parent := parent.setdefault(component, {}), Field):
                break
        if isinstance(parent, Field) or path[-1] in parent:
            raise SchemaError(
                "found a dict in some rows and a value in others; expected the same structure", feature=name
            )
        parent[path[-1]] = field
    return Schema(entries)


def _infer_column_field(path: FeaturePath, values: list[Any], list_depths: ListDepths) -> Field:
    sequences = []
    for depth in range(1, len(path)):
        is_rlds = path[:depth] == (STEPS,)
        node = create_node("Dataset" if is_rlds else "Sequence", length="-1")
        sequences += [[depth, node]] * list_depths.get(path[:depth], int(is_rlds))
    present = [value for value in values if not is_null(value)]
    items = present
    for _ in sequences:
        items = list(chain.from_iterable(items))
    optional = len(present) < len(values)
    # TFDS has no optional image, so image files that may be missing remain bytes.
    field = replace((not optional and _infer_image_file_field(items)) or _infer_field(items), optional=optional)
    for _ in sequences:
        field = to_list_field("/".join(path), field)
    return replace(field, metadata={"tfds": sequences}) if sequences else field


def _infer_field(items: list[Any]) -> Field:
    """Return the field that stores `items` losslessly, except that Python floats become float32."""
    if "PIL.Image" in sys.modules and items and isinstance(items[0], sys.modules["PIL.Image"].Image):
        from tfrex.codec.encodings.image_files import to_pixels

        items = list(map(to_pixels, items))
    items = list({_get_type_signature(item): item for item in items}.values())
    are_lists = any(isinstance(item, list | tuple) for item in items)
    try:
        arrays = list(map(to_typed_array, items))
    except ValueConversionError:
        if not are_lists:
            raise
        return _infer_list_field(items)
    if not (typed := [array for array in arrays if array.dtype != np.void]):
        raise ValueError("every sampled value is empty")
    if len({array.ndim for array in typed}) > 1 or len({array.dtype == object for array in typed}) > 1:
        raise ValueError("the values mix strings and numbers, or differ in their number of dimensions")
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(a.shape for a in typed), strict=True)]
    if len(typed) < len(arrays):
        shape[:1] = [None]
    dtype = np.result_type(*{array.dtype for array in typed})
    is_image = dtype == np.uint8 and len(shape) in (3, 4) and shape[-1] in (1, 3, 4) and all(a.size for a in typed)
    if (None in shape[1:] and (are_lists or dtype.hasobject)) or (is_image and len(shape) == 4):
        return _infer_list_field(items)
    if is_image:
        return Field(dtype, shape, encoding="image")
    if dtype.hasobject:
        return Field("string" if all(isinstance(v, str) for array in typed for v in array.flat) else "bytes", shape)
    if dtype.kind == "f" and all(array.dtype.kind != "f" for array in typed):
        raise ValueError("the values mix signed and unsigned 64-bit integers")
    if dtype == np.float64 and not any(map(_needs_float64, items)):
        dtype = np.dtype(np.float32)
    is_raw = dtype == np.float64 or dtype.kind == "c" or shape.count(None) > 1
    return Field(dtype, shape, encoding="raw" if is_raw else None, with_shape=shape.count(None) > 1)


def _infer_image_file_field(items: list[Any]) -> Field | None:
    """Return an image field if every item is a JPEG or PNG file, or every item a list of such files."""
    if items and all(isinstance(item, list | tuple) for item in items):
        frame = _infer_image_file_field(list(chain.from_iterable(items)))
        return frame and to_list_field("", frame)
    if not items or not all(isinstance(item, bytes) and item.startswith(_IMAGE_SIGNATURES) for item in items):
        return None
    from tfrex.codec.encodings.images import probe_image

    infos = [info for item in items if (info := probe_image(item)) is not None and info.frames == 1]
    if len(infos) < len(items) or len({info.dtype for info in infos}) > 1:
        return None
    size = infos[0].size if len({info.size for info in infos}) == 1 else (None, None)
    channel_counts = {info.channels for info in infos}
    channels = (3 if max(channel_counts) > 2 else 1) + bool(channel_counts & {2, 4})
    return Field(infos[0].dtype, (*size, channels), encoding="image")


def _get_type_signature(item: Any) -> object:
    """Return a key that is equal for items that need the same field, so that only one is inspected."""
    kind = type(item)
    if kind in _SCALAR_TYPES:
        return kind, kind is float and _needs_float64(item), kind is int and item >> 63
    if kind is np.ndarray and not item.dtype.hasobject:
        return item.dtype, item.shape
    if kind is list and _SCALAR_TYPES.issuperset(map(type, item)):
        return len(item), frozenset(map(_get_type_signature, item))
    return id(item)


def _infer_list_field(items: list[Any]) -> Field:
    return to_list_field("", _infer_field(list(chain.from_iterable(items))))


def _needs_float64(value: Any) -> bool:
    """Return whether `value` has dtype float64, or exceeds the range of float32."""
    if isinstance(value, list | tuple):
        return any(map(_needs_float64, value))
    return np.asarray(value).dtype == np.float64 if hasattr(value, "dtype") else _MAX_FLOAT32 < abs(value) < np.inf
