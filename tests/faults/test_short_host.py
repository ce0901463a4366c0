"""Embedded daemons on a host of 200 MiB, which a /proc/meminfo of their own describes."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from support.data import write_folder

MB = 1 << 20
JOB = """
import sys
from dataserver_client import Loader, transforms as T
from dataserver_client.connection.control import ask
from dataserver_client.connection.embedded import job_endpoint
from dataserver_client.protocol.messages import Status

loader = Loader(sys.argv[1], 8, workers=1, transforms=T.RandomResizedCrop(16))
print(len(loader), flush=True)
for line in sys.stdin:
    assert sum(len(batch.label) for _ in range(3) for batch in loader) == 3 * 120
    print(ask(job_endpoint(), Status()).status["caches"]["pixels"]["bytes"], flush=True)
"""


class Host:
    def __init__(self, folder, stack):
        self._photos = write_folder(folder / "photos", 120, size=(400, 300))  # 41 MiB of pixels
        self._meminfo, self._stack = folder / "meminfo", stack
        self._meminfo.touch()
        self.set_available(200)
        mount = f'mount --bind {self._meminfo} /proc/meminfo; exec "$@"'
        self.prefix = ["unshare", "-rm", "sh", "-ec", mount, "-"]

    def set_available(self, megabytes):
        with open(self._meminfo, "r+") as file:
            file.write(f"MemTotal: {200 << 10} kB\nMemAvailable: {megabytes << 10:9} kB\n")
        time.sleep(0.5)  # a daemon looks ten times a second

    def start(self, count):
        command = [*self.prefix, sys.executable, "-c", JOB, self._photos]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        jobs = [self._stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(count)]
        for job in jobs:
            self._stack.callback(job.kill)
            assert job.stdout.readline() == "15\n"
        return jobs


def cached_after_some_epochs(jobs):
    for job in jobs:
        job.stdin.write("\n")
    return sum(int(job.stdout.readline()) for job in jobs) / MB


@pytest.fixture
def host(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        sockets = tempfile.TemporaryDirectory(prefix="ds-", ignore_cleanup_errors=True)
        monkeypatch.setenv("DATASERVER_RUNTIME_DIR", stack.enter_context(sockets))
        host = Host(tmp_path, stack)
        if (
            not shutil.which("unshare")
            or subprocess.run([*host.prefix, "true"], timeout=20).returncode
        ):
            pytest.skip("this machine allows no mount namespace")
        yield host


def test_jobs_that_start_together_fill_at_most_half_of_it(host):
    jobs = host.start(5)
    assert 50 < max(cached_after_some_epochs(jobs) for _ in range(3)) <= 100


def test_a_cache_grows_only_while_memory_is_free(host):
    jobs = host.start(1)
    host.set_available(20)
    assert cached_after_some_epochs(jobs) == 0
    host.set_available(200)
    assert any(cached_after_some_epochs(jobs) > 40 for _ in range(20))


def test_the_cache_of_a_killed_daemon_does_not_count(host):
    left = Path(os.environ["DATASERVER_RUNTIME_DIR"], "job-0.sock.cache-0")
    left.write_text(f'[{100 * MB}, ["host"]]')
    assert cached_after_some_epochs(host.start(1)) > 0 and not left.exists()
