"""The copy rate against a bare pinned copy, and the trainer's wait, through Loader(device="cuda").

Run `python benchmarks/device.py`. It needs a GPU and CuPy.
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import lmdb
import numpy as np

from dataserver_client import DataServerError, Loader
from dataserver_client import device as devices
from dataserver_client import transforms as T
from dataserver_client.device.transfer import Transfer, await_event, pinned_block

IMAGE_BYTES = 3 * 224 * 224
# A Datum's channels (3), height (224), width (224) and the length of its data, as protobuf.
DATUM_HEAD = bytes.fromhex("0803 10e001 18e001 22809809")
DATUM_LABEL = bytes.fromhex("2801")
WARM_UP_STEPS = 20


def write_database(path: str, records: int) -> None:
    random = np.random.default_rng(0)
    with lmdb.open(path, map_size=1 << 36, sync=False) as database, database.begin(write=True) as t:
        for number in range(records):
            t.put(b"%08d" % number, DATUM_HEAD + random.bytes(IMAGE_BYTES) + DATUM_LABEL)


def bare_rate(device: devices.Device, size: int, steps: int) -> float:
    """Bytes a second from one pinned block, by the device's clock."""
    block = pinned_block(device, size)
    with device.selected():
        target, stream, never = device.allocate(size), device.new_stream(), device.new_event()
        with closing(Transfer(device, stream)) as transfer:
            seconds = []
            for _ in range(steps):
                transfer.start([(target, block)], after=never)
                seconds.append(transfer.finish())
        device.free(target)
        device.free_event(never)
        device.free_stream(stream)
    return size / statistics.median(seconds)


def run(batches: Iterator[Any], device: devices.Device, steps: int, step_s: float) -> list[float]:
    """Seconds a step; then the shares of it spent in `next`, and until the batch could be used."""
    in_next_s = until_usable_s = 0.0
    with device.selected():
        usable, began = device.new_event(), time.perf_counter()
        for _ in range(steps):
            asked = time.perf_counter()
            next(batches)
            in_next_s += time.perf_counter() - asked
            device.record(usable, device.current_stream())
            await_event(device, usable)
            until_usable_s += time.perf_counter() - asked
            time.sleep(step_s)
        elapsed_s = time.perf_counter() - began
        device.free_event(usable)
    return [elapsed_s / steps, in_next_s / elapsed_s, until_usable_s / elapsed_s]


def measure(path: str, device: devices.Device, options: argparse.Namespace) -> None:
    size, steps = options.batch_size * IMAGE_BYTES, options.steps
    settings = {"device": options.device, "output": options.output, "shuffle": True}
    with Loader(
        path, options.batch_size, transforms=[T.Normalize(0.5, 0.25)], **settings
    ) as loader:
        batches = itertools.chain.from_iterable(itertools.repeat(loader))
        run(batches, device, WARM_UP_STEPS, 0)
        ratios = []
        print(f"{'round':<6}{'bare GB/s':>11}{'loader GB/s':>13}{'ratio':>7}{'delivered GB/s':>16}")
        for number in range(1, options.rounds + 1):
            bare = bare_rate(device, size, steps)
            before_s = loader.stats()["stages"]["copy"]["busy_s"]
            batch_s = run(batches, device, steps, 0)[0]
            rate = size * steps / (loader.stats()["stages"]["copy"]["busy_s"] - before_s)
            ratios.append(rate / bare)
            rates = f"{bare / 1e9:>11.2f}{rate / 1e9:>13.2f}{rate / bare:>7.2f}"
            print(f"{number:<6}{rates}{size / batch_s / 1e9:>16.2f}")
        print(f"Copy rate: {statistics.median(ratios):.0%} of a bare pinned copy (target: 90%).")
        step_s = max(1.5 * batch_s, options.step_ms / 1000)
        run(batches, device, WARM_UP_STEPS, step_s)
        _, in_next, until_usable = run(batches, device, steps, step_s)
        print(
            f"With a step of {step_s * 1000:.0f} ms the trainer waits {in_next:.2%} of its time in "
            f"next() (target: under 1%), and {until_usable:.2%} until the batch is normalized."
        )


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--output", default="cupy", choices=("cupy", "torch"))
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--step-ms", type=float, default=50, help="the shortest training step")
    options = parser.parse_args(arguments)
    try:
        device = devices.open_device(options.device, options.output)
        print(f"{device.name}, {options.output}, batches of {options.batch_size} x 3 x 224 x 224")
        with tempfile.TemporaryDirectory() as path:
            write_database(path, 8 * options.batch_size)
            measure(path, device, options)
    except DataServerError as error:
        print(f"The device benchmark cannot run: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
