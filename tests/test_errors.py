"""Structured messages: one raise site gives the Python and the command-line wording."""

import errno
import pickle

import pytest

from tfrex.cli.error_reporting import format_message
from tfrex.errors import (
    CorruptRecordError,
    ErrorCode,
    Hint,
    Message,
    Option,
    SchemaError,
    SourceError,
    escape_text,
    suggest_override,
)

MESSAGE = Message("too large; pass ", Option("max_record_bytes", 9), code=ErrorCode.RECORD_TOO_LARGE)


@pytest.mark.parametrize(
    ("message", "parameters", "python", "command_line"),
    [
        (Option("shard_size"), ["shard_size"], "shard_size=", "--shard-size"),
        (Option("shard_size"), [], "shard_size=", "shard_size="),
        (Option("overwrite", True), ["force"], "overwrite=True", "--force"),
        (Option("skip_rows", 1), ["skip_rows"], "skip_rows=1", "--skip-rows 1"),
        (Option("delimiter", ";"), ["delimiter"], 'delimiter=";"', "--delimiter ';'"),
        (Option("on_corrupt", "skip"), ["skip_damage"], 'on_corrupt="skip"', "--skip-damage"),
        (
            "bad" + Hint("; pass ", Option("partial", True)),
            ["partial"],
            "bad; pass partial=True",
            "bad; pass --partial",
        ),
        ("bad" + Hint("; pass ", Option("partial", True)), [], "bad; pass partial=True", "bad"),
        (Hint("use tfrex.read", cli="run `tfrex cat`"), [], "use tfrex.read", "run `tfrex cat`"),
        (suggest_override("string"), ["schema"], 'pass overrides= with Field("string")', "pass --schema NAME=string"),
    ],
)
def test_message_wordings(message, parameters, python, command_line):
    assert message == python
    assert format_message(pickle.loads(pickle.dumps(message)), parameters) == command_line


@pytest.mark.parametrize(
    "error",
    [CorruptRecordError(MESSAGE, "a", 1, 2), SchemaError(MESSAGE, "a", 1, "x"), SourceError(MESSAGE)],
    ids=lambda error: type(error).__name__,
)
def test_pickled_error_keeps_its_code_and_attributes(error):
    restored = pickle.loads(pickle.dumps(error))
    assert restored.code == ErrorCode.RECORD_TOO_LARGE
    assert vars(restored) == vars(error)
    assert format_message(str(restored), ["max_record_bytes"]).endswith("too large; pass --max-record-bytes 9")


def test_builtin_exceptions_keep_the_structure():
    for message in (str(ValueError(MESSAGE)), FileExistsError(errno.EEXIST, MESSAGE, "a").strerror):
        assert format_message(message, ["max_record_bytes"]) == "too large; pass --max-record-bytes 9"


def test_redaction_and_escaping_keep_the_structure():
    message = escape_text(str(SourceError("s3://me:secret@bucket/\x1b: " + MESSAGE)))
    assert message == r"s3://me:***@bucket/\x1b: too large; pass max_record_bytes=9"
    assert format_message(message, ["max_record_bytes"]).endswith("--max-record-bytes 9")
    assert message.code == ErrorCode.RECORD_TOO_LARGE
