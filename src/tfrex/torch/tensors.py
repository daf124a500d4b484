"""Convert batches of NumPy arrays to tensors."""

import threading
from collections.abc import Collection

import numpy as np
import torch

from tfrex.columns.types import Array, Ragged, is_masked
from tfrex.errors import SchemaError
from tfrex.schema.schema import Schema, suggest_name


class TensorConverter:
    """Converts the batches of one pass. Create it in the consumer's thread, and call it from any thread."""

    def __init__(self, kept_names: Collection[str], pin_memory: bool, is_jagged: bool = False):
        self._kept_names, self._is_jagged = kept_names, is_jagged
        self._pin_device = torch.cuda.current_device() if pin_memory and torch.cuda.is_available() else None
        self._consumer_thread_id = threading.get_ident()

    def convert_batch(self, batch: object) -> object:
        if self._pin_device is not None and threading.get_ident() != self._consumer_thread_id:
            # A new thread's current device is 0, so pinning would create a CUDA context on GPU 0 for every rank.
            torch.cuda.set_device(self._pin_device)
        return self._convert_value(batch, "")

    def _convert_value(self, value: object, name: str) -> object:
        if name in self._kept_names:
            return value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value
        if isinstance(value, dict):
            return {key: self._convert_value(item, f"{name}/{key}" if name else key) for key, item in value.items()}
        if self._is_jagged and isinstance(value, Ragged) and isinstance(value.values, np.ndarray):
            return self._convert_ragged(value, name)
        if problem := _describe_unconvertible(value, name):
            reason = f"{problem}, exclude it with columns=, or pass keep=[{name!r}] to receive it unconverted"
            raise SchemaError(reason, feature=name)
        if isinstance(value, list | tuple):
            items = [self._convert_value(item, name) for item in value]
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        if isinstance(value, np.ndarray):
            value = _convert_array(value)
        return value.pin_memory() if self._pin_device is not None and isinstance(value, torch.Tensor) else value

    def _convert_ragged(self, column: Ragged, name: str) -> torch.Tensor:
        """A missing row becomes an empty one. Passing the extreme lengths saves a device synchronization later."""
        column, lengths = column[:], column.lengths
        values, offsets = self._convert_value(column.values, name), self._convert_value(column.offsets, name)
        assert isinstance(values, torch.Tensor)
        assert isinstance(offsets, torch.Tensor)
        max_length = int(lengths.max(initial=0))
        return torch.nested.nested_tensor_from_jagged(
            values, offsets, min_seqlen=int(lengths.min(initial=max_length)), max_seqlen=max_length
        )


def validate_kept_names(kept_names: Collection[str], schema: Schema, has_valid_mask: bool) -> None:
    """Raise SchemaError unless each name is a field of `schema` or a dict of its fields."""
    names = [*schema.leaves(), *["_valid"] * has_valid_mask]
    for kept_name in kept_names:
        if not any(name == kept_name or name.startswith(f"{kept_name}/") for name in names):
            raise SchemaError(f"keep names no field{suggest_name(kept_name, names)}", feature=kept_name)


def _convert_array(array: Array) -> torch.Tensor:
    # A tensor ignores the read-only flag, so an in-place operation would modify shared memory.
    array = np.require(array, requirements=["C", "W"])
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _describe_unconvertible(value: object, name: str) -> str | None:
    """Return why `value` cannot be a tensor and the remedy, or None if it can."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSUT":
        return "bytes and text have no tensor form. Decode it with an encoding= or in transform="
    if isinstance(value, Ragged):
        alternative = ' or ragged="jagged"' if isinstance(value.values, np.ndarray) else ""
        return f"rows of differing length have no tensor form. Pass pad={{{name!r}: 0}}{alternative}"
    if is_masked(value):
        return f"missing values have no tensor form. Give the field a default, pass pad={{{name!r}: 0}}"
    return None
