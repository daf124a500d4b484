"""With the real PyTorch and Grain."""

import json
import subprocess
import sys

import numpy as np
import pytest

import tfrex
from tests.support import ROOT, import_optional_dependency, run_python

pytestmark = pytest.mark.partner

RANK = """
import json, os, sys
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
import torch, tfrex.torch
torch.distributed.init_process_group("gloo", f"file://{sys.argv[2]}", rank=int(sys.argv[3]), world_size=2)
rows, total = [], 0
for batch in tfrex.torch.Loader(tfrex.open(sys.argv[1], columns=["n"]), batch_size=10):
    rows += batch["n"].tolist()
    torch.distributed.all_reduce(part := batch["n"].sum())  # Hangs unless the ranks have equal counts.
    total += int(part)
torch.distributed.destroy_process_group()
print(json.dumps([rows, total]))
"""


@pytest.fixture
def path(tmp_path):
    rows = [
        {"n": n, "x": [n, 0.5], "w": 0.5, "ids": [1] * (n % 3 + 1), "text": "a", "rare": n or None} for n in range(101)
    ]
    tfrex.write(tmp_path / "data", rows, shards=3)
    return tmp_path / "data"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_dataset_in_torchs_data_loader(path, method):
    torch = import_optional_dependency("torch")
    ds = tfrex.open(path, columns=["n", "x", "w"])
    assert ds[0]["n"] == 0
    batches = list(torch.utils.data.DataLoader(ds, 16, shuffle=True, num_workers=2, multiprocessing_context=method))
    assert sorted(torch.cat([batch["n"] for batch in batches]).tolist()) == list(range(101))
    assert (batches[0]["x"].shape, batches[0]["w"].dtype) == ((16, 2), torch.float32)


def test_the_torch_loader_gives_tensors_or_says_how(path):
    torch = import_optional_dependency("torch")
    loader = tfrex.torch.Loader(tfrex.open(path), 4, False, pad={"ids": 0, "rare": -1}, keep=["text"], pin_memory=True)
    batch = next(iter(loader))
    assert (batch["ids"].shape, batch["rare"].tolist(), batch["text"]) == ((4, 3), [-1, 1, 2, 3], ["a"] * 4)
    assert torch.equal(batch["x"][:, 0], torch.arange(4.0))
    for name, hint in [("ids", "pad="), ("text", "columns="), ("rare", "default")]:
        with pytest.raises(tfrex.SchemaError, match=f"'{name}'.*no tensor form.*{hint}"):
            next(iter(tfrex.torch.Loader(tfrex.open(path, columns=[name]))))


def test_two_processes_under_torch_distributed(path, tmp_path):
    import_optional_dependency("torch")
    commands = [[sys.executable, "-c", RANK, path, tmp_path / ".meeting", str(rank)] for rank in range(2)]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    try:
        (first, total), (second, _) = (json.loads(process.communicate(timeout=180)[0]) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert (sorted(first + second), total) == (list(range(101)), sum(range(101)))


def test_a_dataset_as_a_grain_source(path):
    grain = import_optional_dependency("grain")
    batches = grain.MapDataset.source(tfrex.open(path, columns=["n"])).shuffle(seed=0).to_iter_dataset().batch(10)
    assert sorted(np.concatenate([batch["n"] for batch in batches]).tolist()) == list(range(101))

    def start():
        sampler = grain.samplers.IndexSampler(101, shuffle=True, num_epochs=1, seed=0)
        return iter(grain.DataLoader(data_source=tfrex.open(path, columns=["n"]), sampler=sampler))

    first, second = start(), start()
    next(first)
    second.set_state(first.get_state())
    assert list(second) == list(first)


def test_training_resumes_to_the_same_weights(tmp_path):
    import_optional_dependency("torch")
    script = (ROOT / "examples/train_torch.py").read_text()
    whole = run_python(script, tmp_path / "whole").splitlines()
    run_python(script, tmp_path / "parts", "--stop-after", 47)
    resumed = run_python(script, tmp_path / "parts").splitlines()
    assert resumed[0] == "resuming at epoch 1, batch 15"
    assert resumed[-1] == whole[-1] and float(whole[-1].split()[-1]) < 0.01
