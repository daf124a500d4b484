"""Datasets that the real TFDS prepares, offline, and plain forms of values in which the two libraries can agree."""

import io

import numpy as np
from PIL import Image

from tests.support import import_optional_dependency


def load_tfds():
    tfds = import_optional_dependency("tensorflow_datasets")
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    tfds.disable_progress_bar()
    return tfds


def prepare(parent, features, splits, shards=2):
    """Gives the version's folder. Its records are in the order of the rows."""
    tfds = load_tfds()

    class Sample(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, dl_manager):
            return {name: self._generate_examples(rows) for name, rows in splits.items()}

        def _generate_examples(self, rows):
            yield from enumerate(rows)

    builder = Sample(data_dir=parent)
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False, num_shards=shards)
    )
    return builder.data_dir


def read_with_tfds(directory, split="train", **options):
    """In file order, as plain values."""
    tfds = load_tfds()
    config = tfds.ReadConfig(interleave_cycle_length=1)
    return [
        plain(row) for row in tfds.builder_from_directory(directory).as_dataset(split, read_config=config, **options)
    ]


def plain(value):
    """Dicts, lists, numbers and bytes. A sequence of dicts becomes a dict of lists."""
    if hasattr(value, "element_spec"):
        return _stacked([plain(step) for step in value], value.element_spec)
    if isinstance(value, dict):
        return {name: plain(part) for name, part in value.items()}
    if hasattr(value, "to_list"):
        return plain(value.to_list())
    if hasattr(value, "numpy"):
        return plain(value.numpy())
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.encode() if isinstance(value, str) else value


def _stacked(steps, spec):
    spec = getattr(spec, "element_spec", spec)
    return (
        {name: _stacked([step[name] for step in steps], spec[name]) for name in spec}
        if isinstance(spec, dict)
        else steps
    )


def image_file(pixels, file_format):
    Image.fromarray(pixels).save(stream := io.BytesIO(), file_format)
    return stream.getvalue()
