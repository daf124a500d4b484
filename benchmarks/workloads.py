"""The data that candidates read and write, and its cache on disk."""

import functools
import gzip
import itertools
import os
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from benchmarks import wire
from benchmarks.features import (
    Feature,
    generate_word,
    make_bytes_feature,
    make_category_feature,
    make_float_feature,
    make_integer_feature,
    make_token_feature,
    make_vector_feature,
)
from benchmarks.paths import DATA_DIRECTORY

SizeAdjuster = Callable[[int], int]


@dataclass(frozen=True)
class Workload:
    """A set of shards that repeat `distinct_count` seeded records, so that they are quick to generate.

    `build_features(adjust_size)` returns the features. `adjust_size(size)` is `size` in variant 0, and within a third
    of it in other variants, which also rename the features. Keys are sorted in variant 0, shuffled in every record in
    odd variants, and in one unsorted order in even variants.
    """

    name: str
    build_features: Callable[[SizeAdjuster], list[Feature]]
    record_count: int
    distinct_count: int
    batch_size: int = 1024
    shard_count: int = 8
    gzip: bool = False
    variant: int = 0
    columns: int | None = None
    shuffled_keys: bool = False  # Shuffle the keys of every record, in all variants.

    def scale_size(self, scale: float) -> Self:
        return replace(self, record_count=max(self.shard_count, round(self.record_count * scale)))

    @functools.cached_property
    def features(self) -> list[Feature]:
        if not self.variant:
            return self.build_features(lambda size: size)
        rng = np.random.default_rng(self.variant)
        features = self.build_features(lambda size: round(size * rng.uniform(2 / 3, 4 / 3)))
        return [replace(feature, name=f"{generate_word(rng, 1, 24)}{index}") for index, feature in enumerate(features)]

    @property
    def selected_features(self) -> list[Feature]:
        """The features in the schema: the first `columns`, or all of them."""
        return self.features[: self.columns]

    def generate_rows(self) -> list[dict[str, object]]:
        """Return every record as a dict, in the files' order."""
        rows = _generate_distinct_rows(replace(self, record_count=0))
        return list(itertools.islice(itertools.cycle(rows), self.record_count))

    @property
    def suffix(self) -> str:
        return ".tfrecord.gz" if self.gzip else ".tfrecord"

    @functools.cached_property
    def directory(self) -> Path:
        """The data directory. Its name includes a digest of the first record, so changed features get new files."""
        rng = np.random.default_rng(0)
        digest = zlib.crc32(b"".join(_encode_entries(self.features, _generate_row(self.features, rng))))
        return (
            DATA_DIRECTORY
            / f"{self.name}-v{self.variant}-{self.record_count}-{self.distinct_count}-{self.shard_count}-{digest:08x}"
        )

    @functools.cached_property
    def paths(self) -> list[str]:
        return [str(self.directory / self._get_shard_name(shard)) for shard in range(self.shard_count)]

    def prepare(self) -> None:
        """Generate the files unless they are cached."""
        if self.directory.exists():
            return
        print(f"generating {self.directory.name}", file=sys.stderr)
        DATA_DIRECTORY.mkdir(parents=True, exist_ok=True)
        staging_path = Path(tempfile.mkdtemp(dir=DATA_DIRECTORY, prefix="."))
        try:
            self.generate(staging_path)
            staging_path.rename(self.directory)
        finally:
            shutil.rmtree(staging_path, ignore_errors=True)

    def generate(self, directory: Path) -> None:
        frames = itertools.cycle(_generate_distinct_frames(replace(self, record_count=0)))
        for shard in range(self.shard_count):
            count = len(range(shard, self.record_count, self.shard_count))
            _write_shard(directory / self._get_shard_name(shard), itertools.islice(frames, count), self.gzip)

    def _get_shard_name(self, shard: int) -> str:
        return f"data-{shard:05}-of-{self.shard_count:05}{self.suffix}"


