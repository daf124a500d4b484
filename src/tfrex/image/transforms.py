"""The transform classes. They describe geometry and pixel formats, and process no pixels themselves."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from tfrex.columns.coercion import ValueConversionError
from tfrex.columns.types import Array
from tfrex.image.geometry import Geometry, RandomStreams

Size: TypeAlias = int | Sequence[int]
StaticSize: TypeAlias = tuple[int | None, int | None]  # None where the size depends on the image.
Fill: TypeAlias = float | Sequence[float]

_CROP_ATTEMPTS = 10
_PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
_MAX_SIZE = 1 << 16
# torchvision's names and Pillow's constants. Pillow's nearest filter is the one that PyTorch calls exact.
_INTERPOLATIONS: dict[object, str] = {name: name for name in ("nearest", "bilinear", "bicubic")}
_INTERPOLATIONS |= {"nearest-exact": "nearest", 0: "nearest", 2: "bilinear", 3: "bicubic"}


class Transform:
    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


class GeometricTransform(Transform, ABC):
    interpolation: str | None = None

    @abstractmethod
    def apply(self, geometry: Geometry, random: RandomStreams) -> Geometry:
        """Return `geometry` followed by this transform. Raises ValueConversionError with the image's index."""

    @abstractmethod
    def get_output_size(self, input_size: StaticSize) -> StaticSize: ...


