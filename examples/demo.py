"""A daemon feeds two trainer processes: `python examples/demo.py [DATA]`.

Without DATA, it packs generated pictures into an LMDB. All that it makes is removed at the end.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from dataserver_client import DataServerError, Loader
from dataserver_client import transforms as T

DATASERVER = [sys.executable, "-m", "dataserver"]
TRAINERS, PICTURES, STEP_S = 2, 256, 0.01


def train(rank, server, name, crop, seconds):
    """All that a trainer needs. Each would have its own GPU, and pass device="cuda"."""
    steps = [T.RandomResizedCrop(224), T.RandomHorizontalFlip()] if crop else None
    with Loader(
        name,
        server=server,
        batch_size=32,
        shuffle=True,
        transforms=steps,
        rank=rank,
        world_size=TRAINERS,
        last="wrap",
        on_error="skip",
        timeout=30,
    ) as loader:
        deadline = None
        while deadline is None or time.monotonic() < deadline:
            for batch in loader:
                time.sleep(STEP_S)  # the model's step goes here
                if deadline is None:
                    print(f"trainer {rank} gets {form_of(batch)}\n", end="", flush=True)
                    deadline = time.monotonic() + seconds
                if time.monotonic() >= deadline:
                    break
        stats = loader.stats()
    print(f"trainer {rank} took {stats['records']:,} records, {stats['rate']:,.0f}/s\n", end="")


def form_of(batch):
    if hasattr(batch, "_fields"):
        return ", ".join(f"{name}: {form_of(value)}" for name, value in batch._asdict().items())
    return f"{batch.dtype} {batch.shape}" if hasattr(batch, "shape") else type(batch).__name__


def make_pictures(folder):
    random = np.random.default_rng(0)
    for number in range(PICTURES):
        colours = random.integers(0, 128, (6, 8, 3), np.uint8)
        colours[..., number % 3] += 127
        size = random.integers(320, 480), random.integers(240, 360)
        path = folder / ("red", "green", "blue")[number % 3] / f"{number:03d}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(colours).resize(size, Image.Resampling.BILINEAR).save(path, quality=90)


@contextlib.contextmanager
def running(*command, **options):
    """In a session of its own, so that Ctrl-C reaches only this script, which then ends it."""
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def dataserver(*arguments):
    print("\n$ dataserver", *arguments, flush=True)
    with running(*DATASERVER, *arguments) as process:
        if process.wait():
            sys.exit(process.returncode)


def choose(data):
    """What to serve, the dataset's name, and whether its images need cropping to one size."""
    with running(*DATASERVER, "inspect", data, "--json", stdout=subprocess.PIPE) as process:
        found = json.load(process.stdout)
    if "datasets" in found:  # a config file or a net: take its first
        served, (name, found) = data, next(iter(found["datasets"].items()))
    else:
        served, name = f"train={data}", "train"
    varied = any(field["kind"] == "image" and not field["shape"] for field in found["fields"])
    return served, name, varied and not found["transforms"]


def demo(folder, data, seconds):
    os.environ["DATASERVER_CACHE_DIR"] = str(folder / "cache")
    if data is None:
        data = folder / "train_lmdb"
        make_pictures(folder / "pictures")
        dataserver("pack", folder / "pictures", data)
    dataserver("inspect", data)
    served, name, crop = choose(data)
    server = f"ipc://{folder}/socket"
    print(f"\n$ dataserver serve {served} --listen {server}", flush=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(running(*DATASERVER, "serve", served, "--listen", server))
        trainers = [
            stack.enter_context(running(sys.executable, __file__, "--trainer", json.dumps(job)))
            for job in ([rank, server, name, crop, seconds] for rank in range(TRAINERS))
        ]
        if any(trainer.wait() for trainer in trainers):
            sys.exit("a trainer failed; its message is above")
        dataserver("status", "--server", server)


def leave(number, frame):
    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, signal.SIG_IGN)  # a second Ctrl-C must not cut the cleaning short
    sys.exit(128 + number)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", metavar="DATA", nargs="?", help="a dataset of any kind")
    parser.add_argument("--seconds", type=float, default=4.0, help="how long the trainers run")
    parser.add_argument("--trainer", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.trainer:
        try:
            return train(*arguments.trainer)
        except DataServerError as error:
            sys.exit(str(error))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, leave)
    with tempfile.TemporaryDirectory(prefix="dataserver-") as folder:
        return demo(Path(folder), arguments.data or None, arguments.seconds)


if __name__ == "__main__":
    main()
