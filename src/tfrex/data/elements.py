"""Conversions of a pipeline's elements, which are tensors or nested dicts and tuples of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfrex.columns.types import concatenate_rows
from tfrex.io.results import RaggedTensor, Serialized, SparseTensor, Tensor
from tfrex.io.tensors import constant


def map_structure(function: Callable[[Sequence[Any], str], object], elements: Sequence[Any], path: str = "") -> Any:
    """Return the structure that `elements` share, with `function(the corresponding leaves, their path)` as leaves."""
    first = elements[0]
    if not isinstance(first, Mapping | tuple):
        return function(elements, path)
    if any(type(element) is not type(first) or len(element) != len(first) for element in elements):
        raise ValueError(f"cannot batch element{path}: its keys or its length differ between elements")
    keys = first if isinstance(first, Mapping) else range(len(first))
    parts = {key: map_structure(function, [item[key] for item in elements], f"{path}[{key!r}]") for key in keys}
    return parts if isinstance(first, Mapping) else getattr(type(first), "_make", tuple)(parts.values())


def to_tensors(element: object) -> Any:
    """Convert the leaves of `element` to tensors. As in `tf.data`, a list at the top level becomes a tuple."""
    if type(element) is bytes:
        return Serialized(element)
    if type(element) is Tensor or (type(element) is dict and all(type(part) is Tensor for part in element.values())):
        return element
    return map_structure(_to_tensor, [tuple(element) if type(element) is list else element])


def to_arrays(element: object) -> Any:
    """Convert the leaves of `element` to NumPy arrays, NumPy scalars and bytes. Sparse tensors stay as they are."""
    return element if type(element) is bytes else map_structure(_to_array, [element])


def stack_elements(elements: Sequence[object]) -> Any:
    """Return one element whose tensors have a new first dimension."""
    return map_structure(_stack_tensors, elements)


def _to_tensor(leaves: Sequence[object], path: str) -> object:
    (leaf,) = leaves
    return leaf if leaf is None or isinstance(leaf, Tensor | SparseTensor | RaggedTensor) else constant(leaf)


def _to_array(leaves: Sequence[Any], path: str) -> object:
    return leaves[0].numpy() if hasattr(leaves[0], "numpy") else leaves[0]


def _stack_tensors(tensors: Sequence[Any], path: str) -> object:
    first = tensors[0]
    if first is None:
        return None
    if isinstance(first, bytes):
        return np.fromiter(tensors, object, len(tensors)).view(Tensor)
    if isinstance(first, SparseTensor):
        rows = np.arange(len(tensors)).repeat([len(tensor.values) for tensor in tensors])
        indices = np.column_stack([rows, np.concatenate([tensor.indices for tensor in tensors])])
        shape = np.append(len(tensors), np.max([tensor.dense_shape for tensor in tensors], axis=0))
        values = np.concatenate([tensor.values for tensor in tensors])
        return SparseTensor(indices.view(Tensor), values.view(Tensor), shape.view(Tensor))
    if isinstance(first, RaggedTensor):
        return RaggedTensor(_to_ragged_tensor(concatenate_rows(tensors)), np.cumsum([0, *map(len, tensors)]))
    for index, tensor in enumerate(tensors):
        if tensor.shape != first.shape or tensor.dtype != first.dtype:
            raise ValueError(
                f"cannot batch element{path}: row 0 is {first.dtype} of shape {first.shape}, but row {index} is "
                f"{tensor.dtype} of shape {tensor.shape}; call batch before parse_example, or use tfrex.Loader's pad="
            )
    return np.stack(tensors).view(Tensor)


def _to_ragged_tensor(rows: Any) -> Any:
    return rows if isinstance(rows, np.ndarray) else RaggedTensor(_to_ragged_tensor(rows.values), rows.offsets)
