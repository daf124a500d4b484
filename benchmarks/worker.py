"""A candidate's process: `python -m benchmarks.worker JOB OUTPUT` appends a line of JSON for each workload."""

import importlib.metadata
import json
import sys
import traceback
from dataclasses import replace

from benchmarks import tables


def main(job: dict, output: str) -> None:
    table = tables.load_suite(job["suite"])[job["table"]]
    candidate = table.candidates[job["candidate"]]
    if job["quick"]:
        candidate = replace(candidate, settings={name: values[:1] for name, values in candidate.settings.items()})
    for workload in tables.select_workloads(table, job["workloads"], job["scale"], job["variant"]):
        try:
            result = table.measure(candidate, workload)
            result["versions"] = {name: _get_version(name) for name in candidate.environment.packages}
        except tables.UnsupportedError as error:
            result = {"unsupported": str(error)}
        except Exception as error:
            traceback.print_exc()
            result = {"error": f"{type(error).__name__}: {error}"}
        with open(output, "a") as file:
            print(json.dumps(result), file=file)


def _get_version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
