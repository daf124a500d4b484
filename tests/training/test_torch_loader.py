"""The PyTorch Loader's rank, conversion and pinning."""

import pickle
import threading
from collections import namedtuple

import numpy as np
import pytest

import tfrex
from tests.support import import_optional_dependency
from tfrex.loader.schedule import Shard

pytestmark = pytest.mark.partner


@pytest.fixture(autouse=True)
def torch():
    return import_optional_dependency("torch")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = tmp_path_factory.mktemp("torch") / "data"
    tfrex.write(path, {"id": np.arange(100)})
    return tfrex.open(path)


def collect_ids(batches):
    return [batch["id"].tolist() for batch in batches]


def set_launcher_variables(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")


def test_the_launchers_variables_are_read_at_first_use(dataset, monkeypatch):
    loader = tfrex.torch.Loader(dataset, 10)
    assert len(loader) == 10
    set_launcher_variables(monkeypatch)
    assert len(loader) == 5
    assert collect_ids(loader) == collect_ids(tfrex.Loader(dataset, 10, rank=1, world_size=2))


def test_a_state_loaded_before_the_rank_is_known_resumes_that_rank(dataset, monkeypatch):
    source, loader = tfrex.Loader(dataset, 10, rank=1, world_size=2), tfrex.torch.Loader(dataset, 10)
    batches = iter(source)
    next(batches)
    loader.load_state_dict(source.state_dict())
    set_launcher_variables(monkeypatch)
    assert collect_ids(loader) == collect_ids(batches)


def test_a_world_size_without_a_rank_in_the_environment_is_an_error(dataset, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(RuntimeError, match="WORLD_SIZE=2, but RANK is not set"):
        next(iter(tfrex.torch.Loader(dataset)))


def test_a_world_size_argument_without_a_known_rank_is_an_error(dataset):
    with pytest.raises(ValueError, match=r"world_size=2 differs.*pass rank="):
        next(iter(tfrex.torch.Loader(dataset, world_size=2)))


def test_a_world_size_of_one_overrides_the_launcher(dataset, monkeypatch):
    set_launcher_variables(monkeypatch)
    assert collect_ids(tfrex.torch.Loader(dataset, 100, False, world_size=1)) == [list(range(100))]


def test_a_pickled_loader_keeps_its_sampler(dataset):
    loader = pickle.loads(pickle.dumps(tfrex.torch.Loader(dataset)))
    loader.sampler.set_epoch(3)
    assert loader.epoch == 3


def test_lists_of_arrays_become_lists_of_tensors(dataset, torch):
    Batch = namedtuple("Batch", ["images", "targets"])

    def transform(batch, rng):
        return Batch([np.ones((3, size, size)) for size in (1, 2)], [{"boxes": np.ones((size, 4))} for size in (0, 5)])

    batch = next(iter(tfrex.torch.Loader(dataset, transform=transform)))
    tensors = batch.images + [target["boxes"] for target in batch.targets]
    assert all(isinstance(tensor, torch.Tensor) for tensor in tensors)
    assert [tensor.shape for tensor in tensors] == [(3, 1, 1), (3, 2, 2), (0, 4), (5, 4)]


@pytest.mark.parametrize("thread_count", [1, 3])
def test_pinning_uses_the_device_that_the_caller_selected(dataset, torch, monkeypatch, thread_count):
    """CUDA is simulated: each thread has a current device, which starts at 0."""
    thread_state, pin_devices = threading.local(), set()

    def pin_memory(tensor):
        pin_devices.add(torch.cuda.current_device())
        return tensor

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(thread_state, "device", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(thread_state, "device", device))
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    loader = tfrex.torch.Loader(dataset, 1, pin_memory=True, threads=thread_count, transform=lambda batch, rng: batch)
    torch.cuda.set_device(3)
    list(loader)
    assert (pin_devices, torch.cuda.current_device()) == ({3}, 3)


@pytest.mark.parametrize("world_size", [2, 3, 8])
def test_evaluation_batches_gather_to_the_row_order(world_size):
    import_optional_dependency("accelerate")
    from tfrex.torch.accelerate import compute_evaluation_indices

    batch_size = 4
    for row_count in range(world_size, 80):
        row_order = np.arange(row_count)[::-1]
        shares = np.stack(
            [compute_evaluation_indices(row_order, batch_size, Shard(rank, world_size)) for rank in range(world_size)]
        )
        steps = [shares[:, start : start + batch_size].ravel() for start in range(0, shares.shape[1], batch_size)]
        gathered = np.concatenate(steps)
        assert gathered[:row_count].tolist() == row_order.tolist()
        assert len(gathered) < row_count + world_size


def test_skip_first_batches_works_on_a_mix(dataset):
    accelerate = import_optional_dependency("accelerate")
    loader = tfrex.torch.Loader(tfrex.mix([dataset[:30], dataset[30:]]), 10)
    expected = collect_ids(loader)[3:]
    loader.set_epoch(0)
    assert collect_ids(accelerate.skip_first_batches(loader, 3)) == expected


def test_keep_rejects_an_unknown_name(dataset):
    with pytest.raises(tfrex.SchemaError, match="keep names no field") as error:
        tfrex.torch.Loader(dataset, keep=["unknown"])
    assert error.value.feature == "unknown"


def test_keep_accepts_a_name_that_the_transform_adds(dataset):
    loader = tfrex.torch.Loader(dataset, keep=["added"], transform=lambda batch, rng: {"added": np.zeros(1)})
    assert isinstance(next(iter(loader))["added"], np.ndarray)


def test_keep_accepts_the_padding_mask(dataset):
    assert isinstance(next(iter(tfrex.torch.Loader(dataset, remainder="pad", keep="_valid")))["_valid"], np.ndarray)
