"""TFRecord files to and from CSV, JSON Lines, Parquet and directories of images."""

from tfrex.convert.conversion import convert
from tfrex.convert.job import ConversionResult, ConvertError

__all__ = ["ConversionResult", "ConvertError", "convert"]
