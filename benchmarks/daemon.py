"""A new daemon for one trial, and what /proc says about it."""

import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import BATCH, WORKERS
from dataserver_client import Loader, UnavailableError
from dataserver_client import transforms as T
from dataserver_client.connection.control import ask
from dataserver_client.protocol.messages import Status

PHOTO_RECIPE = {"shuffle": True, "transforms": [T.RandomResizedCrop(224), T.RandomHorizontalFlip()]}
CAFFE_RECIPE = {"transforms": [T.RandomCrop(227), T.RandomHorizontalFlip()]}


class Daemon:
    """Serves one dataset with these settings. `disk` describes a slow_disk.Disk to put it on."""

    def __init__(
        self, cached=False, disk=None, tcp=False, workers=WORKERS, launcher=(), **settings
    ):
        self.folder = Path(tempfile.mkdtemp())
        self.endpoint = f"ipc://{self.folder}/s"
        lines = [f"{name} = {json.dumps(value)}" for name, value in settings.items()]
        config = self.folder / "config.toml"
        config.write_text("\n".join(["[datasets.data]", *lines]))
        if disk:
            launcher = ["benchmarks.slow_disk", json.dumps(disk), self.folder]
        launcher = launcher or ["dataserver"]
        flags = [f"--workers={workers}", f"--listen={self.endpoint}"]
        flags += ["--listen=tcp://127.0.0.1:0"] * tcp + ["--pixel-cache=0"] * (not cached)
        self._process = subprocess.Popen([sys.executable, "-m", *launcher, "serve", config, *flags])
        self.pid = self._process.pid
        while not self._answers():
            if self._process.poll() is not None:
                raise RuntimeError("the daemon ended as it started")
            time.sleep(0.02)
        if tcp:
            self.endpoint = self.status()["endpoints"][1]

    def _answers(self):
        with contextlib.suppress(UnavailableError):
            return self.status()

    def status(self):
        return ask(self.endpoint, Status(), 20).status

    def loader(self, batch_size=BATCH, **options):
        return Loader("data", batch_size, **{"server": self.endpoint, **options})

    def start_workers(self, **options):
        """For trials whose clock starts before their first batch."""
        with self.loader(**{**options, "shuffle": False, "records": range(BATCH)}) as loader:
            for _ in range(8):
                list(loader)

    def stall_flag(self, source):
        """The slow disk of this source does not answer while this file exists."""
        return self.folder / Path(source).name

    def cpu_s(self):
        """Of all its threads, without the workers."""
        threads = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

    def loop_cpu_s(self):
        """Of the event loop's thread alone."""
        return int(Path(f"/proc/{self.pid}/task/{self.pid}/schedstat").read_text().split()[0]) / 1e9

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._process.terminate()
        self._process.wait()


def proc_number(pid, file, name):
    return int(re.search(rf"^{name}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text(), re.M)[1])
