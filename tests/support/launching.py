"""Starts jobs of several ranks, on the loopback interface."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def loopback():
    """The variables that a job's ranks find each other by."""
    return {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": "1",
    }


def descendants(pid):
    children = Path(f"/proc/{pid}/task").glob("*/children")
    found = [int(child) for file in children for child in file.read_text().split()]
    return found + [inner for child in found for inner in descendants(child)]


def kill_job(process):
    """The launcher and all below it, with no chance to clean up."""
    with contextlib.suppress(OSError):
        for pid in [process.pid, *descendants(process.pid)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def torchrun(folder, ranks, *arguments, kill_at=None, timeout=300):
    """Its output. It must succeed, unless it is killed at a line that starts with `kill_at`."""
    variables = loopback()
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={variables['MASTER_PORT']}"]
    with subprocess.Popen(
        [*command, *map(str, arguments)],
        cwd=folder,
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        deadline = threading.Timer(timeout, kill_job, [job])
        deadline.start()
        output = ""
        for line in job.stdout:
            output += line
            if kill_at and line.startswith(kill_at):
                kill_job(job)
                break
        deadline.cancel()
    assert job.returncode == (-signal.SIGKILL if kill_at else 0), output
    return output
