"""Behaviour that all commands share."""

import os
import pkgutil
import pty
import resource
import select
import signal
import subprocess
import sys
import time

import isal
import pytest
from zlib_ng import zlib_ng

import tfrex as library
from tests.cli.command import COMMAND, tfrex
from tests.support import build_frames, run_python, save_records, serialize_example

COMMANDS = "head cat count schema stats verify repair convert reshard index diff view".split()  # noqa: SIM905
CONTROL_CHARACTERS = "\x1b]0;title\x07\x1b[2J\x9b31m\r\x7f\u202e"


@pytest.fixture
def data(tmp_path):
    return save_records(tmp_path / "data.tfrecord", [serialize_example(x=[i]) for i in range(3)])


def test_help_lists_every_command():
    listed = {line.strip("│ ").split(" ")[0] for line in tfrex("--help").out.splitlines()}
    assert listed >= set(COMMANDS)


def test_version_is_the_package_version():
    version, checksum, inflate = tfrex("--version").out.splitlines()
    assert version == f"tfrex {library.__version__}"
    assert checksum.startswith("CRC-32C: hardware instruction on ")  # Every tested processor has the instruction.
    assert f"ISA-L {isal.ISAL_VERSION}" in inflate and f"zlib-ng {zlib_ng.ZLIBNG_RUNTIME_VERSION}" in inflate


@pytest.mark.parametrize(
    "arguments",
    [
        ["haed", "data.tfrecord"],
        ["head"],
        ["head", "data.tfrecord", "-n", "-1"],
        ["head", "data.tfrecord", "--text", "--json"],
        ["count", "data.tfrecord", "--split", "train"],
        ["diff", "-", "-"],
        ["index", "-"],
        ["reshard", "data.tfrecord", "out", "--shard-size", "big"],
        ["reshard", "data.tfrecord", "out", "--shards", "2", "--shard-size", "1MB"],
        ["reshard", "data.tfrecord", "-", "--shards", "2"],
        ["reshard", "data.tfrecord", "-", "--json"],
        ["reshard", "data.tfrecord", "out", "--seed", "1"],
    ],
    ids=" ".join,
)
def test_usage_error_exits_with_2_and_writes_nothing(arguments, data):
    result = tfrex(*arguments, code=2, cwd=data.parent)
    assert result.err and not result.data
    assert os.listdir(data.parent) == [data.name]


@pytest.mark.parametrize("command", ["head", "cat", "count", "schema", "index", "repair", "reshard", "diff"])
def test_bad_input_gets_one_line_that_names_the_cause(command, tmp_path):
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    extra_arguments = {"repair": ["out"], "reshard": ["out"], "diff": ["pointer"]}.get(command, [])
    result = tfrex(command, "pointer", *extra_arguments, code=1, cwd=tmp_path)
    assert result.err.startswith("tfrex: pointer") and "Git LFS" in result.err and result.err.count("\n") == 1
    assert not result.data and os.listdir(tmp_path) == ["pointer"]


def test_missing_shard_hint_names_the_partial_flag(tmp_path):
    for shard in (0, 2):
        save_records(tmp_path / f"set-0000{shard}-of-00003", [b"a"])
    assert "pass --partial" in tfrex("count", tmp_path / "set@3", code=1).err
    assert tfrex("count", tmp_path / "set@3", "--partial").out == "2\n"


def test_split_error_names_the_flag(data):
    assert "--split needs a TFDS" in tfrex("count", data, "--split", "train", code=2).err


def test_oversized_record_error_names_the_flag(tmp_path):
    large = save_records(tmp_path / "large", [bytes(2000)])
    assert "--max-record-bytes" in tfrex("count", large, "--max-record-bytes", "1kB", code=1).err


def test_corruption_hint_omits_an_option_that_the_command_lacks(data):
    data.write_bytes(data.read_bytes()[:-1])
    assert tfrex("count", data, code=1).err.endswith("To keep the intact records, run `tfrex repair`\n")


def test_control_characters_in_data_never_reach_the_terminal(tmp_path):
    control_path = tmp_path / f"odd{CONTROL_CHARACTERS}"
    save_records(
        control_path,
        [serialize_example({CONTROL_CHARACTERS: [CONTROL_CHARACTERS.encode()], "text": ["a\u202e\rb".encode()]})],
    )
    other = save_records(tmp_path / "other", [serialize_example({CONTROL_CHARACTERS: [1]})])
    foreign = save_records(
        tmp_path / "foreign", [b"\x1a" + bytes([len(CONTROL_CHARACTERS.encode())]) + CONTROL_CHARACTERS.encode()]
    )
    runs = [
        *(["head", control_path, foreign, *flag] for flag in ([], ["--text"], ["--json"])),
        *(["schema", control_path, "--as", schema_format] for schema_format in ("python", "tensorflow", "json")),
        ["schema", control_path, other],
        ["count", control_path, "--per-file"],
        ["count", f"{control_path}-absent"],
        ["verify", control_path, other],
        ["diff", control_path, other],
        ["index", control_path],
        ["reshard", control_path, f"{control_path}-copy"],
    ]
    for arguments in runs:
        result = tfrex(*arguments, code=None)
        assert "2J" in result.out + result.err, arguments
        assert (result.out + result.err).replace("\n", "").isprintable(), arguments


