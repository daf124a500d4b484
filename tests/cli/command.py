"""Runs the `tfrex` command in a process of its own."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

COMMAND = [sys.executable, "-m", "tfrex"]
TIMEOUT_SECONDS = 120

# Most of a short command's time is imports, which a fork server does only once.
_FORK_CONTEXT = multiprocessing.get_context("forkserver")
_FORK_CONTEXT.set_forkserver_preload(["pytest", "tfrex.cli", "tfrex.convert", "tfrex.tools.verify_files"])


class Result(NamedTuple):
    code: int
    data: bytes
    err: str

    @property
    def out(self):
        return self.data.decode()

    @property
    def json(self):
        return json.loads(self.data)


def tfrex(*arguments, code=0, stdin=b"", env=None, **options):
    """Run the command, and assert its exit code (unless `code` is None) and that no exception escaped.

    `stdin` is bytes or a file. `options` are those of `subprocess.run`.
    """
    arguments = list(map(str, arguments))
    if stdin == b"" and env is None and options.keys() <= {"cwd"}:
        result = _run_forked(arguments, options.get("cwd", os.getcwd()))
    else:
        options |= {"input": stdin} if isinstance(stdin, bytes) else {"stdin": stdin}
        environment = {**os.environ, **(env or {})}
        process = subprocess.run(
            [*COMMAND, *arguments], capture_output=True, timeout=TIMEOUT_SECONDS, env=environment, **options
        )
        result = Result(process.returncode, process.stdout, process.stderr.decode())
    assert "Traceback" not in result.err and "TFREX_DEBUG" not in result.err, result.err
    assert code in (None, result.code), f"exit code {result.code}: {result.err}"
    return result


def _run_forked(arguments, cwd):
    with tempfile.TemporaryDirectory() as directory:
        paths = Path(directory, "stdout"), Path(directory, "stderr")
        process = _FORK_CONTEXT.Process(target=_run_main, args=(arguments, cwd, dict(os.environ), paths))
        process.start()
        process.join(TIMEOUT_SECONDS)
        if process.is_alive():
            process.kill()
            raise TimeoutError(f"tfrex {arguments} ran for more than {TIMEOUT_SECONDS} seconds")
        return Result(process.exitcode, paths[0].read_bytes(), paths[1].read_text())


def _run_main(arguments, cwd, environment, output_paths):
    from tfrex.cli import main

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(output_paths, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = ["tfrex", *arguments]
    main()
