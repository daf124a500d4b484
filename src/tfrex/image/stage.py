"""Applies a Loader's `image_transforms` to batches."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tfrex.codec.encodings.images import EncodedImages, ImageSource, PixelImages, to_image_column
from tfrex.codec.encodings.resize import fill_padding
from tfrex.columns.coercion import ValueConversionError, to_typed_array
from tfrex.columns.types import Array, Ragged, is_masked
from tfrex.errors import RowError, SchemaError
from tfrex.image.columns import flatten_images
from tfrex.image.pipeline import Pipeline
from tfrex.image.transforms import Transform
from tfrex.kernels.common.spans import Spans
from tfrex.records.permutation import derive_key, hash_integers
from tfrex.schema.field import Field
from tfrex.schema.schema import Schema, suggest_name

ImageTransforms: TypeAlias = Mapping[str | tuple[str, ...], Transform | Sequence[Transform]]


class PixelFormat(NamedTuple):
    """The last step for one field: float32 `pixels * scale + offset` if `scale` is set, and then the layout."""

    scale: Array | None
    offset: Array | None
    is_channels_first: bool
    has_channels: bool

    def convert_column(self, column: Any) -> Any:
        if isinstance(column, Ragged):
            return Ragged(self.convert_column(column.values), column.offsets, column.missing)
        if isinstance(column, list):
            return [None if pixels is None else self.convert_column(pixels) for pixels in column]
        if is_masked(column):
            mask = np.ma.getmaskarray(column)
            mask = np.moveaxis(mask, -1, -3) if self.is_channels_first else mask
            return np.ma.MaskedArray(self.convert_column(column.data), mask)
        pixels = np.moveaxis(column, -1, -3) if self.is_channels_first else column
        if self.scale is None or self.offset is None:
            return np.ascontiguousarray(pixels)
        if self.is_channels_first:
            scale, offset = self.scale[:, None, None], self.offset[:, None, None]
        else:  # Coefficients for a whole row let NumPy run its inner loop over the row, not over one pixel.
            row_shape = pixels.shape[-1 - self.has_channels :]
            scale, offset = (np.broadcast_to(part, row_shape).copy() for part in (self.scale, self.offset))
        output = np.multiply(pixels, scale, out=np.empty(pixels.shape, np.float32))
        return np.add(output, offset, out=output)


class Target(NamedTuple):
    """A transformed field. `output` describes its values before the PixelFormat, and `fill` its padding."""

    name: str
    field: Field
    output: Field
    interpolation: str
    fill: Array
    padding_mode: str


class ImageStage:
    """`transform_batch` applies the geometry while decoding, and `finish_batch` applies `formats`."""

    def __init__(self, schema: Schema, image_transforms: ImageTransforms):
        if not isinstance(image_transforms, Mapping):
            found = type(image_transforms).__name__
            raise TypeError(f'image_transforms must be a dict such as {{"image": [Resize(256)]}}, found {found}')
        self._groups = [
            ((names,) if isinstance(names, str) else tuple(names), Pipeline(transforms))
            for names, transforms in image_transforms.items()
        ]
        self.field_names = [name for names, _ in self._groups for name in names]
        geometry_names = [pipeline.geometry_name for _, pipeline in self._groups if pipeline.geometry_name is not None]
        all_names = self.field_names + geometry_names
        if len(set(all_names)) < len(all_names) or not all(names for names, _ in self._groups):
            raise ValueError(f"image_transforms needs distinct field and SaveGeometry names, found {all_names}")
        self.formats: dict[str, PixelFormat] = {}
        for targets, (_, pipeline) in zip(self.create_targets(schema), self._groups, strict=True):
            if pipeline.geometry_name in schema:
                raise ValueError(f"SaveGeometry({pipeline.geometry_name!r}) would replace a field; pass another name")
            self.formats |= _create_formats(targets, pipeline)

    def create_targets(self, schema: Schema) -> list[list[Target]]:
        """Return the targets of each entry of `image_transforms`. The datasets of a mix differ in their fields."""
        fields = schema.leaves()
        return [[_create_target(name, fields, pipeline) for name in names] for names, pipeline in self._groups]

    def transform_batch(self, batch: Any, groups: list[list[Target]], seeds: Array, max_bytes: int) -> Any:
        """Replace the columns of `groups`, which hold image files or pixels. Raises RowError."""
        for targets, (names, pipeline) in zip(groups, self._groups, strict=True):
            row_seeds = hash_integers(seeds, derive_key("image group", names[0]))
            row_sizes = np.zeros((len(seeds), 2), np.int64)
            for target in targets:
                parent, key = _find_column(batch, target.name)
                column = flatten_images(parent[key], target.field, len(seeds))
                try:
                    images = _open_images(target.field, column.items, max_bytes)
                    sizes = images.shapes[:, :2]
                    value_sizes = np.broadcast_to(target.field.resize or sizes, sizes.shape)
                    if len(targets) > 1:
                        _check_equal_sizes(value_sizes, column.rows, row_sizes, names)
                    geometry = pipeline.compose_geometry(value_sizes, row_seeds[column.rows])
                    axes = geometry.to_axes() * sizes[..., None] / value_sizes[..., None]
                    parent[key] = column.rebuild(self.render_images(target, images, axes, geometry.sizes))
                except ValueConversionError as error:
                    row = int(column.rows[error.position])
                    raise RowError(row, str(error), target.field.get_key(target.name)) from None
                if pipeline.geometry_name is not None and target is targets[0]:
                    batch[pipeline.geometry_name] = _describe_rows(axes, sizes, geometry.sizes, column.rows, len(seeds))
        return batch

    def render_images(self, target: Target, images: ImageSource, axes: Array, sizes: Array) -> Any:
        """Return a column with a row for each image. Raises ValueConversionError with the image's index."""
        outputs = images.resample(axes, sizes, target.interpolation, target.output)
        if target.fill.any() or target.padding_mode != "constant":
            fill_padding(outputs, axes, target.padding_mode, target.fill)
        return to_image_column(outputs, target.output.shape[-3:])

    def finish_batch(self, batch: Any) -> Any:
        for name, pixel_format in self.formats.items():
            parent, key = _find_column(batch, name)
            parent[key] = pixel_format.convert_column(parent[key])
        return batch