class Resize(GeometricTransform):
    """Scale to `size=(height, width)`, or scale the shorter side to the integer `size`.

    `max_size` limits the longer side, and with `size=None` it sets that side.
    """

    def __init__(
        self,
        size: Size | None,
        interpolation: object = "bilinear",
        max_size: int | None = None,
        antialias: bool = True,
    ):
        self.size = () if size is None else _to_sizes(size)
        self.interpolation = _to_interpolation(interpolation, antialias)
        self.max_size = None if max_size is None else _to_sizes(operator.index(max_size), "max_size")[0]
        if size is None and max_size is None:
            raise ValueError("size=None needs max_size")
        if max_size is not None and self.size and (len(self.size) == 2 or max_size <= self.size[0]):
            raise ValueError(f"max_size={max_size} needs size to be one smaller integer or None, found {size!r}")

    def apply(self, geometry: Geometry, random: RandomStreams) -> Geometry:
        return geometry.resize(self._compute_sizes(geometry.sizes))

    def get_output_size(self, input_size: StaticSize) -> StaticSize:
        if len(self.size) < 2 and None in input_size:
            return None, None
        height, width = self._compute_sizes(np.array([input_size]))[0].tolist()
        return height, width

    def _compute_sizes(self, sizes: Array) -> Array:
        if len(self.size) == 2:
            return np.broadcast_to(self.size, sizes.shape)
        if self.size:
            sizes = sizes * self.size[0] // sizes.min(axis=1, keepdims=True)
        if self.max_size is None:
            return sizes
        longer = sizes.max(axis=1, keepdims=True)
        limited = np.maximum(sizes * self.max_size // longer, 1)
        return np.where(longer > self.max_size, limited, sizes) if self.size else limited


class _Crop(GeometricTransform):
    def __init__(self, size: Size):
        sizes = _to_sizes(size)
        self.size = sizes[0], sizes[-1]

    def get_output_size(self, input_size: StaticSize) -> StaticSize:
        return self.size


class CenterCrop(_Crop):
    """Crop the center to `size`, an integer or (height, width). A smaller image is padded with 0."""

    def apply(self, geometry: Geometry, random: RandomStreams) -> Geometry:
        margins = (geometry.sizes - self.size) / 2
        return geometry.crop(np.where(margins < 0, np.ceil(margins), np.rint(margins)), self.size)


class RandomCrop(_Crop):
    """Crop to `size` at a random offset.

    `padding` is added first: one width, (horizontal, vertical), or (left, top, right, bottom). `pad_if_needed` also
    pads an image that is smaller than `size`. `fill` is a number, a number for each channel, or a dict of those by
    field name. `padding_mode` is "constant", which uses `fill`, or "edge", "reflect" or "symmetric".
    """

    def __init__(
        self,
        size: Size,
        padding: Size | None = None,
        pad_if_needed: bool = False,
        fill: Fill | Mapping[str, Fill] = 0,
        padding_mode: str = "constant",
    ):
        super().__init__(size)
        widths = _to_integers(0 if padding is None else padding)
        if len(widths) not in (1, 2, 4) or not 0 <= min(widths) <= max(widths) <= _MAX_SIZE:
            raise ValueError(f"padding must be 1, 2 or 4 integers from 0 to {_MAX_SIZE}, found {padding!r}")
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {_PADDING_MODES}, found {padding_mode!r}")
        if padding_mode != "constant" and (fill != 0 or 2 * max(widths) >= min(self.size)):
            found = f"found fill={fill!r}, padding={padding!r} and size={size!r}"
            raise ValueError(f"padding_mode={padding_mode!r} takes no fill, and padding below half of size; {found}")
        self.padding_mode = padding_mode
        self.padding, self.pad_if_needed, self.fill = widths * (4 // len(widths)), pad_if_needed, fill

    def has_custom_padding(self) -> bool:
        return self.fill != 0 or self.padding_mode != "constant"

    def apply(self, geometry: Geometry, random: RandomStreams) -> Geometry:
        left, top, right, bottom = self.padding
        margins = geometry.sizes + np.array([top + bottom, left + right]) - self.size
        if not self.pad_if_needed and (is_too_small := (margins < 0).any(axis=1)).any():
            index = int(is_too_small.argmax())
            height, width = (margins[index] + self.size).tolist()
            reason = (
                f"RandomCrop needs an image of at least {self.size[0]} by {self.size[1]}, found {height} by {width}"
            )
            raise ValueConversionError(f"{reason}; pass pad_if_needed=True, or add Resize before it", index)
        return geometry.crop(random.draw_offsets(np.abs(margins)) + np.minimum(margins, 0) - (top, left), self.size)


class RandomResizedCrop(_Crop):
    """Crop a random part and scale it to `size`.

    Its share of the area is uniform within `scale`, and its width divided by its height log-uniform within `ratio`.
    If ten such draws do not fit in the image, it is the largest centered crop within `ratio`.
    """

    def __init__(
        self,
        size: Size,
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
        interpolation: object = "bilinear",
        antialias: bool = True,
    ):
        super().__init__(size)
        if len(scale) != 2 or not 0 <= scale[0] <= scale[1] < math.inf:
            raise ValueError(f"scale must be (min, max) with 0 <= min <= max, found {scale!r}")
        if len(ratio) != 2 or not 0 < ratio[0] <= ratio[1] < math.inf:
            raise ValueError(f"ratio must be (min, max) with 0 < min <= max, found {ratio!r}")
        self.scale, self.ratio = tuple(scale), tuple(ratio)
        self.interpolation = _to_interpolation(interpolation, antialias)

    def apply(self, geometry: Geometry, random: RandomStreams) -> Geometry:
        sizes = geometry.sizes
        areas = sizes.prod(axis=1, keepdims=True) * random.draw_uniform(_CROP_ATTEMPTS, *self.scale)
        ratios = np.exp(random.draw_uniform(_CROP_ATTEMPTS, *map(math.log, self.ratio)))
        attempts = np.rint(np.sqrt(np.stack([areas / ratios, areas * ratios], axis=-1)))
        fits = ((attempts > 0) & (attempts <= sizes[:, None])).all(axis=-1)
        has_fit = fits.any(axis=1, keepdims=True)
        centered = np.clip(np.rint(sizes[:, ::-1] * (1 / self.ratio[0], self.ratio[1])), 1, sizes)
        crops = np.where(has_fit, attempts[np.arange(len(sizes)), fits.argmax(axis=1)], centered).astype(np.int64)
        offsets = np.where(has_fit, random.draw_offsets(sizes - crops), (sizes - crops) // 2)
        return geometry.crop(offsets, crops).resize(self.size)


class RandomHorizontalFlip(GeometricTransform):
    """Mirror the image with probability `p`."""

    def __init__(self, p: float = 0.5):
        if not 0 <= p <= 1:
            raise ValueError(f"p must be from 0 to 1, found {p!r}")
        self.p = p

    def apply(self, geometry: Geometry, random: RandomStreams) -> Geometry:
        return geometry.flip_horizontally(random.draw_uniform(1)[:, 0] < self.p)

    def get_output_size(self, input_size: StaticSize) -> StaticSize:
        return input_size


class Normalize(Transform):
    """Return float32 `(value - mean) / std`, for each channel. Integer pixels are first scaled to the range 0 to 1."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]):
        self.mean, self.std = (tuple(np.asarray(values, float).ravel().tolist()) for values in (mean, std))
        if not all(map(math.isfinite, self.mean + self.std)) or min(self.std, default=0) <= 0 or not self.mean:
            raise ValueError(f"mean must be finite and std positive, found mean={mean!r} and std={std!r}")

    def get_coefficients(self, dtype: str, channel_count: int | None) -> tuple[Array, Array]:
        """Return float32 `scale` and `offset`, of length 1 or `channel_count`, for `pixels * scale + offset`."""
        if not {len(self.mean), len(self.std)} <= {1, channel_count}:
            raise ValueError(f"{self!r} needs one value, or one for each of the field's channels: {channel_count}")
        max_value = np.iinfo(dtype).max if np.dtype(dtype).kind == "u" else 1
        if max_value > 1 and max(self.mean) > 1:
            raise ValueError(f"{self!r} applies to pixels from 0 to 1; divide mean and std by {max_value}")
        mean, std = np.broadcast_arrays(self.mean, self.std)
        return (1 / (max_value * std)).astype(np.float32), (-mean / std).astype(np.float32)


class ToChannelsFirst(Transform):
    """Change the layout from (height, width, channels) to (channels, height, width)."""


class SaveGeometry(Transform):
    """Add each row's crop and flip to the batch as `name`, for `transform_boxes`."""

    def __init__(self, name: str = "geometry"):
        self.name = name


def _to_integers(values: Size) -> tuple[int, ...]:
    return tuple(map(operator.index, np.atleast_1d(values).tolist()))


def _to_sizes(size: Size, name: str = "size") -> tuple[int, ...]:
    if len(sizes := _to_integers(size)) not in (1, 2) or not 1 <= min(sizes) <= max(sizes) <= _MAX_SIZE:
        raise ValueError(f"{name} must be an integer or (height, width), from 1 to {_MAX_SIZE}; found {size!r}")
    return sizes


def _to_interpolation(interpolation: object, antialias: bool) -> str:
    name = _INTERPOLATIONS.get(getattr(interpolation, "value", interpolation))
    if name is None:
        raise ValueError(f'interpolation must be "nearest", "bilinear" or "bicubic", found {interpolation!r}')
    if not antialias and name != "nearest":
        raise ValueError(f"antialias must be True, found {antialias!r}: {name} resizing always antialiases")
    return name