def test_non_ascii_text_is_escaped_for_an_ascii_terminal(tmp_path):
    path = save_records(tmp_path / "data", [serialize_example(word=["猫".encode()])])
    assert r'"\u732b"' in tfrex("head", path, env={"PYTHONIOENCODING": "ascii"}).out
    assert tfrex("cat", path, env={"PYTHONIOENCODING": "ascii"}).json == {"word": "猫"}


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["cat", "good"], 0),
        (["head", "good", "-n", "99999999"], 0),
        (["reshard", "good", "-"], 0),
        (["verify", "."], 1),
    ],
    ids=["cat", "head", "reshard", "verify"],
)
def test_a_closed_pipe_is_silent_and_keeps_the_exit_code(arguments, code, tmp_path):
    (tmp_path / "good").write_bytes(build_frames(serialize_example(x=[1])) * 1_000_000)
    (tmp_path / "bad").write_bytes(build_frames(b"abc")[:-1])
    reader, writer = os.pipe()
    os.close(reader)
    process = subprocess.run([*COMMAND, *arguments], stdout=writer, stderr=subprocess.PIPE, cwd=tmp_path, timeout=30)
    os.close(writer)
    assert (process.returncode, process.stderr) == (code, b"")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("command", ["cat", "count"])
def test_a_full_disk_is_a_failure(command, data):
    with open("/dev/full", "wb") as full:
        process = subprocess.run([*COMMAND, command, data], stdout=full, stderr=subprocess.PIPE)
    assert (process.returncode, process.stderr) == (1, b"tfrex: No space left on device\n")


@pytest.mark.parametrize("command", ["cat", "head"])
def test_a_short_write_is_a_failure_even_where_python_is_unbuffered(command, tmp_path):
    path = save_records(tmp_path / "data", [serialize_example(text=[b"x" * 100])])
    with open(tmp_path / "out", "wb") as out:
        process = subprocess.run(
            [*COMMAND, command, path.name],
            stdout=out,
            stderr=subprocess.PIPE,
            cwd=tmp_path,
            env={**os.environ, "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"},
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50)),
        )
    assert (process.returncode, process.stderr) == (1, b"tfrex: File too large\n")


def test_a_broken_connection_to_a_store_is_a_failure(data):
    code = """
import errno, tfrex.cli
from fsspec.implementations.memory import MemoryFile

def write(self, data):
    raise BrokenPipeError(errno.EPIPE, "Broken pipe")

MemoryFile.write = write
tfrex.cli.main()
"""
    process = subprocess.run([sys.executable, "-c", code, "reshard", data, "memory://out"], capture_output=True)
    assert process.returncode == 1 and b"Broken pipe" in process.stderr


def test_a_terminal_is_neither_read_as_data_nor_given_binary_data(data):
    controller, terminal = pty.openpty()
    assert "nothing is piped" in tfrex("count", "-", stdin=terminal, code=2).err
    process = subprocess.run([*COMMAND, "reshard", data, "-"], stdout=terminal, stderr=subprocess.PIPE)
    os.close(controller), os.close(terminal)
    assert process.returncode == 2 and b"binary data" in process.stderr


def test_a_long_pass_shows_its_progress_on_the_terminal_and_not_in_the_data():
    controller, terminal = pty.openpty()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": terminal}
    with subprocess.Popen([*COMMAND, "count", "-"], env={**os.environ, "TERM": "xterm"}, **pipes) as process:
        output, sent, deadline = b"", 0, time.monotonic() + 30
        while b"Counting" not in output and time.monotonic() < deadline:
            process.stdin.write(build_frames(b"abc") * 50_000)
            sent += 50_000
            output += os.read(controller, 4096) if select.select([controller], [], [], 0.05)[0] else b""
        assert process.communicate()[0] == b"%d\n" % sent
    os.close(controller), os.close(terminal)
    assert b"Counting" in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_leaves_no_files(number, tmp_path):
    command = [*COMMAND, "reshard", "-", tmp_path / "out"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdin.write(build_frames(b"abc") * 100_000)
        process.stdin.flush()
        deadline = time.monotonic() + 30
        while not os.listdir(tmp_path) and time.monotonic() < deadline:
            time.sleep(0.01)
        assert os.listdir(tmp_path)
        process.send_signal(number)
        process.stdin.close()
        assert (process.wait(30), process.stderr.read()) == (128 + number, b"")
    assert not os.listdir(tmp_path)


def test_head_loads_no_heavy_library(data):
    code = "import atexit, sys, tfrex.cli; atexit.register(lambda: print(*sys.modules)); tfrex.cli.main()"
    assert not {"pyarrow", "pandas", "PIL", "fsspec", "flask"} & set(run_python(code, "head", data).split())


def test_no_module_shadows_a_tool_function():
    modules = {module.name for module in pkgutil.iter_modules(library.tools.__path__)}
    assert not modules & set(library.tools.__all__)
    assert all(callable(getattr(library.tools, name)) for name in library.tools.__all__)
