"""What decode="gpu" costs the CPU. It needs no GPU, and says nothing about a GPU's speed."""

import time
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.daemon import PHOTO_RECIPE, Daemon
from benchmarks.data import Data
from benchmarks.harness import Row, Trial
from benchmarks.timing import WARM_UP, endless
from dataserver_client import transforms as T
from dataserver_client.device.emulated import EmulatedDevice

_BATCH = 256
_NORMALIZE = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), dtype="float16")


class IdleDevice(EmulatedDevice):
    """It skips all that a card would do, so that only the host's part takes time."""

    def allocate(self, size):
        memory = np.zeros(size, np.uint8)
        self._memory[memory.ctypes.data] = memory
        return memory.ctypes.data

    def empty(self, shape, dtype):
        return np.broadcast_to(np.zeros((), dtype), shape), 0

    def copy(self, *arguments):
        pass

    allocate_pinned = allocate
    copy_in = copy_out = launch = look_up = copy


def _workers_cpu_s(daemon):
    files = [Path(f"/proc/{pid}/schedstat") for pid in daemon.status()["workers"]["pids"]]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def cpu_time(seconds, path, decode):
    """The GPU route keeps nothing between epochs. The CPU route would, so it stops at the first."""
    recipe = {**PHOTO_RECIPE, "transforms": [*PHOTO_RECIPE["transforms"], _NORMALIZE]}
    with (
        mock.patch("dataserver_client.device.open_device", lambda name, output: IdleDevice(output)),
        mock.patch("dataserver_client.device.decode_work.check_device"),
        Daemon(path=path) as daemon,
        daemon.loader(_BATCH, device="emulated", decode=decode, last="drop", **recipe) as loader,
    ):
        warm_up = WARM_UP if decode == "gpu" else 1
        batches = endless(loader) if decode == "gpu" else iter(loader)
        for _ in range(warm_up):
            next(batches)
        served_s, count = daemon.cpu_s() + _workers_cpu_s(daemon), 0
        trainer_s, began = time.process_time(), time.perf_counter()
        for count, _ in enumerate(batches, 1):  # noqa: B007
            if time.perf_counter() - began > seconds:
                break
        trainer_s, elapsed_s = time.process_time() - trainer_s, time.perf_counter() - began
        served_s = daemon.cpu_s() + _workers_cpu_s(daemon) - served_s
    records = max(count, 1) * _BATCH
    return {
        "served": 1e6 * served_s / records,
        "trainer": 1e3 * trainer_s * _BATCH / records,
        "rate": records / elapsed_s,
    }


_gpu = Trial('decode="gpu"', cpu_time, path=Data.photo_folder, decode="gpu")
_cpu = Trial('decode="cpu"', cpu_time, path=Data.photo_folder, decode="cpu")
_SERVED = "CPU time of daemon and workers for a photograph, first epoch"

ROWS = [
    Row("gpu-route-cpu", f'{_SERVED}, with decode="gpu"', "µs", _gpu["served"], at_most=90),
    Row("gpu-route-share", _SERVED, "µs", _cpu["served"], _gpu["served"], at_least=15),
    Row(
        "gpu-route-trainer",
        "The trainer process's CPU time for a batch of 256, without CUDA's own calls",
        "ms",
        _gpu["trainer"],
        at_most=1,
    ),
    Row("gpu-route-rate", "Photographs that the host can offer a GPU", "images/s", _gpu["rate"]),
]
