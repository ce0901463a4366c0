"""An epoch from contiguous blocks, against gathering each batch by index.

Run `python benchmarks/stripes.py` for the host, or with `--device cuda` for a GPU.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from dataserver_client import Clustered, DataServerError, Loader
from dataserver_client import device as devices
from dataserver_client.device.transfer import address_of, await_event

Epoch = Callable[[], object]
GATHER = "gather by index"


def spiral_scan(frames: int, side: int) -> dict[str, Any]:
    number = np.arange(frames)
    turns = np.sqrt(number) * np.exp(2.399963j * number)
    return {
        "data": np.random.default_rng(0).random((frames, side, side), np.float32),
        "position": np.stack([turns.real, turns.imag], axis=1).astype(np.float32),
    }


def gathering(scan: dict[str, Any], plan: Any, send: Callable[[Any], Any]) -> Epoch:
    """What a solver does with arrays in the order of collection."""
    batches = [plan.order[rows.start : rows.stop] for rows in plan.ranges]

    def epoch() -> None:
        for records in batches:
            for array in scan.values():
                send(array[records])

    return epoch


def draining(loader: Loader) -> Epoch:
    return lambda: sum(1 for _ in loader)


def measure(options: argparse.Namespace, stack: ExitStack) -> dict[str, float]:
    """The median seconds of an epoch each way. The ways take turns, after one epoch unmeasured."""
    scan, batches = spiral_scan(options.frames, options.side), Clustered(count=options.count)
    device = devices.open_device(options.device, "cupy") if options.device else None

    def send(array: Any) -> None:
        if device:  # as cupy.asarray does, from memory that is not pinned
            with device.selected():
                _, target = device.empty(array.shape, array.dtype.name)
                device.copy_in(target, address_of(array), array.nbytes, device.current_stream())

    def timed(epoch: Epoch) -> float:
        began = time.perf_counter()
        epoch()
        if device:
            with device.selected():
                device.record(done := device.new_event(), device.current_stream())
                await_event(device, done)
                device.free_event(done)
        return time.perf_counter() - began

    streamed, resident = (
        stack.enter_context(Loader(scan, batches=batches, resident=keep, device=options.device))
        for keep in (False, True)
    )
    ways = {
        GATHER: gathering(scan, streamed.plan, send),
        "contiguous blocks": draining(streamed),
        "resident blocks": draining(resident),
    }
    rounds = [[timed(way) for way in ways.values()] for _ in range(options.rounds + 1)]
    return dict(zip(ways, map(statistics.median, zip(*rounds[1:], strict=True)), strict=True))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help='"cuda" or "cuda:N"; the host if left out')
    parser.add_argument("--frames", type=int, default=4000)
    parser.add_argument("--side", type=int, default=128)
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args(arguments)
    try:
        with ExitStack() as stack:
            seconds = measure(options, stack)
    except DataServerError as error:
        print(f"The stripes benchmark cannot run: {error}", file=sys.stderr)
        return 1
    print(
        f"{options.frames:,} frames of {options.side} x {options.side} float32 in {options.count} "
        f"batches, on {options.device or 'the host'}; medians of {options.rounds} epochs"
    )
    print(f"{'':<20}{'ms an epoch':>12}{'speed-up':>10}")
    for name, epoch_s in seconds.items():
        print(f"{name:<20}{epoch_s * 1000:>12.2f}{seconds[GATHER] / epoch_s:>9.1f}x")
    return 0


if __name__ == "__main__":
    sys.exit(main())
