"""Maps bounding boxes through the crop and flip that `SaveGeometry` adds to a batch."""

from collections.abc import Mapping

import numpy as np

from tfrex.columns.types import Array, Ragged


def transform_boxes(
    boxes: Array | Ragged, geometry: Mapping[str, Array], *, format: str = "xyxy", normalized: bool = False
) -> Array | Ragged:
    """Return float32 boxes in the coordinates of the transformed images. A box outside the crop gets an area of 0.

    `boxes` is a Ragged, or an array of shape (rows, ..., 4). `format` is "xyxy", "yxyx" or "xywh". With `normalized`,
    the coordinates of the argument and of the result are fractions of the image's size.
    """
    if format not in ("xyxy", "yxyx", "xywh"):
        raise ValueError(f'format must be "xyxy", "yxyx" or "xywh", found {format!r}')
    if len(boxes) != len(geometry["crop"]):
        raise ValueError(f"expected boxes for {len(geometry['crop'])} rows, found {len(boxes)}")
    if isinstance(boxes, Ragged):
        boxes = boxes[:]
        repeated = {name: np.asarray(part).repeat(boxes.lengths, axis=0) for name, part in geometry.items()}
        values = transform_boxes(boxes.values, repeated, format=format, normalized=normalized)
        return Ragged(values, boxes.offsets, boxes.missing)
    array = np.asarray(boxes, np.float64)
    if array.ndim < 2 or array.shape[-1] != 4:
        raise ValueError(f"expected boxes of shape (rows, ..., 4), found {array.shape}; declare the shape (None, 4)")

    def get_pairs(name: str, columns: list[int]) -> Array:
        return np.asarray(geometry[name])[:, columns].reshape(len(array), *[1] * (array.ndim - 1), 2)

    axis_order = slice(None, None, 1 if format == "yxyx" else -1)
    corners = array.reshape(*array.shape[:-1], 2, 2)[..., axis_order]
    if format == "xywh":
        corners = corners.cumsum(axis=-2)
    if normalized:
        corners = corners * get_pairs("source_size", [0, 1])
    corners = np.clip((corners - get_pairs("crop", [0, 1])) / get_pairs("crop", [2, 3]), 0, 1)
    is_flipped = np.asarray(geometry["is_flipped"]).reshape(-1, *[1] * (array.ndim - 1))
    corners[..., 1] = np.where(is_flipped, 1 - corners[..., ::-1, 1], corners[..., 1])
    if not normalized:
        corners *= get_pairs("output_size", [0, 1])
    if format == "xywh":
        corners[..., 1, :] -= corners[..., 0, :]
    return corners[..., axis_order].reshape(array.shape).astype(np.float32)
