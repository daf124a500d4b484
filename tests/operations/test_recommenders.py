"""Vocabularies and jagged tensors."""

import numpy as np
import pyarrow as pa
import pytest

import tfrex
from tests.support import import_optional_dependency
from tfrex import Ragged, Vocabulary


def test_lookup_agrees_with_dict():
    tokens = [f"é{i}" for i in range(3000)] + ["", "a\0"]
    values = [*tokens[::-1], "a", "é3000"]
    ids = {token: index for index, token in enumerate(tokens)}
    assert Vocabulary(tokens).lookup(values).tolist() == [ids.get(value, len(tokens)) for value in values]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (np.array([["b", "x"], ["a", "a"]]), [[1, 2], [0, 0]]),
        (Ragged(np.array([b"b", b"a"], object), [0, 0, 0, 2], [False, True, False]), [[], None, [1, 0]]),
        (np.ma.MaskedArray(["a", "b"], [True, False], object), [None, 1]),
        (pa.array(["x", "b", None])[1:], [1, None]),
        ([], []),
    ],
)
def test_lookup_keeps_structure(column, expected):
    assert Vocabulary(["a", "b"]).lookup(column).tolist() == expected


def test_bucket_is_masked_crc32c():
    checksum = 0xE3069283  # The standard check value of CRC-32C.
    masked = ((checksum >> 15 | checksum << 17) + 0xA282EAD8) % (1 << 32)
    assert Vocabulary(["a"], num_oov_buckets=1000).lookup(["123456789"]).tolist() == [1 + masked % 1000]


def test_unknown_token_without_buckets_is_an_error():
    with pytest.raises(KeyError, match="zebra"):
        Vocabulary(["a"], num_oov_buckets=0).lookup(["a", "zebra"])


def test_duplicate_token_is_refused():
    with pytest.raises(ValueError, match="more than once"):
        Vocabulary(["a", "b", "a"])


@pytest.mark.partner
def test_jagged_tensors_feed_embedding_bag(tmp_path):
    torch = import_optional_dependency("torch")
    rows = [list(range(i % 4)) for i in range(1, 20)]
    tfrex.write(tmp_path / "items.tfrecord", [{"items": row} for row in rows])
    loader = tfrex.torch.Loader(tfrex.open(tmp_path / "items.tfrecord"), 3, shuffle=False, ragged="jagged")
    bag = torch.nn.EmbeddingBag.from_pretrained(torch.arange(4.0)[:, None], mode="sum", include_last_offset=True)
    sums = torch.cat([bag(batch["items"].values(), batch["items"].offsets()) for batch in loader])
    assert sums.ravel().tolist() == [sum(row) for row in rows]
