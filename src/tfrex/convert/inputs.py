"""Reads the files of a source as bytes or as whole lines, and the columns that their directories' names hold."""

import codecs
import io
import os
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

import numpy as np

from tfrex.convert.format_detection import read_head
from tfrex.convert.job import ConversionJob, ConvertError
from tfrex.errors import Option
from tfrex.storage.compression.content_reader import open_content
from tfrex.storage.files import CorruptStreamError, DataFile, Reader
from tfrex.storage.signatures import describe_content, is_text

PartitionValues: TypeAlias = dict[str, int | str | None]


class LineChunk(NamedTuple):
    text: str
    first_line: int


class SeekableReader(io.RawIOBase):
    """A file object over a Reader."""

    def __init__(self, reader: Reader, size: int):
        self._reader, self._size, self._position = reader, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        byte_count = self._reader.read_into(np.frombuffer(buffer, np.uint8), self._position)
        self._position += byte_count
        return byte_count


def count_lines(text: str) -> int:
    """Count the LF, CRLF and CR line ends."""
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)


def read_lines(
    file: DataFile, encoding: str, size: int, on_progress: Callable[[int], None] = lambda count: None
) -> Generator[LineChunk, None, None]:
    """Yield complete lines, about `size` bytes at a time."""
    pending: list[str] = []
    line = 1
    try:
        for text in codecs.iterdecode(_read_bytes(file, size, on_progress), encoding):
            if line == 1 and not pending:
                text = text.removeprefix("\ufeff")
                if "\0" in text[:100].partition("\n")[0]:
                    raise _build_decode_error(file, "it holds NUL bytes", line)
            if end := text.rfind("\n") + 1 or text.rfind("\r", 0, -1) + 1:
                complete_lines, pending = "".join([*pending, text[:end]]), []
                yield LineChunk(complete_lines, line)
                line += count_lines(complete_lines)
            pending.append(text[end:])
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            line += count_lines("".join(pending) + error.object[: error.start].decode(encoding, "replace"))
        raise _build_decode_error(file, f"it is not {encoding} text", line) from None
    if rest := "".join(pending):
        yield LineChunk(rest, line)


def _build_decode_error(file: DataFile, reason: str, line: int) -> ConvertError:
    head = read_head(file)
    if head.startswith(b"PK\x03\x04"):
        return ConvertError("it seems to be a workbook or zip archive; save it as CSV", file.path)
    if not is_text(head) and (description := describe_content(head)):
        return ConvertError("it seems to be " + description, file.path)
    hint = "; name the file's text encoding with " + Option("encoding") + " (such as cp1252, utf-16 or shift_jis)"
    return ConvertError(reason + hint, file.path, line)


def _read_bytes(file: DataFile, size: int, on_progress: Callable[[int], None]) -> Iterator[bytes]:
    offset = reported = 0
    buffer = np.empty(size, np.uint8)
    with open_content(file, until_corruption=True) as reader:
        try:
            while byte_count := reader.read_into(buffer, offset):
                offset += byte_count
                stored = getattr(reader, "raw_offset", offset)
                on_progress(stored - reported)
                reported = stored
                yield buffer[:byte_count].tobytes()
        except CorruptStreamError as error:
            raise ConvertError(f"the compressed file is corrupt ({error})", file.path) from None


def find_partition_values(job: ConversionJob, files: Sequence[DataFile]) -> list[PartitionValues]:
    """Return the Hive-style `name=value` directories between the source and each file."""
    if not isinstance(job.source, str | os.PathLike):
        return [{} for _ in files]
    source_parts = set(re.split(r"[/\\]", os.path.expanduser(job.source)))
    values_by_file: list[dict[str, str | None]] = []
    for file in files:
        pairs = [
            part.split("=", 1)
            for part in re.split(r"[/\\]", file.path)[:-1]
            if "=" in part[1:] and part not in source_parts
        ]
        values_by_file.append({unquote(k): None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs})
    text_keys = {
        k
        for row in values_by_file
        for k, v in row.items()
        if v is not None and not re.fullmatch(r"0|-?[1-9][0-9]{0,17}", v)
    }
    text_keys |= {name for name, field in job.declared_fields.items() if field.dtype in ("string", "bytes")}
    return [{k: v if k in text_keys or v is None else int(v) for k, v in row.items()} for row in values_by_file]
