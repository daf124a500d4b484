"""What users stored with a release opens in every later one. The files under tests/data/stored-* never change."""

import json
import shutil

import pytest

import tfrex
from tests.support import ROOT
from tfrex import Field
from tfrex.inference import infer_schema
from tfrex.records.index import manager

STORED = ROOT / "tests/data/stored-0.1"


@pytest.mark.parametrize("name", ["plain", "packed.gz"])
def test_files_and_their_portable_indexes(name, tmp_path, cache, monkeypatch):
    shutil.copytree(STORED, tmp_path / "copy")
    monkeypatch.setattr(manager, "build_index", lambda *arguments: pytest.fail("the sidecar was not used"))
    monkeypatch.setattr(
        infer_schema, "collect_block_statistics", lambda *arguments: pytest.fail("its schema was not used")
    )
    dataset = tfrex.open(tmp_path / "copy" / name)
    assert (len(dataset), dataset[-1], dataset.schema) == (5000, {"n": 4999}, {"n": Field("int64")})


def test_a_sidecar_with_a_declared_schema(tmp_path):
    shutil.copytree(ROOT / "tests/data/stored-declared-schema", tmp_path / "copy")
    assert tfrex.open(tmp_path / "copy/data").schema == {
        "boxes": Field("int64", (None, None), encoding="raw", with_shape=True),
        "flag": Field("bool", optional=True),
        "label": Field("uint8", key="class/label", labels=["cat", "dog"]),
        "time": Field("float64", encoding="raw"),
        "tokens": Field("int64", (None,)),
    }


def test_schema_json():
    assert tfrex.Schema.from_json((STORED / "schema.json").read_text()) == {
        "label": Field("uint8", default=3),
        "name": Field("bytes", default=b"\xff", key="file/name"),
        "nested": {"image": Field("uint8", (None, None, 3), encoding="image", resize=(8, 8), optional=True)},
        "steps": Field("float32", (None, 2), sequence=True, optional_steps=True),
    }


def create_stored_loader(kind):
    plain, packed = tfrex.open(STORED / "plain"), tfrex.open(STORED / "packed.gz")
    sources = {"plain": plain, "packed": packed, "split": plain.random_split([0.9, 0.1], seed=4)[1]}
    source = sources[kind] if kind in sources else tfrex.mix([plain, packed[:99]], [2, 1])
    return tfrex.Loader(source, 8, seed=5, rank=1, world_size=2)


@pytest.mark.parametrize("kind", ["plain", "packed", "split", "mix"])
def test_a_loader_state_resumes_at_the_next_batch(kind):
    saved, loader = json.loads((STORED / "loaders.json").read_text())[kind], create_stored_loader(kind)
    loader.load_state_dict(saved["state"])
    assert next(iter(loader))["n"].tolist() == saved["next"]
