"""An argument that cannot take effect is an error."""

import pytest

import tfrex
from tests.cli.command import tfrex as run_command
from tests.undecodable import FIXED_SCHEMA, save_images
from tfrex import tools
from tfrex.convert import convert
from tfrex.distributed.planner import plan_distributed_read


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_images(tmp_path / "data", 2, ())
    (tmp_path / "table.csv").write_text("x\n1\n")
    convert("data", "images/")


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("drop_remainder", lambda: tfrex.open("data").arrow_batches(None, drop_remainder=True)),
        ("seed", lambda: tools.reshard("data", "out", seed=1)),
        ("memory", lambda: tools.reshard("data", "out", memory="1MB")),
        ("temp_dir", lambda: tools.reshard("data", "out", temp_dir="scratch")),
        ("max_record_bytes", lambda: convert("table.csv", "out", max_record_bytes=10)),
        ("partial", lambda: convert("images", "out", partial=True)),
        ("overrides", lambda: convert("data", "out/", overrides={"id": "int32"})),
        ("sample", lambda: plan_distributed_read(tfrex.open("data", FIXED_SCHEMA), 1, sample="1MB")),
    ],
)
def test_function_refuses_argument(name, call):
    with pytest.raises(ValueError, match=f"{name}="):
        call()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["view", "data", "--html", "report.html", "--port", "8000"], "no --port or --open"),
        (["view", "data", "--force"], "--force needs --html"),
        (["reshard", "data", "out", "--memory", "1MB"], "--memory needs --shuffle"),
        (["verify", "data", "--schema", "schema.json"], "also pass --decode"),
    ],
)
def test_command_refuses_option(tmp_path, arguments, message):
    (tmp_path / "schema.json").write_text(tfrex.Schema(FIXED_SCHEMA).to_json())
    assert message in run_command(*arguments, code=2).err
