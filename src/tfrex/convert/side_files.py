"""Finds the CSV, JSON Lines and Parquet files of a source among those that are side files to a TFRecord reader."""

import json
import re

import numpy as np

from tfrex.convert.job import ConversionJob, format_names
from tfrex.storage.compression.content_reader import open_content
from tfrex.storage.file_selection import Selection
from tfrex.storage.files import CorruptStreamError, DataFile

_MAX_METADATA_BYTES = 1 << 20
_JSON_KEY = re.compile(r'"((?:[^"\\]|\\.)*+)"\s*(:)?')


def find_table_files(
    job: ConversionJob, selection: Selection, source_format: str | None, formats_by_path: dict[str, str | None]
) -> list[DataFile]:
    """The side files that hold rows in `source_format`, which is None if the source has only side files.

    `formats_by_path` gives the format that each side file's suffix implies.
    """
    side_files = sorted(selection.side_files, key=lambda file: file.path)
    if source_format is None:
        source_format = next((name for name in ("parquet", "csv", "tsv") if name in formats_by_path.values()), "jsonl")
    table_files = [file for file in side_files if formats_by_path[file.path] == source_format]
    reference = min(selection.data_files, key=lambda file: file.path, default=None)
    if source_format == "jsonl":
        return _exclude_json_metadata(job, table_files, reference)
    if source_format in ("csv", "tsv") and reference is not None:
        header = _read_text(job, reference).splitlines()[:1]
        text_files = [file for file in side_files if file.path.lower().endswith((".txt", ".log"))]
        table_files += [file for file in text_files if _read_text(job, file).splitlines()[:1] == header]
    return table_files


def _exclude_json_metadata(job: ConversionJob, files: list[DataFile], reference: DataFile | None) -> list[DataFile]:
    """A `.json` file is metadata if it is a single value, unless that is a list of objects or an object like a row."""
    keys_by_path = {
        file.path: keys
        for file in files
        if file.path.lower().endswith(".json") and (keys := _read_single_value_keys(job, file)) is not None
    }
    reference = reference or next((file for file in files if file.path not in keys_by_path), None)
    if reference is None or not keys_by_path:
        return files
    row_keys = _find_keys(_read_text(job, reference))
    metadata_paths = {path for path, keys in keys_by_path.items() if 2 * len(keys & row_keys) < max(len(keys), 1)}
    if metadata_paths:
        job.add_note(
            f"skipped JSON files whose keys differ from {reference.path}: {format_names(sorted(metadata_paths), 3)}"
        )
    return [file for file in files if file.path not in metadata_paths]


def _read_single_value_keys(job: ConversionJob, file: DataFile) -> set[str] | None:
    """The keys in a file that is one JSON value, or None if it holds a sequence of rows."""
    if (file.size or 0) > _MAX_METADATA_BYTES:
        return None
    try:
        value = json.loads(text := _read_text(job, file))
    except (ValueError, RecursionError):  # Several lines, or an error that the JSON Lines reader will locate.
        return None
    return None if isinstance(value, list) and all(isinstance(row, dict) for row in value) else _find_keys(text)


def _find_keys(text: str) -> set[str]:
    return {key for key, colon in _JSON_KEY.findall(text) if colon}


def _read_text(job: ConversionJob, file: DataFile) -> str:
    """Up to `_MAX_METADATA_BYTES` from the start of the file."""
    buffer = np.empty(_MAX_METADATA_BYTES, np.uint8)
    try:
        with open_content(file) as reader:
            head = buffer[: reader.read_into(buffer, 0)].tobytes()
    except CorruptStreamError:
        return ""
    return head.decode(job.encoding, "replace").removeprefix("\ufeff")
