"""A validated list of transforms, divided into the geometry and the final pixel format."""

from collections.abc import Mapping, Sequence

import numpy as np

from tfrex.columns.types import Array
from tfrex.image.geometry import Geometry, RandomStreams
from tfrex.image.transforms import (
    CenterCrop,
    Fill,
    GeometricTransform,
    Normalize,
    RandomCrop,
    RandomHorizontalFlip,
    SaveGeometry,
    StaticSize,
    ToChannelsFirst,
    Transform,
)


class Pipeline:
    def __init__(self, transforms: Transform | Sequence[Transform]):
        items = list(transforms) if isinstance(transforms, Sequence) else [transforms]
        for item in items:
            if not isinstance(item, Transform):
                found = f"{type(item).__module__}.{type(item).__name__}"
                raise TypeError(f"image_transforms takes transforms of tfrex.image, found {found}; use transform=")
        self._steps = [item for item in items if isinstance(item, GeometricTransform)]
        final_steps = {type(item): item for item in items[len(self._steps) :] if item not in self._steps}
        if len(self._steps) + len(final_steps) != len(items):
            raise ValueError(
                "Normalize, ToChannelsFirst and SaveGeometry must follow all crops, resizes and flips, at most once "
                f"each; found {items}"
            )
        interpolations = {step.interpolation for step in self._steps if step.interpolation}
        if len(interpolations) > 1:
            raise ValueError(
                f"an image is resampled once, so it needs one interpolation; found {sorted(interpolations)}"
            )
        self.interpolation = next(iter(interpolations), "bilinear")
        self.fill, self.padding_mode = _get_padding(self._steps)
        self.normalize = next((item for item in items if isinstance(item, Normalize)), None)
        self.geometry_name = next((item.name for item in items if isinstance(item, SaveGeometry)), None)
        self.is_channels_first = ToChannelsFirst in final_steps

    def compose_geometry(self, sizes: Array, seeds: Array) -> Geometry:
        """`sizes` has each image's (height, width). Images of equal size and equal uint64 seed get the same draw."""
        geometry, random = Geometry.create_identity(np.asarray(sizes, np.int64)), RandomStreams(seeds)
        for step in self._steps:
            geometry = step.apply(geometry, random)
        return geometry

    def get_output_size(self, size: StaticSize) -> StaticSize:
        for step in self._steps:
            size = step.get_output_size(size)
        return size


def _get_padding(steps: list[GeometricTransform]) -> tuple[Fill | Mapping[str, Fill], str]:
    """Return `fill` and `padding_mode`. The padding is filled once, after the resampling."""
    crops = [step for step in steps if isinstance(step, RandomCrop | CenterCrop)]
    crop = next((step for step in crops if isinstance(step, RandomCrop) and step.has_custom_padding()), None)
    if crop is None:
        return 0, "constant"
    is_last = all(isinstance(step, RandomHorizontalFlip) for step in steps[steps.index(crop) + 1 :])
    if len(crops) > 1 or not (is_last or crop.padding_mode == "constant"):
        raise ValueError(
            "a RandomCrop with fill or padding_mode must be the only RandomCrop or CenterCrop, and only flips may "
            f"follow a padding_mode; found {steps}"
        )
    return crop.fill, crop.padding_mode
