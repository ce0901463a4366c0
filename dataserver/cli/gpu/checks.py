"""Compares the GPU route with the CPU's, byte for byte."""

import contextlib
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataserver.cli.output import echo
from dataserver_client import transforms as T
from dataserver_client.device import Device, kernels
from dataserver_client.loader import Loader
from dataserver_client.spec import DatasetSpec
from dataserver_client.transforms.policies import TIMM_OPERATIONS

NORMALIZE = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225), dtype="float16")
TRAINING = (T.RandomResizedCrop(224), T.RandomHorizontalFlip(), NORMALIZE)
# These settings make a loader ignore a launcher's rank variables, and skip bad records.
ALONE: dict[str, Any] = {"rank": 0, "world_size": 1, "on_error": "skip", "max_bad_records": 1 << 62}

_TIMM = T.TimmRandAugment([(name, 1, 7) for name in TIMM_OPERATIONS], 3, magnitude_std=2)
_FLOATS = T.Normalize(0.4, 0.3)
_BLUR = T.GaussianBlur((9, 5))

# These include augmentations, since no test without a GPU shows what a real one computes.
_RECIPES: dict[str, dict[str, Any]] = {
    "crop, flip and Normalize": {"transforms": TRAINING, "color": "rgb"},
    "bicubic resize and centre crop, BGR, NHWC": {
        "transforms": [T.Resize(128, "bicubic"), T.CenterCrop(112), T.Normalize()],
        "color": "bgr",
        "layout": "NHWC",
    },
    "augmentations": {
        "transforms": [
            T.RandomResizedCrop(48),
            T.Views(
                [T.ColorJitter(0.8, 0.8, 0.8, 0.3), T.RandomGrayscale(0.3), _BLUR],
                [T.RandAugment(4, 15), T.RandomRotation(40, "bilinear")],
                [_TIMM, NORMALIZE, _BLUR, T.RandomErasing(value="random"), _FLOATS],
            ),
        ],
        "color": "rgb",
    },
    "unequal sizes, padded": {
        "transforms": [T.RandomShortestSize((30, 40, 50), 70), NORMALIZE],
        "color": "rgb",
        "ragged": "pad",
    },
    "views, padding and floats, grey": {
        "transforms": T.Views(
            [T.Resize((40, 50), "nearest"), T.RandomCrop(48, 9, padding_mode="reflect")],
            [T.RandomResizedCrop(64), T.Normalize(0.5, 0.3), T.Resize(30, "bicubic")],
        ),
        "color": "gray",
    },
}
# This needs labels, which only the built-in files are sure to have.
_MIXING: dict[str, dict[str, Any]] = {
    "CutMix and MixUp": {
        "transforms": [T.RandomResizedCrop(48), T.Normalize(), T.CutMix(), T.MixUp()],
        "color": "rgb",
    },
}
_BATCH, _MOST_RECORDS = 32, 512
_ORDER_BATCHES, _LONGEST_DELAY_CYCLES = 300, 10_000_000


def same_bytes(
    title: str, spec: DatasetSpec, device: str, gpu: Device, most: int, mixes: bool = False
) -> bool:
    """Compare up to `most` records with each recipe, and print the results."""
    is_sound, batches = True, -(-min(most, _MOST_RECORDS) // _BATCH)
    for name, recipe in (_RECIPES | _MIXING if mixes else _RECIPES).items():
        with _both_routes(spec, device, min(most, _BATCH), recipe) as (cpu, loader), gpu.selected():
            pairs = itertools.islice(zip(loader, cpu, strict=True), batches)
            wrong = sum(not _is_same(*pair) for pair in pairs)
            stats, on_cpu = loader.stats(), cpu.stats()
        wrong += stats["bad_records"] != on_cpu["bad_records"]
        decode = stats["decode"]
        if not decode.get("gpu_records"):
            reasons = (
                decode.get("reason") or ", ".join(decode["cpu_reasons"]) or "all records are bad"
            )
            echo(
                f"{title}: the GPU decoded none of its records ({reasons}). Use a dataset of JPEGs."
            )
            return False
        verdict = "DIFFERENT BYTES" if wrong else "the same bytes"
        counts = f"{decode['gpu_records']:,} decoded by the kernels, {decode['cpu_records']:,} not"
        echo(f"{title}, {name}: {verdict} ({counts})")
        is_sound = is_sound and not wrong
    return is_sound


def stream_order(spec: DatasetSpec, device: str, gpu: Device) -> bool:
    """Take batches while the trainer's stream lags, and read them only at the end.

    A buffer that is written again before the trainer's stream has read it gives wrong bytes.
    """
    recipe = {"transforms": [T.RandomResizedCrop(64), NORMALIZE]}
    delays, taken = random.Random(0), []
    with _both_routes(spec, device, 4, recipe) as (cpu, loader), gpu.selected():
        batches = endless(loader)
        for _ in range(_ORDER_BATCHES):
            cycles = delays.choice([0, delays.randrange(_LONGEST_DELAY_CYCLES)])
            gpu.launch(kernels.DELAY, 1, [cycles], gpu.current_stream())
            taken.append(next(batches))
        wrong = sum(not _is_same(*pair) for pair in zip(taken, endless(cpu), strict=False))
    verdict = f"{wrong} WRONG" if wrong else "all correct"
    echo(f"{len(taken)} batches taken while the trainer's stream lags: {verdict}")
    return not wrong


def endless(loader: Loader) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.repeat(loader))


@contextlib.contextmanager
def _both_routes(
    spec: DatasetSpec, device: str, batch_size: int, recipe: dict[str, Any]
) -> Iterator[tuple[Loader, Loader]]:
    settings = {"shuffle": True, "pixel_cache": 0, **ALONE, **recipe}
    with (
        Loader(spec, batch_size, **settings) as cpu,
        Loader(spec, batch_size, device=device, decode="gpu", **settings) as gpu,
    ):
        yield cpu, gpu


def _is_same(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))
    if not isinstance(theirs, np.ndarray):
        return bool(ours == theirs)
    ours = ours if isinstance(ours, np.ndarray) else ours.get()
    if not theirs.size:  # A batch of only bad records has no defined shape.
        return not ours.size
    return (ours.dtype, ours.shape, ours.tobytes()) == (
        theirs.dtype,
        theirs.shape,
        theirs.tobytes(),
    )
