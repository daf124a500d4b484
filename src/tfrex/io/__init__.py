"""The record functions of `tf.io`, with TensorFlow's arguments and NumPy results."""

from tfrex.errors import create_tensorflow_getattr
from tfrex.io import gfile
from tfrex.io.images import decode_image, decode_jpeg, decode_png
from tfrex.io.parsing import parse_example, parse_sequence_example, parse_single_example, parse_single_sequence_example
from tfrex.io.results import RaggedTensor, SparseTensor, Tensor
from tfrex.io.specs import FixedLenFeature, FixedLenSequenceFeature, RaggedFeature, SparseFeature, VarLenFeature
from tfrex.io.tensors import decode_raw, parse_tensor, serialize_tensor
from tfrex.io.writer import TFRecordOptions, TFRecordWriter

__all__ = [
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "RaggedFeature",
    "RaggedTensor",
    "SparseFeature",
    "SparseTensor",
    "TFRecordOptions",
    "TFRecordWriter",
    "Tensor",
    "VarLenFeature",
    "decode_image",
    "decode_jpeg",
    "decode_png",
    "decode_raw",
    "gfile",
    "parse_example",
    "parse_sequence_example",
    "parse_single_example",
    "parse_single_sequence_example",
    "parse_tensor",
    "serialize_tensor",
]
__getattr__ = create_tensorflow_getattr(__name__)
