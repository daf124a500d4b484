"""Transforms for a Loader's `image_transforms`, with the names, arguments and distributions of torchvision."""

from tfrex.errors import create_tensorflow_getattr
from tfrex.image.boxes import transform_boxes
from tfrex.image.transforms import (
    CenterCrop,
    Normalize,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
    SaveGeometry,
    ToChannelsFirst,
)
from tfrex.io.images import decode_image, decode_jpeg, decode_png

__all__ = [
    "CenterCrop",
    "Normalize",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
    "SaveGeometry",
    "ToChannelsFirst",
    "decode_image",
    "decode_jpeg",
    "decode_png",
    "transform_boxes",
]
__getattr__ = create_tensorflow_getattr(__name__)
