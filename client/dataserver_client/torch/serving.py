"""The Loader behind a DataLoader, for its dataset and sampler as they are at one moment."""

from collections.abc import Iterator
from typing import Any

from torch.utils import data

import torch
from dataserver_client.batches import Shaper
from dataserver_client.connection.endpoints import runtime_folder
from dataserver_client.courses.base import Course
from dataserver_client.feeding.slots import MAX_HELD
from dataserver_client.loader import Loader, _Batches
from dataserver_client.protocol.messages import MAX_SLOTS, Opened
from dataserver_client.ranks import find_ranks, local_size
from dataserver_client.schedules.base import State
from dataserver_client.schema import Columns, Indices
from dataserver_client.torch.folders import Unsure, folder_of
from dataserver_client.torch.iterating import Iterated
from dataserver_client.torch.samplers import Sampled, Sampling, sampler_of
from dataserver_client.torch.working import Work
from dataserver_client.usercode.map_style import ship_batched

_LEAST_PREFETCH, _MOST_PREFETCH = 4, MAX_SLOTS - MAX_HELD - 2
_MOST_WORKERS = 1024


class Served(Loader):
    def __init__(self, loader: Any, sampling: Sampling | None, seed: int) -> None:
        job = find_ranks(None, None)
        # All ranks of a host share the daemon's workers, where each would have had its own.
        workers = min(loader.num_workers * local_size(job.world_size), _MOST_WORKERS) or None
        ahead = loader.num_workers * (loader.prefetch_factor or 0)
        source: Any
        settings: dict[str, Any] = {}
        try:
            folder = folder_of(loader, workers)
        except Unsure as reason:
            work = Work(loader, seed, str(runtime_folder() / "workers.lock"))
            source, records = ship_batched(work, loader.dataset), None
            self._labels = self._lister = None
            self.route = {"route": "python", "reason": str(reason)}
        else:
            source, records = folder.root, folder.records
            settings = {"format": "folder", "fields": ("image", "record")}
            settings["transforms"] = folder.transforms
            self._labels, self._lister = folder.labels, folder.lister
            self.route = {"route": "built-in"}
        sampler = sampler_of(loader)
        self.course: Sampled | Iterated
        if sampling:
            self.course = Sampled(sampling, records)
            settings |= {"batch_size": sampling.batch_size, "shuffle": bool(sampling.shuffle)}
        else:
            own = sampler.generator if type(sampler) is data.WeightedRandomSampler else None
            self.course = Iterated(loader, own, records, job, type(sampler).__name__)
        super().__init__(
            source,
            seed=seed,
            rank=sampling.rank if sampling else 0,
            world_size=sampling.world_size if sampling else 1,
            prefetch=min(max(ahead, _LEAST_PREFETCH), _MOST_PREFETCH),
            output="torch",
            workers=workers,
            timeout=loader.timeout or None,
            **settings,
        )

    def take_over(self, earlier: "Served") -> None:
        """Go on counting epochs, and time, where that one stopped."""
        self._describe()  # before the other lets go of the daemon
        self._epochs, self._meter = earlier._epochs, earlier._meter

    def begun(self) -> tuple[Iterator[Any], int]:
        """A pass that has its start already, and its epoch."""
        batches = _Batches(self)
        batches._pass = current = self._begin()
        return batches, current.start.epoch

    def move_to(self, epoch: int) -> None:
        """Unlike `set_epoch`, this forgets a loaded position."""
        self._epochs.load(State(epoch))

    def let_go(self) -> None:
        self._lister = None
        self._disconnect()

    def hold_order(self, epoch: int | None) -> None:
        if isinstance(self.course, Sampled) and self.course.held_epoch != epoch:
            self.course.held_epoch = epoch
            self._disconnect()  # what was prefetched is in another order

    def _course(self) -> Course:
        return self.course

    def _new_shaper(self) -> Shaper:
        self._lister = None
        if self._labels is None:
            return Shaper(self._describe(), "torch", trusted=True, like_torch=True)
        return _Labelling(self._describe(), self._labels)


class _Labelling(Shaper):
    """The labels are those of the dataset's `samples`, whatever the folders are called."""

    def __init__(self, opened: Opened, labels: Indices) -> None:
        super().__init__(opened, "torch", trusted=True, like_torch=True)
        self._labels = labels

    def __call__(self, columns: Columns) -> Any:
        image, _ = super().__call__(columns)
        return [image, torch.from_numpy(self._labels[columns["record"]])]
