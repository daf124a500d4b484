"""Trains a small model from TFRecord files, with checkpoints. A second run resumes from the last checkpoint."""

import argparse
from pathlib import Path

import numpy as np
import torch

import tfrex

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path, help="output directory for the data and the checkpoint")
parser.add_argument("--stop-after", type=int, help="steps to take before stopping")
arguments = parser.parse_args()
data_directory, checkpoint_path = arguments.directory / "data", arguments.directory / "checkpoint.pt"

if not data_directory.exists():
    x = np.random.default_rng(0).normal(size=(2048, 8)).astype(np.float32)
    tfrex.write(data_directory / "train", {"x": x, "y": x @ np.arange(8, dtype=np.float32)}, shards=4)

torch.manual_seed(0)
model = torch.nn.Linear(8, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
loader = tfrex.torch.Loader(tfrex.open(data_directory), batch_size=64, seed=0)
components = {"model": model, "optimizer": optimizer, "loader": loader}

if checkpoint_path.exists():
    for name, state in torch.load(checkpoint_path).items():
        components[name].load_state_dict(state)
    print(f"resuming at epoch {loader.epoch}, batch {loader.state_dict()['batch']}")

step_count = 0
for epoch in range(loader.epoch, 3):
    loader.set_epoch(epoch)
    for batch in loader:
        loss = torch.nn.functional.mse_loss(model(batch["x"])[:, 0], batch["y"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step_count += 1
        if step_count % 20 == 0 or step_count == arguments.stop_after:
            torch.save(
                {name: component.state_dict() for name, component in components.items()},
                checkpoint_path.with_suffix(".new"),
            )
            checkpoint_path.with_suffix(".new").replace(checkpoint_path)
        if step_count == arguments.stop_after:
            raise SystemExit

print("weights", model.weight.tolist()[0], "error", (model.weight - torch.arange(8)).abs().max().item())
