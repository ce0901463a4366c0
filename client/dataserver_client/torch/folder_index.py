"""The daemon's record number for each file of a folder."""

import itertools
import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataserver_client.common.schema import Indices
from dataserver_client.loader import Loader
from dataserver_client.torch.image_folder import split_samples
from dataserver_client.usercode.patches import NeedsPython

ABSENT = -1

_KEYS_A_BATCH = 8192


class FolderListing:
    """A folder's files, kept as hashes, since a million paths in a dict would take 200 MB."""

    def __init__(self, root: str, workers: int | None, memory: int | None) -> None:
        self.place = root, os.path.abspath(root)
        prefix = os.path.join(root, "")
        # Naming one stored field keeps the daemon from reading the others, which are the images.
        settings: dict[str, Any] = {"format": "folder", "fields": ["key", "label"], "world_size": 1}
        with Loader(root, _KEYS_A_BATCH, workers=workers, memory=memory, **settings) as loader:
            hashes = _hashes([prefix + key for batch in loader for key in batch.key])
            self.fingerprint: str = loader.state_dict()["fingerprint"]
        self.length = len(hashes)
        self._records = np.argsort(hashes)
        self._hashes = hashes[self._records]
        self._checked: list[Any] = []
        if (self._hashes[1:] == self._hashes[:-1]).any():
            raise NeedsPython("two of its file names have the same hash")

    def records(self, paths: Sequence[str]) -> Indices:
        """The record of each path, or ABSENT for a path that is not listed."""
        hashes = _hashes(paths)
        order = np.argsort(hashes)  # sorted queries stay in the CPU's cache
        places = np.empty_like(order)
        places[order] = np.searchsorted(self._hashes, hashes[order])
        places = np.minimum(places, len(self._hashes) - 1)
        return np.where(self._hashes[places] == hashes, self._records[places], ABSENT)

    def require(self, samples: list[Any]) -> None:
        """Raise NeedsPython unless all samples are listed. Skip those that were checked before.

        They are compared by identity, since a label of 1.0 equals 1 but gives another batch.
        """
        differs = map(operator.is_not, samples, self._checked)
        new = [*itertools.compress(samples, differs), *samples[len(self._checked) :]]
        paths, _ = split_samples(new)
        for at in np.flatnonzero(self.records(paths) == ABSENT)[:1]:
            raise NotListed(f"{paths[at]} is not among the images that dataserver finds there")
        self._checked = list(samples)


class NotListed(NeedsPython):
    pass


def _hashes(paths: Sequence[str]) -> Indices:
    return np.fromiter(map(hash, paths), np.int64, len(paths))
