"""Fuzz targets in sequence: `python -m fuzz [--seconds N] [TARGET ...]`."""

import argparse
import pkgutil
import subprocess
import sys

from fuzz import sanitized, targets

TARGET_NAMES = [module.name for module in pkgutil.iter_modules(targets.__path__)]

parser = argparse.ArgumentParser(prog="python -m fuzz", description="Fuzz tfrex under AddressSanitizer and UBSan.")
parser.add_argument("names", nargs="*", metavar="TARGET", help=f"any of {', '.join(TARGET_NAMES)} (default: all)")
parser.add_argument("--seconds", type=int, help="for each target (default: 1200 for the decoder, 300 for the others)")
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(TARGET_NAMES):
    parser.error(f"no target is named {', '.join(sorted(unknown))}")

sanitized.build_package()
failed = []
for name in arguments.names or TARGET_NAMES:
    seconds = arguments.seconds or (1200 if name == "decoder" else 300)
    print(f"Fuzzing {name} for {seconds} s", flush=True)
    command = [sys.executable, "-m", "fuzz.driver", name, f"-max_total_time={seconds}"]
    if subprocess.run(command, env=sanitized.get_environment()).returncode:
        failed.append(name)
if failed:
    sys.exit(
        f"Failed: {', '.join(failed)}. The inputs are in .fuzz/findings. "
        "To run one again: python -m fuzz.sanitized -m fuzz.driver TARGET FILE"
    )
