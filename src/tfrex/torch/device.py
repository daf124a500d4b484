"""Moves batches to a device."""

import functools
import operator
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from tfrex.image.stage import PixelFormat


class DeviceTransfer:
    """Moves the batches of one pass, and applies `formats` there. Create it in the consumer's thread."""

    def __init__(self, device: torch.device, formats: Mapping[str, "PixelFormat"]):
        self._device = device
        self._formats = {name: _DevicePixelFormat(pixel_format, device) for name, pixel_format in formats.items()}

    def send_batch(self, batch: object) -> Callable[[], object]:
        """Call it from any thread. The consumer's thread calls the result to get the batch."""
        return functools.partial(_map_tensors, batch, self._move_tensor)

    def _move_tensor(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        tensor = tensor.to(self._device, non_blocking=self._device.type == "cuda")
        return self._formats[name].convert_pixels(tensor) if name in self._formats else tensor


def receive_batches(receivers: Generator[Any, None, None]) -> Generator[object, None, None]:
    """Yield the batch of each result of `DeviceTransfer.send_batch`."""
    with closing(receivers):
        yield from map(operator.call, receivers)


def _map_tensors(value: Any, function: Callable[[torch.Tensor, str], torch.Tensor], name: str = "") -> Any:
    """`function` also receives the full name of the tensor's field."""
    if isinstance(value, dict):
        return {key: _map_tensors(item, function, f"{name}/{key}" if name else key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_map_tensors(item, function, name) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return function(value, name) if isinstance(value, torch.Tensor) else value


class _DevicePixelFormat:
    def __init__(self, pixel_format: "PixelFormat", device: torch.device):
        self._is_channels_first = pixel_format.is_channels_first
        shape = (-1, 1, 1) if self._is_channels_first else (-1,)
        parts = () if pixel_format.scale is None else (pixel_format.scale, pixel_format.offset)
        self._coefficients = [torch.tensor(part, dtype=torch.float32, device=device).reshape(shape) for part in parts]

    def convert_pixels(self, pixels: torch.Tensor) -> torch.Tensor:
        pixels = pixels.movedim(-1, -3) if self._is_channels_first else pixels
        if not self._coefficients:
            return pixels.contiguous()
        scale, offset = self._coefficients
        pixels = pixels if pixels.dtype == torch.uint8 else pixels.float()
        return torch.addcmul(offset, pixels, scale, out=scale.new_empty(pixels.shape))
