"""Writes a small dataset, reads it back and shows it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tfrex

rng = np.random.default_rng(0)
rows = [
    {
        "label": index % 3,
        "name": f"sample {index}",
        "embedding": rng.random(4, np.float32),
        "tokens": rng.integers(99, size=index % 5),
    }
    for index in range(1000)
]

with tempfile.TemporaryDirectory() as directory:
    result = tfrex.write(Path(directory, "demo.tfrecord"), rows, shards=2)
    print(f"Wrote {result.records:,} records to", *(Path(path).name for path in result.paths))

    dataset = tfrex.open(directory)
    print("\nThe inferred schema:", *(f"{name}: {field}" for name, field in dataset.schema.items()), sep="\n  ")
    print("\nRow 7:", dataset[7])
    print("\nThe labels of a shuffled batch:", next(iter(tfrex.Loader(dataset, batch_size=8)))["label"])
    print("\n$ tfrex head -n 2", flush=True)
    subprocess.run([sys.executable, "-m", "tfrex", "head", "-n", "2", directory], check=True)
