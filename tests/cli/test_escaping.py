"""Names from data never act on a terminal or start a line of their own."""

import logging
import pickle
import re
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from dataserver_client import BadRecordError, DatasetError, Loader
from dataserver_client import transforms as T
from dataserver_client.protocol.messages import Failed
from support.daemon import command
from support.data import image_file, picture

pytestmark = pytest.mark.slow

NAME = "\x1b]0;x\x07\x9b\u202e\r\nFORGED"
SHOWN = r"\x1b]0;x\x07\x9b\u202e\r\nFORGED"
IMITATION = 'x\nTraceback (most recent call last):\n  File "x"\nFORGED\x1b'


def assert_harmless(text):
    for line in text.split("\n"):
        assert line.isprintable() and not line.startswith("FORGED"), text


@pytest.fixture
def folder(tmp_path):
    top = tmp_path / f"top{NAME}"
    (top / f"empty{NAME}").mkdir(parents=True)
    (top / "full").mkdir()
    (top / "full/good.jpg").write_bytes(image_file(picture(0, 8, 8)))
    (top / f"full/bad{NAME}.jpg").write_bytes(b"no picture")
    return top


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "--check", "{}"],
        ["inspect", "{}/missing"],
        ["pack", "{}", "{}.lmdb"],
        ["pack", "--skip-bad", "{}", "{}.lmdb"],
        ["mean", "{}", "{}.binaryproto"],
    ],
    ids=" ".join,
)
def test_what_commands_print(folder, arguments):
    done = command(*(argument.format(folder) for argument in arguments))
    assert SHOWN in done.stdout + done.stderr
    assert_harmless(done.stdout + done.stderr)


def test_what_a_trainer_and_its_embedded_daemon_print(folder):
    script = "import sys, dataserver_client as d; list(d.Loader(sys.argv[1], 2, workers=1))"
    done = subprocess.run(
        [sys.executable, "-c", script, folder], capture_output=True, text=True, timeout=60
    )
    assert f"empty{SHOWN}" in done.stderr and f"bad{SHOWN}" in done.stderr
    assert_harmless(done.stderr)


def test_an_error_from_the_daemon_is_escaped_once(tmp_path):
    with h5py.File(tmp_path / "x", "w") as file:
        file["x"], file[NAME] = np.zeros((3, 9)), h5py.SoftLink("/nowhere")
    with Loader(tmp_path / "x") as loader, pytest.raises(DatasetError) as raised:
        len(loader)
    assert str(raised.value).startswith(f"/{SHOWN} in ")


def test_a_traceback_keeps_its_lines(folder):
    name = NAME

    def fail(image):
        raise ValueError(name)

    options = {"transforms": T.Python(fail), "records": [1], "workers": 1}
    with Loader(folder, **options) as loader, pytest.raises(BadRecordError) as raised:
        list(loader)
    lines = str(raised.value).split("\n")
    assert lines[1] == "    Traceback (most recent call last):"
    assert "        raise ValueError(name)" in lines
    assert_harmless(str(raised.value))


@pytest.mark.parametrize("name", [NAME, IMITATION, "back\\slash\n", "\udcff\nFORGED"])
def test_an_error_reads_the_same_wherever_it_has_been(name):
    error = DatasetError(f"{name} is wrong")
    assert_harmless(str(error))
    crossed = Failed.of(Failed.of(error).error()).error()
    assert str(crossed) == str(pickle.loads(pickle.dumps(crossed))) == str(error)
    assert str(DatasetError(f"in x: {error}")) == f"in x: {error}"


def test_ordinary_names_are_left_alone():
    assert str(DatasetError("été/猫 1\\2.jpg")) == "été/猫 1\\2.jpg"


def test_a_logged_exception(caplog):
    logging.getLogger("dataserver").error("%s failed", NAME, exc_info=OSError(IMITATION))
    assert f"{SHOWN} failed\n    OSError: x\n" in caplog.text
    assert_harmless(caplog.text)


def test_no_module_logs_or_prints_past_the_escaping():
    """The log about clients is a standalone daemon's, whose formatter escapes it."""
    top = Path(__file__).parents[2]
    for file in [*top.glob("dataserver/**/*.py"), *top.glob("client/**/*.py")]:
        source = file.read_text()
        loggers = set(re.findall(r"getLogger\((.*?)\)", source))
        assert loggers <= {'"dataserver"', '"dataserver.clients"'}, file
        assert "typer.echo" not in source or file.name == "output.py", file
