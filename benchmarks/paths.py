"""The directories that the benchmarks write to. Everything under `.bench` is safe to delete."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DATA_DIRECTORY = ROOT / ".bench" / "data"
ENVIRONMENTS_DIRECTORY = ROOT / ".bench" / "envs"
RESULTS_DIRECTORY = ROOT / ".bench" / "results"
SCRATCH_DIRECTORY = ROOT / ".bench" / "scratch"
