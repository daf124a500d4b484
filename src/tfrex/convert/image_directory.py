"""A directory of images by class to TFRecord, and images back out to files. Their bytes never change."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from tfrex.codec.decoders import decode_block
from tfrex.columns.types import Row, Steps
from tfrex.concurrency.ordered_map import ordered_map
from tfrex.concurrency.progress import Progress
from tfrex.convert.job import ConversionJob, ConversionResult, ConvertError, format_names
from tfrex.errors import Option
from tfrex.kernels.example.decoder import discover_columns
from tfrex.kernels.example.rows import iter_stored_rows
from tfrex.records.block import Block
from tfrex.storage.files import DataFile
from tfrex.storage.signatures import IMAGE_SIGNATURES, detect_image_format
from tfrex.storage.stores import LocalStore, Store, find_store, get_store_path

_SUFFIXES = tuple(f".{suffix}" for suffix in (*IMAGE_SIGNATURES, "jpeg", "jfif", "tiff", "heif", "pgm"))
_SYSTEM_FILES = ("__MACOSX", "Thumbs.db", "desktop.ini")

_CLASS_FEATURES = ("class_name", "image/class/text", "label_name", "class", "label", "image/class/label", "image/label")
_NAME_FEATURES = ("filename", "file_name", "image/filename", "image_name", "path")
_UNSAFE = re.compile(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|\u202a-\u202e\u2066-\u2069]|^[. ]|[. ]$')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\.|$)", re.IGNORECASE)
_MAX_NAME_BYTES = 180  # In bytes, which leaves room for suffixes.
_MAX_DEPTH = 8


def is_image_name(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def iter_file_names(store: Store, root: str) -> Iterator[str]:
    """Yield the file paths relative to `root`. Locally this is lazy, with no `stat` call for each file."""
    if isinstance(store, LocalStore):
        yield from _walk_local(root, "", frozenset())
    else:
        names = (get_store_path(file).removeprefix(store.join(root, "")) for file in store.walk(root))
        yield from (name for name in names if not any(map(_is_system_file, name.split("/"))))


def _walk_local(directory: str, prefix: str, parents: frozenset[str]) -> Iterator[str]:
    if (real := os.path.realpath(directory)) in parents:  # A symbolic link cycle.
        return
    with os.scandir(directory) as entries:
        for entry in entries:
            if _is_system_file(entry.name):
                continue
            if entry.is_dir():
                yield from _walk_local(entry.path, f"{prefix}{entry.name}/", parents | {real})
            elif entry.is_file() or not os.path.exists(entry.path):  # A broken link fails when it is read.
                yield prefix + entry.name


def _is_system_file(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_FILES


def read_images(job: ConversionJob) -> ConversionResult:
    if not isinstance(job.source, str | os.PathLike):
        raise ValueError("images are read from one directory")
    store, root = find_store(job.source, job.storage_options)
    entries = sorted(iter_file_names(store, root), key=lambda name: name.split("/"))
    names = list(filter(is_image_name, entries))
    if not names:
        raise ConvertError("the directory holds no images", os.fspath(job.source))
    classes = sorted({name.split("/")[0] for name in names if "/" in name})
    labels = {name: label for label, name in enumerate(classes)}
    job.check_names(["image", "filename", "label", "class_name"])

    def load_row(name: str) -> Row:
        path = store.join(root, name)
        row: Row = {"image": store.read_bytes(path), "filename": os.fsencode(name)}
        if not detect_image_format(row["image"]):
            cause = "it is not an image, despite its suffix" if row["image"] else "it is empty"
            raise ConvertError(f"{cause}; replace or remove it", store.get_url(path))
        if "/" in name:
            row |= {"label": labels[name.split("/")[0]], "class_name": os.fsencode(name.split("/")[0])}
        return {key: value for key, value in row.items() if job.is_selected(key)}

    threads = 1 if isinstance(store, LocalStore) else max(job.threads, 8)
    with job.create_writer(len(names)) as writer, Progress("Converting", None) as progress:  # noqa: SIM117
        with closing(ordered_map(load_row, names, threads)) as rows:
            for row in rows:
                writer.write(row)
                progress.advance(len(row.get("image", b"")))
    if classes:
        job.add_note(f"labels count from 0 in this order: {format_names(classes, 10)}")
        if unlabeled_count := sum("/" not in name for name in names):
            job.add_note(f"{unlabeled_count:,} of the images lie outside the class directories, and have no label")
        if all(name.count("/") > 1 for name in names):
            job.add_note(
                "each class holds further directories; if those are the classes, convert each split on its own"
            )
    if others := [name for name in entries if not is_image_name(name)]:
        job.add_note(f"skipped files that are not images: {format_names(others, 3)}")
    return job.build_result(*writer.close())


def write_images(
    job: ConversionJob, blocks: Iterable[Block], inputs: Sequence[DataFile], label: str | None
) -> ConversionResult:
    """Write to a hidden directory, and rename it when it is complete."""
    dest = _check_dest(job, inputs)
    hidden = os.path.join(os.path.dirname(dest), f".{os.path.basename(dest)[:40]}.{uuid.uuid4().hex[:12]}")
    staged, old = f"{hidden}.tmp", f"{hidden}.old"
    os.makedirs(staged)
    try:
        directory = _ImageDirectoryWriter(job, staged, label)
        for block in blocks:
            columns = decode_block(lambda part: discover_columns(part.payloads), block).get_result()
            directory.features.update(column.key for column in columns)
            for rows in iter_stored_rows(columns, len(block)):
                for row in rows:
                    directory.add_row(row)
        directory.check_and_report()
        if os.path.exists(_check_dest(job, inputs)):
            shutil.copymode(dest, staged)
            os.rename(dest, old)
        try:
            os.rename(staged, dest)
        except BaseException:
            if os.path.exists(old):
                os.rename(old, dest)
            raise
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)
    return job.build_result([dest], directory.records - directory.skipped, directory.skipped)


def _check_dest(job: ConversionJob, inputs: Sequence[DataFile]) -> str:
    """Return the real path of `job.dest`, which may hold only images because replacing it deletes them."""
    store, path = find_store(job.dest, job.storage_options) if isinstance(job.dest, str | os.PathLike) else (None, "")
    if not isinstance(store, LocalStore):
        raise ValueError("images are written to a directory on this machine")
    dest = os.path.realpath(path)
    if not os.path.exists(dest):
        return dest
    if not os.path.isdir(dest):
        raise NotADirectoryError(errno.ENOTDIR, "the destination is a file; name a directory", path)
    if any(os.path.realpath(file.location).startswith(os.path.join(dest, "")) for file in inputs):
        raise ConvertError("the output would replace its own input; name a new directory", path)
    if os.path.join(os.path.realpath(os.getcwd()), "").startswith(os.path.join(dest, "")) or os.path.ismount(dest):
        raise ConvertError("this directory is in use and cannot be replaced; name a new directory in it", path)
    for _, _, names in os.walk(dest):
        for name in names:
            if not is_image_name(name) and name not in (".DS_Store", *_SYSTEM_FILES):
                raise ConvertError(f"the directory holds more than images, such as {name!r}; name a new one", path)
            if not job.overwrite:
                raise FileExistsError(
                    errno.EEXIST, "the output exists; pass " + Option("overwrite", True) + " to replace it", path
                )
    return dest


class _ImageDirectoryWriter:
    def __init__(self, job: ConversionJob, root: str, label: str | None):
        self._job, self._root, self._label = job, root, label
        self._classes: dict[str, str] = {}
        self._class_directories: set[str] = set()
        self._used: set[str] = set()
        self._renamed = 0
        self.features: set[str] = set()
        self.records = self.skipped = 0

    def add_row(self, row: Row) -> None:
        images = [
            (name, list(_iter_images(value))) for name, value in sorted(row.items()) if self._job.is_selected(name)
        ]
        images = [(name, entries) for name, entries in images if entries]
        self.records += 1
        if not images:
            self.skipped += 1
            return
        class_name = self._get_first_text(row, _CLASS_FEATURES if self._label is None else [self._label])
        directories = [] if class_name is None else [self._get_class_directory(class_name)]
        *parents, name = re.split(r"[/\\]", self._get_first_text(row, _NAME_FEATURES) or "")
        if parents and parents[0] == class_name:  # As `read_images` stores it.
            directories += [_to_directory_name(part) for part in parents[1:_MAX_DEPTH]]
        stem, suffix = os.path.splitext(name) if is_image_name(name) else (name, "")
        stem = _sanitize_name(stem) if stem else f"{self.records - 1:08}"
        directory = os.path.join(self._root, *directories)
        if directories and not os.path.isdir(directory):
            os.makedirs(directory)
        for feature, entries in images:
            self._used.add(feature)
            for index, (data, default_suffix) in enumerate(entries):
                parts = [
                    stem,
                    *[_sanitize_name(feature)[-12:]] * (len(images) > 1),
                    *[f"{index:04}"] * (len(entries) > 1),
                ]
                self._write_image(
                    directory, "-".join(parts), suffix if len(images) == 1 and suffix else f".{default_suffix}", data
                )

    def check_and_report(self) -> None:
        job = self._job
        job.check_names(self.features)
        if self._label is not None and self._label not in self.features:
            raise ConvertError(
                f"no record has this feature; there are {format_names(sorted(self.features), 8)}", column=self._label
            )
        if self.skipped == self.records:
            raise ConvertError("no record holds an image file, such as a JPEG or a PNG")
        if self.skipped:
            job.add_note(f"{self.skipped:,} of the {self.records:,} records hold no image")
        if self._renamed:
            job.add_note(f"{self._renamed:,} of the images had the name of an earlier one, and got a number")
        if unused := sorted(self.features - self._used - {"label"}):
            job.add_note(f"the directory does not keep {format_names(unused, 8)}")

    def _get_first_text(self, row: Row, features: Sequence[str]) -> str | None:
        for feature in features:
            if (values := row.get(feature)) is not None and len(values) == 1 and not isinstance(values, Steps):
                text = values[0].decode(errors="replace") if isinstance(values, list) else str(values[0])
                if text:
                    self._used.add(feature)
                    return text
        return None

    def _get_class_directory(self, name: str) -> str:
        """Return a unique directory name for a class, even if sanitized names collide."""
        if name not in self._classes:
            directory = _to_directory_name(name)
            while directory.casefold() in self._class_directories:
                directory += f"-{len(self._classes)}"
            self._classes[name] = directory
            self._class_directories.add(directory.casefold())
        return self._classes[name]

    def _write_image(self, directory: str, stem: str, suffix: str, data: bytes) -> None:
        while True:
            try:
                with open(os.path.join(directory, stem + suffix), "xb") as file:
                    file.write(data)
                return
            except FileExistsError:
                self._renamed += 1
                stem = f"{stem.encode()[:_MAX_NAME_BYTES].decode(errors='ignore')}-{self._renamed}"


def _iter_images(value: object) -> Iterator[tuple[bytes, str]]:
    """Yield each image in a feature or its steps, with its default suffix."""
    for item in value if isinstance(value, list) else ():
        if not isinstance(item, bytes):
            yield from _iter_images(item)
        elif suffix := detect_image_format(item):
            yield item, suffix


def _sanitize_name(name: str) -> str:
    """Return a path component that no system treats as a parent, a drive, a device or a hidden file."""
    name = _UNSAFE.sub("_", name.encode()[:_MAX_NAME_BYTES].decode(errors="ignore"))
    return f"_{name}" if not name or _WINDOWS_DEVICE.match(name) else name


def _to_directory_name(name: str) -> str:
    """Return a sanitized name that cannot collide with an image's."""
    return (safe := _sanitize_name(name)) + "_" * is_image_name(safe)
