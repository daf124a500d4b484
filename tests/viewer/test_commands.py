import math
import signal
import socket
import subprocess

from tests.cli.command import COMMAND, tfrex
from tests.support import build_frames, run_python, save_records, serialize_example
from tests.viewer.samples import Page, http_get, picture

ROWS = [
    serialize_example(price=[1.5], tag=["日本".encode()], ids=[1, 2], image=[picture()], raw=[b"\xff"]),
    serialize_example(price=[math.nan], tag=["日本".encode()], ids=[2**63 - 1]),
    serialize_example(price=[2.5], ids=[2]),
]


def find_table_rows(name, text):
    return [line.split()[1:] for line in text.splitlines() if line.startswith(f"{name} ")]


def test_stats_as_text():
    out = tfrex("stats", "-", stdin=build_frames(*ROWS)).out
    assert out.startswith("3 records")
    assert find_table_rows("price", out)[0][:9] == ["float32", "0%", "12", "B", "1.5", "2", "2.5", "1", "0"]
    assert find_table_rows("ids", out)[0][0] == "int64[1..2]" and "9,223,372,036,854,775,807" in out
    assert find_table_rows("tag", out)[0][:2] == ["string", "33%"] and find_table_rows("tag", out)[1] == [
        "1",
        '"日本"',
        "x2",
    ]
    assert "PNG image" in out


def test_stats_as_json():
    features = tfrex("stats", "-", "--json", "--columns", "ids,raw", stdin=build_frames(*ROWS)).json["features"]
    assert list(features) == ["ids", "raw"] and features["ids"]["values"]["numbers"]["max"] == 2**63 - 1
    assert features["raw"]["values"]["top"] == [{"value": {"$base64": "/w=="}, "count": 1, "exact": True}]


def test_stats_keeps_control_characters_from_the_terminal():
    out = tfrex(
        "stats",
        "-",
        stdin=build_frames(*[serialize_example({"a\x1b[2J": [b"\x1b[2J"], "b": ["\r\u202e".encode()]})] * 2),
    ).out
    assert "a\\x1b[2J" in out and not set(out) & set("\x1b\r\u202e")


def test_stats_of_other_payloads():
    out = tfrex("stats", "-", stdin=build_frames(b"\x08\x01", b"\x08\x01\x18\x02")).out
    assert "2 records are not Examples" in out and out.splitlines()[-1].split() == ["3", "integer", "50%"]


def test_stats_on_corrupt_input():
    assert "--skip-damage" in tfrex("stats", "-", stdin=build_frames(*ROWS)[:-1], code=1).err
    result = tfrex("stats", "-", "--skip-damage", stdin=build_frames(*ROWS)[:-1], code=3)
    assert result.out.startswith("2 records") and "truncated" in result.err


def test_view_serves_until_ctrl_c(tmp_path):
    command = [*COMMAND, "view", save_records(tmp_path / "data", ROWS)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options
    ) as process:
        try:
            assert "price" in http_get(process.stdout.readline().strip(), "records").page.text
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
            assert process.stderr.read().count("\n") == 1
        finally:
            process.kill()


def test_view_reports_a_port_in_use(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = tfrex("view", save_records(tmp_path / "data", ROWS), "--port", listener.getsockname()[1], code=1)
    assert "in use" in result.err


def test_report_overwrites_only_with_force_and_never_its_input(tmp_path):
    source, report = save_records(tmp_path / "data", ROWS), tmp_path / "report.html"
    report.write_text("old")
    assert "--force" in tfrex("view", source, "--html", report, code=1).err
    assert "its own input" in tfrex("view", source, "--html", source, "--force", code=1).err
    assert (report.read_text(), source.read_bytes()) == ("old", build_frames(*ROWS))
    tfrex("view", "-", "--html", report, "--force", stdin=build_frames(*ROWS)[:-1], code=3)
    assert "truncated" in Page(report.read_text()).text


def test_only_serving_needs_flask(tmp_path):
    code = """if True:
        import sys, tfrex
        sys.modules["flask"] = sys.modules["werkzeug"] = None
        tfrex.viewer.save_report(sys.argv[1], sys.argv[2])
        assert "price" in tfrex.open(sys.argv[1])._repr_html_()
        try:
            tfrex.viewer.Viewer(sys.argv[1])
        except ImportError as error:
            print(error)
    """
    assert "tfrex[viewer]" in run_python(code, save_records(tmp_path / "data", ROWS), tmp_path / "report.html")
