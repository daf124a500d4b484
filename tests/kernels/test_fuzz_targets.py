"""Runs each fuzz target without a fuzzer: on its seeds, and on seeded mutations of them."""

import importlib
import pkgutil
from random import Random

import pytest

from fuzz import targets


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(targets.__path__)])
def test_target_finds_nothing_near_its_seeds(name):
    target, random = importlib.import_module(f"fuzz.targets.{name}"), Random(0)

    def mutate_bytes(data):
        offset = random.randint(0, len(data))
        return data[:offset] + random.randbytes(random.randrange(2)) + data[offset + random.randrange(2) :]

    seeds = list(target.generate_seeds())
    assert seeds
    for seed in seeds:
        target.check_input(seed)
    for seed in random.choices(seeds, k=300):
        target.check_input(
            target.mutate_input(seed, random, mutate_bytes) if hasattr(target, "mutate_input") else mutate_bytes(seed)
        )
