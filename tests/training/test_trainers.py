"""The PyTorch Loader under the real Lightning, Accelerate and Hugging Face Trainer, in one process and in two."""

import json
import os
import subprocess
import sys
from collections import Counter
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

import tfrex
from tests.support import import_optional_dependency

pytestmark = pytest.mark.partner

EPOCH_COUNT, BATCHES_PER_EPOCH, VALIDATION_ROW_COUNT = 3, 3, 13
TRAIN_ROW_COUNTS = {1: 11, 2: 21}  # By world size: three batches of at most four rows, and unequal last batches.
SCENARIOS = [
    "lightning",
    "lightning_max_steps",
    "lightning_epoch_end",
    "lightning_mid_epoch_validation",
    "accelerate_state",
    "accelerate_set_epoch",
    "accelerate_skip",
    "accelerate_skip_in_saved_epoch",
    "transformers",
    "transformers_prepared",
    "transformers_accumulation",
]


@pytest.fixture(scope="module", params=[1, 2], ids=["one_process", "two_processes"])
def ranks(request, tmp_path_factory):
    """The results of trainer_scenarios.py, for each rank."""
    for name in ("lightning", "accelerate", "transformers"):
        import_optional_dependency(name)
    world_size, directory = request.param, tmp_path_factory.mktemp("trainers")
    for name, row_count in [("train", TRAIN_ROW_COUNTS[world_size]), ("validation", VALIDATION_ROW_COUNT)]:
        tfrex.write(directory / name, {"ids": np.arange(row_count), "labels": np.ones(row_count, np.float32)})
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name("trainer_scenarios.py"), directory]
    processes, log_path = [], directory / "log"
    with log_path.open("w") as log:
        for rank in range(world_size):
            if world_size > 1:
                environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}
                environment |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
            processes.append(subprocess.Popen(command, env=environment, cwd=directory, stdout=log, stderr=log))
    try:
        for process in processes:
            assert process.wait(timeout=600) == 0, log_path.read_text()[-5000:]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((directory / f"rank{rank}.json").read_text()) for rank in range(world_size)]


def split_epochs(batches):
    """Return the row ids of each epoch."""
    length = len(batches) // EPOCH_COUNT
    return [list(chain(*batches[epoch * length : (epoch + 1) * length])) for epoch in range(EPOCH_COUNT)]


def merge_ranks(ranks, scenario, stage):
    """Return the sorted row ids of each epoch, over all ranks."""
    epochs_by_rank = [split_epochs(results[scenario][stage]) for results in ranks]
    return [sorted(chain(*shares)) for shares in zip(*epochs_by_rank, strict=True)]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_each_epoch_trains_on_each_row_once(ranks, scenario):
    assert merge_ranks(ranks, scenario, "train") == [list(range(TRAIN_ROW_COUNTS[len(ranks)]))] * EPOCH_COUNT


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_epochs_differ(ranks, scenario):
    for results in ranks:
        assert len(set(map(tuple, split_epochs(results[scenario]["train"])))) == EPOCH_COUNT


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_resumed_run_trains_on_the_batches_of_an_uninterrupted_run(ranks, scenario):
    for results in ranks:
        batches, resumed = results[scenario]["train"], results[scenario]["resumed"]
        batch_counts = {step: int(step) for step in resumed}
        if scenario == "transformers_accumulation":  # An epoch has a step of two batches and a step of one.
            batch_counts = {step: int(step) // 2 * BATCHES_PER_EPOCH + int(step) % 2 * 2 for step in resumed}
        assert len(resumed) >= EPOCH_COUNT
        assert resumed == {step: batches[batch_count:] for step, batch_count in batch_counts.items()}


@pytest.mark.parametrize("scenario", ["lightning_smaller_batches", "lightning_larger_batches"])
def test_lightning_resumes_with_another_batch_size_on_the_remaining_rows(ranks, scenario):
    for step in ranks[0][scenario]:
        batches = chain(*(results["lightning"]["train"][: int(step)] + results[scenario][step] for results in ranks))
        assert Counter(chain(*batches)) == dict.fromkeys(range(TRAIN_ROW_COUNTS[len(ranks)]), EPOCH_COUNT), step


def test_lightning_validates_each_row_once(ranks):
    assert merge_ranks(ranks, "lightning", "validation") == [list(range(VALIDATION_ROW_COUNT))] * EPOCH_COUNT


def test_lightning_predicts_each_row_once(ranks):
    batches = chain(*(results["lightning_predictions"] for results in ranks))
    assert list(chain(*batches)) == list(range(VALIDATION_ROW_COUNT))


@pytest.mark.parametrize("scenario", ["accelerate_gathered", "transformers_predictions"])
def test_gathered_rows_are_the_dataset_in_order(ranks, scenario):
    assert ranks[0][scenario] == list(range(VALIDATION_ROW_COUNT))


def test_accelerate_gathers_each_shuffled_row_once(ranks):
    assert sorted(ranks[0]["accelerate_gathered_shuffled"]) == list(range(VALIDATION_ROW_COUNT))


@pytest.mark.parametrize("scenario", ["transformers", "transformers_prepared"])
def test_the_trainer_computes_metrics_on_each_row_once(ranks, scenario):
    assert list(map(sorted, ranks[0][scenario]["validation"])) == [list(range(VALIDATION_ROW_COUNT))] * EPOCH_COUNT


def test_accelerate_synchronizes_accumulated_gradients_at_the_last_batch(ranks):
    assert ranks[0]["accelerate_synchronization"] == [False] * (BATCHES_PER_EPOCH - 1) + [True]


def test_accelerate_moves_batches_to_its_device(ranks):
    assert ranks[0]["accelerate_devices"] == {"prepared": "meta", "skipped": "meta", "placement_disabled": "cpu"}


def test_split_batches_is_rejected(ranks):
    assert "split_batches=True" in ranks[0]["accelerate_split_batches"]


def test_a_loader_as_the_trainers_dataset_is_rejected(ranks):
    assert "tfrex.torch.Trainer" in ranks[0]["transformers_as_dataset"]
