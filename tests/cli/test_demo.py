import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.arrays import noise, write_hdf5
from support.daemon import eventually

pytestmark = pytest.mark.slow

DEMO = [sys.executable, Path(__file__).parents[2] / "examples/demo.py"]


def processes_with(text):
    found = []
    for file in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            found += [file.parent.name] * (text.encode() in file.read_bytes())
    return found


@pytest.fixture
def home():
    """The demo's home, working and temporary folder, in which nothing may be left."""
    with tempfile.TemporaryDirectory() as folder:
        own = {"HOME": folder, "TMPDIR": folder, "XDG_CACHE_HOME": folder}
        environment = {**os.environ, **own}
        for name in ("DATASERVER_CACHE_DIR", "DATASERVER_RUNTIME_DIR", "XDG_RUNTIME_DIR"):
            environment.pop(name, None)
        yield {"cwd": folder, "env": environment, "text": True, "stdout": subprocess.PIPE}
        eventually(lambda: not processes_with(f"TMPDIR={folder}"))
        assert os.listdir(folder) == []


def test_generated_pictures(home):
    output = subprocess.run([*DEMO, "--seconds=0.3"], check=True, timeout=90, **home).stdout
    for rank in range(2):
        assert f"trainer {rank} gets image: uint8 (32, 3, 224, 224), label: int64 (32,)" in output
    assert "is the bottleneck" in output.splitlines()[-1]


def test_ctrl_c_while_serving_arrays(home, tmp_path):
    file = write_hdf5(tmp_path / "x.h5", {"wave": noise((50, 4), "complex64")})
    with subprocess.Popen([*DEMO, file, "--seconds=30"], start_new_session=True, **home) as demo:
        started = any("gets wave: complex64 (32, 4)" in line for line in demo.stdout)
        os.killpg(demo.pid, signal.SIGINT)
        assert (started, demo.wait(30)) == (True, 130)
