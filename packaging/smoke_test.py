"""Smoke test of an installed tfrex: write, read, load shuffled batches and run the CLI."""

import importlib
import importlib.machinery
import importlib.metadata
import os
import pkgutil
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa

import tfrex
import tfrex.kernels

ROW_COUNT = 3000
NOT_COMPILED = {"symbols"} if os.name == "posix" else {"symbols", "random_access_reader", "range_reader"}


def check_installation() -> None:
    assert Path(tfrex.__file__).is_relative_to(sysconfig.get_path("platlib")), "this is not the installed package"
    assert tfrex.__version__ == importlib.metadata.version("tfrex")
    for module in pkgutil.walk_packages(tfrex.kernels.__path__, "tfrex.kernels."):
        if not module.ispkg and module.name.rpartition(".")[2] not in NOT_COMPILED:
            assert isinstance(importlib.import_module(module.name).__loader__, importlib.machinery.ExtensionFileLoader)
    for name in tfrex.__all__:
        getattr(tfrex, name)


def check_round_trips(directory: Path) -> None:
    labels = list(range(-5, ROW_COUNT - 5))
    table = pa.table({"label": labels, "name": [f"né {n}" for n in labels], "tokens": [[n] * (n % 4) for n in labels]})
    for compression in ("none", "gzip", "zlib"):
        tfrex.write(directory / compression / "data", table, compression=compression, shards=2)
        dataset = tfrex.open(directory / compression)
        assert dataset.to_arrow().to_pylist() == table.to_pylist()
        assert (len(dataset), dataset[-1]["label"]) == (ROW_COUNT, labels[-1])
        shuffled = [label for batch in tfrex.Loader(dataset, 64) for label in batch["label"].tolist()]
        assert shuffled != labels == sorted(shuffled)
        first = tfrex.train.Example.FromString(next(tfrex.read_records(directory / compression)))
        assert first.features.feature["label"].int64_list.value == [-5]


def check_encodings(directory: Path) -> None:
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    schema = {name: tfrex.Field("uint8", (4, 4, 3), encoding=name) for name in ("raw", "zlib", "tensor", "image")}
    tfrex.write(directory / "arrays", [dict.fromkeys(schema, pixels)], schema)
    row = tfrex.open(directory / "arrays", schema)[0]
    assert all(np.array_equal(row[name], pixels) for name in schema)


def check_command(directory: Path) -> None:
    def run_cli(*arguments: object) -> str:
        command = [shutil.which("tfrex", path=sysconfig.get_path("scripts")), *map(str, arguments)]
        return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.decode()

    (directory / "table.csv").write_text("id,word\n1,one\n2,two\n")
    run_cli("convert", directory / "table.csv", directory / "table.tfrecord")
    assert run_cli("count", directory / "table.tfrecord").split()[0] == "2"
    for command in ("head", "cat", "schema", "stats"):
        assert "word" in run_cli(command, directory / "table.tfrecord")
    run_cli("verify", directory / "table.tfrecord")


with tempfile.TemporaryDirectory() as temp_directory:
    os.environ["TFREX_CACHE"] = str(Path(temp_directory, "cache"))
    check_installation()
    for check in (check_round_trips, check_encodings, check_command):
        check(Path(temp_directory))