@functools.lru_cache(1)
def _generate_distinct_rows(workload: Workload) -> list[dict[str, object]]:
    rng = np.random.default_rng(workload.variant)
    return [_generate_row(workload.features, rng) for _ in range(workload.distinct_count)]


def _generate_row(features: list[Feature], rng: np.random.Generator) -> dict[str, object]:
    return {feature.name: value for feature in features if (value := feature.generate_value(rng)) is not None}


def _encode_entries(features: list[Feature], row: dict[str, object]) -> list[bytes]:
    return [wire.encode_entry(f.name, f.dtype, row[f.name]) for f in features if f.name in row]


@functools.lru_cache(1)
def _generate_distinct_frames(workload: Workload) -> list[bytes]:
    rng = np.random.default_rng(workload.variant)
    # protobuf's deterministic order puts a key after the longer keys that it is a prefix of.
    features = sorted(workload.features, key=lambda feature: feature.name.encode() + b"\xff")
    frames = []
    for row in _generate_distinct_rows(workload):
        if workload.shuffled_keys or workload.variant % 2 or (workload.variant and not frames):
            rng.shuffle(features)
        frames.append(wire.encode_frame(wire.encode_example(_encode_entries(features, row))))
    return frames


def _write_shard(path: Path, frames: Iterable[bytes], compress: bool) -> None:
    with open(path, "wb") as file:
        if compress:
            file.write(gzip.compress(b"".join(frames), compresslevel=6, mtime=0))
        else:
            file.writelines(frames)
        file.flush()
        os.fsync(file.fileno())  # Otherwise the write-back competes with the first measurements.


def _build_tiny_features(adjust_size: SizeAdjuster) -> list[Feature]:
    return [
        make_integer_feature("id", adjust_size(1_000_000)),
        make_integer_feature("label", adjust_size(10)),
        make_float_feature("score"),
        make_category_feature("tag", 50, adjust_size(8)),
    ]


def _build_tabular_features(adjust_size: SizeAdjuster) -> list[Feature]:
    return [
        *(make_float_feature(f"real_{index}") for index in range(adjust_size(16))),
        *(make_integer_feature(f"count_{index}", 10 ** (1 + index % 7)) for index in range(adjust_size(14))),
        *(
            make_category_feature(f"category_{index}", 10 + 20 * index, adjust_size(12))
            for index in range(adjust_size(10))
        ),
    ]


def _build_token_features(adjust_size: SizeAdjuster) -> list[Feature]:
    vocabulary, length = adjust_size(50_000), adjust_size(256)
    return [
        make_token_feature("input_ids", vocabulary, length, length),
        make_token_feature("target_ids", vocabulary, adjust_size(32), adjust_size(384)),
        make_integer_feature("label", 2),
    ]


def _build_embedding_features(adjust_size: SizeAdjuster) -> list[Feature]:
    return [make_integer_feature("id", 1 << 40), make_vector_feature("embedding", adjust_size(768))]


def _build_image_features(adjust_size: SizeAdjuster) -> list[Feature]:
    return [
        make_bytes_feature("image", adjust_size(60_000), adjust_size(160_000)),
        make_integer_feature("label", 1000),
        make_category_feature("synset", 1000, 9),
    ]


TINY = Workload("tiny", _build_tiny_features, record_count=1 << 20, distinct_count=1 << 15)
TABULAR = Workload("tabular", _build_tabular_features, record_count=1 << 18, distinct_count=1 << 12)
TOKENS = Workload("tokens", _build_token_features, record_count=1 << 18, distinct_count=1 << 11)
EMBEDDINGS = Workload("embeddings", _build_embedding_features, record_count=1 << 17, distinct_count=1 << 11)
IMAGES = Workload("images", _build_image_features, record_count=1 << 12, distinct_count=1 << 6, batch_size=64)
GZIP = replace(TABULAR, name="gzip", record_count=1 << 17, gzip=True)
STANDARD = (TINY, TABULAR, TOKENS, EMBEDDINGS, IMAGES, GZIP)
