"""Detects the format of a source or a destination."""

import os
import re
from itertools import islice

import numpy as np

from tfrex.convert.image_directory import is_image_name, iter_file_names
from tfrex.convert.job import ConversionJob, ConvertError, Dest
from tfrex.convert.side_files import find_table_files
from tfrex.kernels.framing import frames
from tfrex.storage.compression.content_reader import open_content
from tfrex.storage.file_selection import Selection
from tfrex.storage.files import HEAD_SIZE, CorruptStreamError, DataFile, StreamFile
from tfrex.storage.signatures import is_text
from tfrex.storage.source_resolution import expand_globs, find_files
from tfrex.storage.stores import find_store
from tfrex.tfds import find_dataset_directory

FORMATS = ("tfrecord", "csv", "tsv", "jsonl", "parquet", "images")

_SUFFIXES = {
    "csv": "csv",
    "tsv": "tsv",
    "tab": "tsv",
    "parquet": "parquet",
    "pq": "parquet",
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("tfrecord", "tfrecords", "tfrec", "tfr", "record"), "tfrecord"),
}
_UNSUPPORTED_SUFFIX = re.compile("xlsx?|ods|arrow|feather|avro|orc|np[yz]|h5|zip|tar|zst|bz2|xz")
_COMPRESSION_OR_SHARD_SUFFIX = re.compile(r"(\.(gz|gzip|zlib|zz)|-\d+-of-\d+|@\d+)+$")
_MAX_SAMPLED_NAMES = 1000


def detect_dest_format(dest: Dest, explicit_format: str | None) -> str:
    if explicit_format is not None or not isinstance(dest, str | os.PathLike):
        return _validate_format(explicit_format or "tfrecord")
    if (name := os.fspath(dest)).endswith(("/", os.sep)):
        return "images"
    if _UNSUPPORTED_SUFFIX.fullmatch(_get_suffix(name)):
        raise ValueError(
            f"there is no .{_get_suffix(name)} output; end the name in .csv, .jsonl, .parquet or .tfrecord"
        )
    return _SUFFIXES.get(_get_suffix(name), "tfrecord")


def detect_source_format(
    job: ConversionJob, explicit_format: str | None, output_format: str, partial: bool, split: str | None
) -> tuple[str, list[DataFile]]:
    """Return the format, and the files unless they are images."""
    source = expand_globs(job.source, job.storage_options)
    if (
        explicit_format in (None, "tfrecord")
        and (directory := find_dataset_directory(source, job.storage_options)) is not None
    ):
        return "tfrecord", find_files(directory.location, True, job.storage_options)
    if explicit_format == "images" or (
        explicit_format is None and output_format == "tfrecord" and split is None and _is_image_directory(job)
    ):
        return "images", []

    def choose_files(selection: Selection) -> list[DataFile]:
        if output_format != "tfrecord" or not selection.side_files:
            return selection.data_files
        first_file = min(selection.data_files, key=lambda file: file.path, default=None)
        source_format = explicit_format or (None if first_file is None else _detect_format(first_file, output_format))
        formats_by_path = {file.path: _SUFFIXES.get(_get_suffix(file.path)) for file in selection.side_files}
        return selection.data_files + find_table_files(job, selection, source_format, formats_by_path)

    files = find_files(source, partial, job.storage_options, choose_files)
    if (
        output_format != "jsonl" or job.shards or job.declared_fields
    ):  # These need two passes, or the end of the file first.
        for file in files:
            if isinstance(file, StreamFile):
                file.spool()
    if explicit_format is not None:
        return _validate_format(explicit_format), files
    by_name = {_SUFFIXES.get(_get_suffix(file.path)): file for file in reversed(files)}
    files_by_format = {_detect_format(file, output_format): file for file in by_name.values()}
    if len(files_by_format) > 1:
        examples = " and ".join(f"{name} ({file.path})" for name, file in sorted(files_by_format.items())[:2])
        raise ConvertError(f"the source mixes {examples}; choose its files with a pattern, such as 'data/*.csv'")
    return next(iter(files_by_format)), files


def read_head(file: DataFile) -> bytes:
    """Return the first uncompressed bytes."""
    head = np.empty(HEAD_SIZE, np.uint8)
    try:
        with open_content(file) as reader:
            return head[: reader.read_into(head, 0)].tobytes()
    except CorruptStreamError:
        return b""  # The reader will say what is wrong.


def _validate_format(name: str) -> str:
    if name not in FORMATS:
        raise ValueError(f"the format must be one of {', '.join(FORMATS)}; found {name!r}")
    return name


def _get_suffix(path: str) -> str:
    return os.path.splitext(_COMPRESSION_OR_SHARD_SUFFIX.sub("", path.lower()))[1].removeprefix(".")


def _detect_format(file: DataFile, output_format: str) -> str:
    """Detect TFRecord by content under any name, and other formats by suffix if it is known."""
    by_name = _SUFFIXES.get(_get_suffix(file.path))
    if by_name == "tfrecord" or frames.read_payload_length(read_head(file)) is not None:
        return "tfrecord"
    return by_name or _detect_by_content(file, output_format)


def _detect_by_content(file: DataFile, output_format: str) -> str:
    if _UNSUPPORTED_SUFFIX.fullmatch(suffix := _get_suffix(file.path)) and suffix not in ("zst", "bz2"):
        raise ConvertError("this format cannot be read; save it as plain CSV, JSON Lines or Parquet first", file.path)
    if output_format != "tfrecord":
        return "tfrecord"
    if (head := read_head(file)).startswith(b"PAR1"):
        return "parquet"
    if not head or re.match(rb'(\xef\xbb\xbf)?[\s\[]*\{\s*["}]', head):
        return "jsonl"
    return "csv" if is_text(head) or head.decode("latin-1").split("\n")[0].strip().isprintable() else "tfrecord"


def _is_image_directory(job: ConversionJob) -> bool:
    """Compare the counts of images and data files, since either often accompanies the other."""
    if not isinstance(job.source, str | os.PathLike):
        return False
    store, root = find_store(job.source, job.storage_options)
    if not store.is_directory(root):
        return False
    names = list(islice(iter_file_names(store, root), _MAX_SAMPLED_NAMES))
    return sum(map(is_image_name, names)) > sum(
        _SUFFIXES.get(_get_suffix(n)) is not None and not n.endswith(".json") for n in names
    )
