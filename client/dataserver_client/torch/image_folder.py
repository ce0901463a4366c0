"""Describes an ImageFolder to the daemon, if nothing of the user's would run in loading it."""

import os
import pathlib
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils import data

import torch
from dataserver_client.common.schema import Indices
from dataserver_client.torch.pipelines import TranslatedPipeline, translate
from dataserver_client.torch.samplers import as_indices
from dataserver_client.usercode import patches
from dataserver_client.usercode.patches import NeedsPython
from dataserver_client.usercode.pickles import label_of

_FOLDERS = "torchvision.datasets.folder"
_CLASSES = ("ImageFolder", "DatasetFolder", "ImageNet")
_PLAIN_INDICES = (list, tuple, range, np.ndarray, torch.Tensor)
_PATHS, _LABELS = (str, pathlib.PosixPath), (int, np.int64)
_LIGHTNING_SEEDERS = ("lightning.fabric.utilities.seed", "lightning_fabric.utilities.seed")


@dataclass(frozen=True)
class FolderDescription:
    """All that decides an ImageFolder's samples."""

    root: str
    pipeline: TranslatedPipeline
    max_pixels: int | None
    samples: list[Any]
    subsets: tuple[Any, ...]  # each Subset's indices, from the outside in

    def snapshot(self) -> "FolderDescription":
        """A copy that later edits do not reach, as they would not reach torch's workers."""
        subsets = tuple(np.array(np.asarray(indices)) for indices in self.subsets)
        return FolderDescription(
            self.root, self.pipeline, self.max_pixels, list(self.samples), subsets
        )

    def select(self, keys: Any) -> tuple[Indices, list[Any]] | None:
        """Return the indices and samples for a batch's keys, or None if a key is not an index."""
        indices = chosen = as_indices(keys, len(self.subsets[0] if self.subsets else self.samples))
        for subset, inner in zip(self.subsets, (*self.subsets[1:], self.samples), strict=False):
            if chosen is not None:
                chosen = as_indices([subset[at] for at in chosen.tolist()], len(inner))
        if indices is None or chosen is None:
            return None
        return indices, [self.samples[at] for at in chosen.tolist()]


def describe_folder(loader: Any) -> FolderDescription:
    """Raise NeedsPython unless every part of the loader has exactly a class that we know."""
    folder, subsets = unwrap(loader.dataset)
    module, pillow = sys.modules.get(_FOLDERS), sys.modules.get("PIL.Image")
    known = (getattr(sys.modules.get("torchvision.datasets"), name, None) for name in _CLASSES)
    if not module or not pillow or type(folder) not in known:
        raise NeedsPython(f"{label_of(folder)} is not a plain ImageFolder")
    objections = {
        "it has its own loader": folder.loader not in (module.default_loader, module.pil_loader)
        or sys.modules["torchvision"].get_image_backend() != "PIL",
        "it has a target_transform": folder.target_transform is not None,
        "it has no transform": folder.transform is None,
        "its samples are not a plain list": type(folder.samples) is not list,
        "its root is not a path": not isinstance(folder.root, _PATHS),
        "batch_size is None": loader.batch_sampler is None,
        "it has its own collate_fn": loader.collate_fn is not data.default_collate,
        "it has a worker_init_fn": not _is_known_init(loader.worker_init_fn),
        "Pillow is set to load truncated images": getattr(
            sys.modules.get("PIL.ImageFile"), "LOAD_TRUNCATED_IMAGES", False
        ),
    }
    for objection, holds in objections.items():
        if holds:
            raise NeedsPython(objection)
    _require_unpatched(folder)
    # Pillow raises an error only for images of more than twice its limit.
    most = pillow.MAX_IMAGE_PIXELS and max(int(2 * pillow.MAX_IMAGE_PIXELS), 1)
    pipeline = translate(folder.transform, exactly=not loader._accelerates)
    root = folder.split_folder if type(folder).__name__ == "ImageNet" else folder.root
    return FolderDescription(os.fspath(root), pipeline, most, folder.samples, subsets)


def unwrap(dataset: Any) -> tuple[Any, tuple[Any, ...]]:
    """Return the dataset inside any plain Subsets, and their indices."""
    subsets = []
    while type(dataset) is data.Subset and type(dataset.indices) in _PLAIN_INDICES:
        if any(callable(getattr(data.Subset, name, None)) for name in vars(dataset)):
            break
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    return dataset, tuple(subsets)


def split_samples(samples: list[Any]) -> tuple[list[str], list[int]]:
    """Paths and labels. Raises NeedsPython for entries that could change in place."""
    if set(map(type, samples)) - {tuple} or set(map(len, samples)) - {2}:
        raise NeedsPython("its samples are not all (path, label) tuples")
    paths, labels = [sample[0] for sample in samples], [sample[1] for sample in samples]
    if not set(map(type, paths)).issubset(_PATHS):
        raise NeedsPython("its samples are not all paths")
    if not set(map(type, labels)).issubset(_LABELS):
        raise NeedsPython("its labels are not all integers")
    return list(map(str, paths)), labels


def _is_known_init(function: Any) -> bool:
    """Lightning adds a worker_init_fn that only seeds the global generators."""
    function = getattr(function, "func", function)
    homes = (sys.modules.get(name) for name in _LIGHTNING_SEEDERS)
    return function is None or any(
        function is getattr(home, "pl_worker_init_function", None) for home in homes
    )


def _require_unpatched(folder: Any) -> None:
    patches.require_unpatched_object(folder)
    if hasattr(folder, "__getitems__"):
        raise NeedsPython("it has been given a __getitems__")
    patches.require_unpatched_modules(_FOLDERS)
    collate = sys.modules[data.default_collate.__module__]
    collators = collate.default_collate_fn_map
    used = {kind: collators.get(kind) for kind in (torch.Tensor, int, tuple)}
    patches.require_unpatched("default_collate_fn_map", used)
    patches.require_unpatched("Subset", vars(data.Subset))
    # The daemon decodes with a Pillow of its own, whose readers the script has not changed.
    patches.require_unpatched_pillow()
