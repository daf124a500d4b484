"""Run a table's candidates, one process at a time, and save their results."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import tables
from benchmarks.environments import CURRENT, Environment, InstallError
from benchmarks.paths import RESULTS_DIRECTORY, ROOT, SCRATCH_DIRECTORY
from benchmarks.workloads import Workload

# By workload name, then by candidate name.
Results = dict[str, dict[str, dict]]


@dataclass
class BenchmarkRun:
    """The options and the results of one invocation."""

    workloads: list[str] | None
    scale: float
    variant: int
    only_tfrex: bool
    quick: bool  # Try only each candidate's first setting, and save no results.
    machine: str
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    measured: dict[str, dict] = field(default_factory=dict)

    def measure_table(self, suite: str, index: int) -> Results:
        """Measure one table of a suite."""
        table = tables.load_suite(suite)[index]
        workloads = list(tables.select_workloads(table, self.workloads, self.scale, self.variant))
        for workload in workloads:
            for scale in table.scales:
                workload.scale_size(scale).prepare()

        results: Results = {workload.name: {} for workload in workloads}
        groups = [[workload] for workload in workloads] if table.process_per_workload else [workloads]
        for candidate_index, candidate in enumerate(table.candidates):
            for group in filter(None, groups):
                keys = [get_result_key(suite, index, candidate, workload) for workload in group]
                if self.only_tfrex and candidate.environment is not CURRENT:
                    group_results = [load_saved_result(key) for key in keys]
                else:
                    print(f"running {suite}: {candidate.name}", file=sys.stderr)
                    job = {"suite": suite, "table": index, "candidate": candidate_index}
                    group_results = self._run_worker(job, candidate.environment, group)
                    self._save_results(dict(zip(keys, group_results, strict=True)))
                for workload, result in zip(group, group_results, strict=True):
                    results[workload.name][candidate.name] = result
        return results

    def _run_worker(self, job: dict, environment: Environment, workloads: list[Workload]) -> list[dict]:
        names = [workload.name for workload in workloads]
        job = {**job, "workloads": names, "scale": self.scale, "variant": self.variant, "quick": self.quick}
        SCRATCH_DIRECTORY.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=SCRATCH_DIRECTORY) as scratch:
            output = Path(scratch, "results.jsonl")
            output.touch()
            # A candidate writes only to the scratch directory, never to the user's cache.
            environment_variables = {**os.environ, "TFREX_BENCH_SCRATCH": scratch, "TFREX_CACHE": f"{scratch}/cache"}
            try:
                command = [environment.get_python(), "-m", "benchmarks.worker", json.dumps(job), output]
                process = subprocess.run(command, cwd=ROOT, env=environment_variables, capture_output=True, text=True)
            except (InstallError, OSError) as error:
                return [{"error": str(error)} for _ in workloads]
            results = [json.loads(line) for line in output.read_text().splitlines()]
        results += [{"error": f"the process ended with status {process.returncode}"} for _ in workloads[len(results) :]]
        if any("error" in result for result in results):
            print(process.stderr[-3000:], file=sys.stderr)
        return results

    def _save_results(self, results: dict[str, dict]) -> None:
        self.measured |= results
        if self.quick:
            return
        RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
        staging_path = RESULTS_DIRECTORY / f"{self.started:%Y%m%d-%H%M%S}-{os.getpid()}.tmp"
        date = f"{self.started:%Y-%m-%d %H:%M} UTC"
        staging_path.write_text(json.dumps({"date": date, "machine": self.machine, "results": self.measured}, indent=1))
        staging_path.replace(staging_path.with_suffix(".json"))


def get_result_key(suite: str, table_index: int, candidate: tables.Candidate, workload: Workload) -> str:
    return f"{suite}/{table_index}/{candidate.name}/{workload.name}/{workload.directory.name}"


def load_saved_result(key: str) -> dict:
    """Return the latest successful result for `key`, with the date and the machine of its run."""
    for path in sorted(RESULTS_DIRECTORY.glob("*.json"), reverse=True):
        run = json.loads(path.read_text())
        if key in run["results"] and "error" not in run["results"][key]:
            return {**run["results"][key], "saved": run["date"], "machine": run["machine"]}
    return {"unsupported": "no saved result"}
