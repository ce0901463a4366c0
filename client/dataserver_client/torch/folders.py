"""Decides whether the daemon can read an ImageFolder itself and give the very same samples."""

import contextlib
import os
import random
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils import data

import torch
from dataserver_client.errors import DataServerError
from dataserver_client.loader import Loader
from dataserver_client.schema import Indices
from dataserver_client.torch.samplers import as_indices
from dataserver_client.transforms import Transform
from dataserver_client.usercode.translating import transform_list

_KEYS_A_BATCH = 8192
_EIGHT_BIT = (".jpg", ".jpeg", ".bmp", ".webp")
_PNG_DEPTH = slice(24, 25)
_SEEDING = {"torch", "np", "numpy", "random", "seed", "manual_seed", "initial_seed", "int"}


class Unsure(Exception):
    """Says why the dataset must run as Python."""


@dataclass(frozen=True)
class Folder:
    root: str
    transforms: tuple[Transform, ...]
    records: Indices  # for each index of the dataset
    labels: Indices  # for each record
    lister: Loader | None  # keeps the daemon and its listing until the real loader has them


def folder_of(loader: Any, workers: int | None) -> Folder:
    dataset, chosen = _unwrapped(loader.dataset)
    _check_plain(dataset, loader)
    samples = dataset.samples if chosen is None else [dataset.samples[at] for at in chosen.tolist()]
    if not all(len(sample) == 2 and type(sample[1]) is int for sample in samples):
        raise Unsure("its labels are not all Python integers")
    if not all(isinstance(sample[0], str | os.PathLike) for sample in samples):
        raise Unsure("its samples are not all paths")
    paths = [os.fspath(sample[0]) for sample in samples]
    if odd := next((path for path in paths if not _has_eight_bits(path)), None):
        raise Unsure(f"{odd} may have more than 8 bits, which Pillow would clip")
    _check_result(dataset, paths[0])
    root = os.fspath(dataset.root)
    try:
        transforms = transform_list(dataset.transform)
        lister = Loader(
            root, _KEYS_A_BATCH, format="folder", fields=["key"], world_size=1, workers=workers
        )
        keys = (key for batch in lister for key in batch.key)
        prefix = os.path.join(root, "")
        numbers = {prefix + key: record for record, key in enumerate(keys)}
    except DataServerError as error:
        raise Unsure(str(error)) from None
    if absent := next((path for path in paths if path not in numbers), None):
        raise Unsure(f"{absent} is not among the images that dataserver finds in {root}")
    records = np.array([numbers[path] for path in paths], np.int64)
    given, labels = np.array([sample[1] for sample in samples]), np.zeros(len(numbers), np.int64)
    labels[records] = given
    if (labels[records] != given).any():
        raise Unsure("it lists one file with two labels")
    return Folder(os.path.abspath(root), transforms, records, labels, lister)


def _unwrapped(dataset: Any) -> tuple[Any, Indices | None]:
    if type(dataset) is not data.Subset:
        return dataset, None
    inner, chosen = _unwrapped(dataset.dataset)
    if not _is_folder(inner):
        return inner, None
    indices = as_indices(dataset.indices, len(dataset.dataset))
    if indices is None:
        raise Unsure("its Subset's indices are not record numbers")
    return inner, indices if chosen is None else chosen[indices]


def _is_folder(dataset: Any) -> bool:
    module, kind = sys.modules.get("torchvision.datasets.folder"), type(dataset)
    return module is not None and all(
        getattr(kind, name, None) is getattr(module.DatasetFolder, name, None)
        for name in ("__getitem__", "__getitems__", "__len__")
    )


def _check_plain(dataset: Any, loader: Any) -> None:
    if not _is_folder(dataset):
        raise Unsure("it is not a plain ImageFolder")
    module, modules = sys.modules["torchvision.datasets.folder"], sys.modules
    objections = {
        "it has its own loader": dataset.loader not in (module.default_loader, module.pil_loader)
        or modules["torchvision"].get_image_backend() != "PIL",
        "it has a target_transform": dataset.target_transform is not None,
        "it has no transform": dataset.transform is None,
        "batch_size is None": loader.batch_sampler is None,
        "it has its own collate_fn": loader.collate_fn is not data.default_collate,
        "worker_init_fn may do more than seed": loader.num_workers
        and not _only_seeds(loader.worker_init_fn),
        "Pillow is set to load truncated images": getattr(
            modules.get("PIL.ImageFile"), "LOAD_TRUNCATED_IMAGES", False
        ),
        "torch's default dtype is not float32": torch.get_default_dtype() != torch.float32,
    }
    for objection, holds in objections.items():
        if holds:
            raise Unsure(objection)


def _only_seeds(start: Any) -> bool:
    start = getattr(start, "func", start)
    if start is None or getattr(start, "__name__", "") == "pl_worker_init_function":
        return True
    code = getattr(start, "__code__", None)
    return code is not None and not code.co_freevars and set(code.co_names) <= _SEEDING


def _has_eight_bits(path: str) -> bool:
    name = path.lower()
    if not name.endswith(".png"):
        return name.endswith(_EIGHT_BIT)
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(_PNG_DEPTH.stop)[_PNG_DEPTH] != b"\x10"
    except OSError:
        return True  # reported when its turn comes


def _check_result(dataset: Any, path: str) -> None:
    """Only an image tensor is batched by the daemon just as default_collate would."""
    try:
        with _generators_kept():
            result = dataset.transform(dataset.loader(path))
    except Exception as error:
        raise Unsure(f"its first sample raised {error!r}") from None
    if not isinstance(result, torch.Tensor) or result.ndim != 3 or len(result) > 4:
        raise Unsure("its transform does not give one (channels, height, width) tensor")


@contextlib.contextmanager
def _generators_kept() -> Iterator[None]:
    python, numpy, own = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(own)
