"""Decodes the blocks of one Dataset together with a Loader's `image_transforms`."""

from tfrex.codec.decoders import Decoder, ExampleDecoder
from tfrex.columns.types import Array
from tfrex.image.stage import ImageStage
from tfrex.records.block import Block
from tfrex.schema.field import Field


class ImageDecoder:
    def __init__(self, decoder: Decoder, stage: ImageStage):
        self._stage, self._groups = stage, stage.create_targets(decoder.schema)
        outputs = {target.name: target.output for targets in self._groups for target in targets}
        self.schema = decoder.schema.map(lambda name, field: outputs.get(name, field))
        self.row_bytes = ExampleDecoder(self.schema).row_bytes
        self._decoder = decoder.with_schema(
            decoder.schema.map(lambda name, field: field.as_stored() if name in outputs and _is_file(field) else field)
        )

    def to_seeded_batch(self, block: Block, seeds: Array) -> object:
        batch = self._decoder.to_seeded_batch(block, seeds)
        return self._stage.transform_batch(batch, self._groups, seeds, self._decoder.max_bytes)


def _is_file(field: Field) -> bool:
    """Whether each value of `field` is one image file. Defaults and animations are decoded before the transforms."""
    return field.encoding == "image" and field.default is None and len(field.shape) < 4
