"""Feature declarations, with seeded generators for their values."""

import string
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Feature:
    """One feature. `generate_value` returns one record's value: a Python scalar, text, bytes or a 1-D array."""

    name: str
    dtype: str  # "int64", "float32", "string" or "bytes"
    generate_value: Callable[[np.random.Generator], object]
    shape: tuple[int | None, ...] = ()
    optional: bool = False  # If true, `generate_value` returns None for a missing value.


def make_optional(feature: Feature, probability: float) -> Feature:
    return replace(
        feature,
        generate_value=lambda rng: feature.generate_value(rng) if rng.random() < probability else None,
        optional=True,
    )


def make_integer_feature(name: str, high: int, low: int = 0) -> Feature:
    return Feature(name, "int64", lambda rng: int(rng.integers(low, high)))


def make_float_feature(name: str) -> Feature:
    return Feature(name, "float32", lambda rng: rng.standard_normal(dtype=np.float32))


def make_category_feature(name: str, count: int, max_length: int) -> Feature:
    """Return a string feature with `count` distinct values of at most `max_length` characters."""
    words = [generate_word(np.random.default_rng([count, index]), 2, max_length) for index in range(count)]
    return Feature(name, "string", lambda rng: words[rng.integers(count)])


def make_token_feature(name: str, vocabulary_size: int, min_length: int, max_length: int) -> Feature:
    """Return a list feature of log-uniform ids, which mixes varints of one, two and three bytes."""

    def generate_value(rng: np.random.Generator) -> np.ndarray:
        return (vocabulary_size ** rng.random(rng.integers(min_length, max_length + 1))).astype(np.int64)

    return Feature(name, "int64", generate_value, (max_length if min_length == max_length else None,))


def make_vector_feature(name: str, size: int) -> Feature:
    return Feature(name, "float32", lambda rng: rng.standard_normal(size, dtype=np.float32), (size,))


def make_bytes_feature(name: str, min_bytes: int, max_bytes: int) -> Feature:
    """Return a feature of incompressible bytes, like an encoded image."""
    return Feature(name, "bytes", lambda rng: rng.bytes(rng.integers(min_bytes, max_bytes + 1)))


def generate_word(rng: np.random.Generator, min_length: int, max_length: int) -> str:
    return "".join(rng.choice(list(string.ascii_lowercase), rng.integers(min_length, max_length + 1)))
