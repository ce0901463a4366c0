"""Host names that have only an IPv6 address, in namespaces with no way out."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

HOSTS = "127.0.0.1 localhost both\n::1 six both\n"
SCRIPT = """
import fcntl, socket, struct, sys
from support.daemon import Daemon, command

with socket.socket() as any_socket:  # SIOCSIFFLAGS brings the loopback interface up
    fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))
socket.sethostname("six")
for port, (listen, name) in enumerate([("six", "six"), ("*", "six"), ("both", "both")], 5000):
    with Daemon(f"n={sys.argv[1]}", f"--listen=tcp://{listen}:{port}", "--insecure") as daemon:
        endpoint = f"tcp://{name}:{port}"
        with daemon.loader("n", 4, server=endpoint, fields="record") as loader:
            records = sum(len(batch.record) for batch in loader)
        bound = daemon.status()["endpoints"][0]
        print(bound, records, command("stop", "--server", endpoint).returncode)
"""


def test_such_a_name_listens_and_connects(numbers, tmp_path):
    (hosts := tmp_path / "hosts").write_text(HOSTS)
    mount = f'mount --bind {hosts} /etc/hosts; test -e /proc/net/if_inet6; exec "$@"'
    isolated = ["unshare", "-rmnu", "sh", "-ec", mount, "-"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], timeout=20).returncode:
        pytest.skip("this machine allows no namespaces, or has no IPv6")
    done = subprocess.run(
        [*isolated, sys.executable, "-c", SCRIPT, numbers],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.stdout.splitlines() == [
        "tcp://[::1]:5000 10 0",
        "tcp://[::]:5001 10 0",
        "tcp://127.0.0.1:5002 10 0",
    ], done.stderr
