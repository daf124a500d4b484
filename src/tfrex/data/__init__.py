"""`tf.data.TFRecordDataset` and its common transformations, run eagerly over `tfrex.read_records`."""

from types import SimpleNamespace

from tfrex.data.pipeline import AUTOTUNE, Pipeline, TFRecordDataset
from tfrex.errors import create_tensorflow_getattr

__all__ = ["AUTOTUNE", "Dataset", "TFRecordDataset"]

Dataset = Pipeline  # For annotations and `isinstance`.
experimental = SimpleNamespace(AUTOTUNE=AUTOTUNE)
__getattr__ = create_tensorflow_getattr(__name__)
