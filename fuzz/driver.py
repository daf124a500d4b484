"""Run one target under libFuzzer: `TARGET [-option=value ...] [FILE ...]`. Given files, it runs only those."""

import hashlib
import importlib
import os
import random
import sys

import atheris

from fuzz.sanitized import BUILD_DIRECTORY, WORK_DIRECTORY


def main(name: str, *arguments: str) -> None:
    corpus_directory, failures_directory, scratch_directory = (
        WORK_DIRECTORY / "corpus" / name,
        WORK_DIRECTORY / "findings",
        WORK_DIRECTORY / "scratch",
    )
    for directory in (corpus_directory, failures_directory, scratch_directory):
        directory.mkdir(parents=True, exist_ok=True)
    os.environ["TMPDIR"] = str(scratch_directory)  # libFuzzer ends the process without Python's cleanup.
    os.environ["TFREX_CACHE"] = str(scratch_directory / "cache")

    # The import hook is never removed, because tfrex imports most of its modules on first use.
    atheris.instrument_imports(include=["tfrex"]).__enter__()
    target = importlib.import_module(f"fuzz.targets.{name}")
    if not sys.modules["tfrex"].__file__.startswith(str(BUILD_DIRECTORY)):
        sys.exit("This is not the sanitized build; run it through `python -m fuzz.sanitized`.")
    for seed in target.generate_seeds():
        (corpus_directory / hashlib.sha1(seed).hexdigest()).write_bytes(seed)

    def mutate_bytes(data: bytes) -> bytes:
        return atheris.Mutate(data, len(data) + 128)

    def mutate_input(data: bytes, max_bytes: int, seed: int) -> bytes:
        return target.mutate_input(data, random.Random(seed), mutate_bytes)[:max_bytes]

    options = [
        f"-max_len={target.MAX_BYTES}",
        f"-artifact_prefix={failures_directory}/{name}-",
        "-timeout=300",  # Far longer than any valid input takes, even on an overloaded machine.
        "-report_slow_units=300",
        "-print_final_stats=1",
        "-verbosity=0",
    ]
    directories = [str(corpus_directory)] if all(argument.startswith("-") for argument in arguments) else []
    mutator_options = {"custom_mutator": mutate_input} if hasattr(target, "mutate_input") else {}
    atheris.Setup([sys.argv[0], *options, *arguments, *directories], target.check_input, **mutator_options)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
