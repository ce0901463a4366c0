"""One trainer of the soak: `client.py NUMBER FOLDER ENDPOINT`. It runs until it is killed.

It checks every batch against FOLDER/expected.json, and counts them in its cell of FOLDER/counts.
"""

import itertools
import json
import logging
import random
import sys
import time
from collections import deque
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from dataserver_client import Loader
from dataserver_client import transforms as T
from support.daemon import digest

EPOCHS = 3
RECIPES = [
    ("raw", {"batch_size": 16, "color": "bgr"}),
    ("raw", {"batch_size": 7, "color": "rgb", "transforms": [T.RandomCrop(40), T.Normalize()]}),
    ("raw", {"batch_size": 32, "color": "gray", "layout": "NHWC", "rank": 1, "world_size": 2}),
    ("photos", {"batch_size": 8, "transforms": T.RandomResizedCrop(48)}),
    ("photos", {"batch_size": 12, "transforms": [T.Resize(64), T.RandomCrop(56)], "prefetch": 8}),
    ("photos", {"batch_size": 5, "transforms": T.CenterCrop(48), "fields": ("image", "key")}),
    ("flawed", {"batch_size": 9, "on_error": "skip", "shuffle": "blocks"}),
    ("flawed", {"batch_size": 8, "on_error": "replace", "prefetch": 1}),
]
VARIANTS = 2 * len(RECIPES)  # so that under 32 clients each has a twin


def loader_for(variant, endpoint):
    seed, recipe = divmod(variant, len(RECIPES))
    name, options = RECIPES[recipe]
    # With a timeout, a loader that is made while the daemon is away waits for it too.
    return Loader(name, server=endpoint, seed=seed, timeout=120, **{"shuffle": True, **options})


def main():
    number, folder, endpoint = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]
    logging.disable(logging.WARNING)
    expected = json.loads((folder / "expected.json").read_text())[number % VARIANTS]
    counts, chance = np.memmap(folder / "counts", np.int64), random.Random(number)
    held = deque()
    while True:
        with loader_for(number % VARIANTS, endpoint) as loader:
            for _ in range(chance.randrange(1, 30)):
                epoch = chance.randrange(EPOCHS)
                loader.set_epoch(epoch)
                steps = chance.choice([None, None, 2])
                pairs = itertools.zip_longest(loader, expected[epoch])
                for batch, wanted in itertools.islice(pairs, steps):
                    if batch is None:
                        sys.exit(f"client {number}: epoch {epoch} ended early")
                    held.append((batch, wanted))
                    # Some hold their batches for a while, so that an overwritten one shows.
                    for each, theirs in (held[0], held[-1]):
                        if digest(each) != theirs:
                            sys.exit(f"client {number}: a wrong batch in epoch {epoch}")
                    if len(held) > number % 7:
                        held.popleft()
                    counts[number] += 1
                    time.sleep(chance.choice([0.0, 0.02, 0.1]))


if __name__ == "__main__":
    main()