def _create_target(name: str, fields: dict[str, Field], pipeline: Pipeline) -> Target:
    if (field := fields.get(name)) is None:
        raise SchemaError(f"image_transforms names no field{suggest_name(name, fields)}", feature=name)
    shape = field.value_shape
    if field.numpy_dtype.kind not in "biuf" or not 2 <= len(shape) <= (3 if None in shape else 4) or 0 in shape:
        hint = 'declare it in overrides= as Field("uint8", (None, None, 3), encoding="image")'
        raise SchemaError(f"image_transforms needs a field of images, found {field!r}; {hint}", feature=name)
    frames, (height, width, *channels) = shape[:-3], shape[-3:]
    size = pipeline.get_output_size((height, width))
    output = Field(
        field.dtype,
        (*frames, *((None, None) if None in size else size), *channels),
        encoding="tensor",
        optional=field.optional and field.default is None,
        sequence=field.sequence,
        outer=field.outer,
        optional_steps=field.optional_steps and field.default is None,
    )
    value = pipeline.fill.get(name, 0) if isinstance(pipeline.fill, Mapping) else pipeline.fill
    try:
        fill = np.broadcast_to(field.cast(to_typed_array(value)), (channels and channels[0]) or 1)
    except ValueError:
        reason = f"fill={value!r} does not fit {field!r}; pass a number, one for each channel, or a dict by field name"
        raise SchemaError(reason, feature=name) from None
    return Target(name, field, output, field.get_interpolation(pipeline.interpolation), fill, pipeline.padding_mode)


def _create_formats(targets: list[Target], pipeline: Pipeline) -> dict[str, PixelFormat]:
    """Masks, which are the fields with nearest interpolation, are not normalized."""
    names = [target.name for target in targets]
    if isinstance(pipeline.fill, Mapping) and not set(pipeline.fill) <= set(names):
        raise ValueError(f"the keys of fill must be among {names}, found {list(pipeline.fill)}")
    formats = {}
    for name, field, *_ in targets:
        has_channels, scale, offset = len(field.shape) > 2, None, None
        if pipeline.normalize is not None and (field.get_interpolation() != "nearest" or len(targets) == 1):
            scale, offset = pipeline.normalize.get_coefficients(field.dtype, field.shape[-1] if has_channels else 1)
        if scale is not None or (pipeline.is_channels_first and has_channels):
            formats[name] = PixelFormat(scale, offset, pipeline.is_channels_first and has_channels, has_channels)
    return formats


def _find_column(batch: dict[str, Any], name: str) -> tuple[dict[str, Any], str]:
    """Return the dict that holds the field of the full name `name`, and its key. A key may itself contain "/"."""
    if name not in batch:
        for key, part in batch.items():
            if isinstance(part, dict) and name.startswith(f"{key}/"):
                parent, inner_key = _find_column(part, name[len(key) + 1 :])
                if inner_key in parent:
                    return parent, inner_key
    return batch, name


def _open_images(field: Field, items: Array | list[Array], max_bytes: int) -> ImageSource:
    if isinstance(items, np.ndarray) and items.dtype == object:
        return EncodedImages(field, Spans.of(items), max_bytes)
    return PixelImages(field, items, max_bytes)


def _check_equal_sizes(sizes: Array, rows: Array, row_sizes: Array, names: tuple[str, ...]) -> None:
    """`row_sizes` has the size of an earlier image of each row, or zeros, and is updated."""
    row_sizes[rows] = np.where(row_sizes[rows], row_sizes[rows], sizes)
    if (is_different := (row_sizes[rows] != sizes).any(axis=1)).any():
        index = int(is_different.argmax())
        found = f"{tuple(row_sizes[rows[index]].tolist())} and {tuple(sizes[index].tolist())}"
        reason = f"the fields {names} share one draw, so their images need one size; found {found}"
        raise ValueConversionError(f"{reason}. Give them equal resize=, or separate entries", index)


def _describe_rows(axes: Array, source_sizes: Array, sizes: Array, rows: Array, row_count: int) -> dict[str, Array]:
    """Return the result of SaveGeometry, from the first image of each row. A row without one has zeros."""
    starts, stops = axes[..., 0], axes[..., 1]
    parts = {
        "crop": np.hstack([np.minimum(starts, stops), np.abs(stops - starts)]).astype(np.float32),
        "is_flipped": stops[:, 1] < starts[:, 1],
        "source_size": source_sizes,
        "output_size": sizes,
    }
    present_rows, first_indices = np.unique(rows, return_index=True)
    described = {name: np.zeros((row_count, *part.shape[1:]), part.dtype) for name, part in parts.items()}
    for name, part in parts.items():
        described[name][present_rows] = part[first_indices]
    return described
