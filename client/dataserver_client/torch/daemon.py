"""Has the embedded daemon make an ImageFolder's batches."""

import logging
import os
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import torch
from dataserver_client.connection.server_pool import Cancelled
from dataserver_client.errors import DataChangedError, DatasetError, LimitError, UsageError
from dataserver_client.prefetch.error_policy import ErrorPolicy
from dataserver_client.prefetch.fetcher import MAX_HELD, Fetcher, PendingBatch
from dataserver_client.protocol.messages import MAX_SLOTS, Member, Recipe
from dataserver_client.ranks import find_ranks, local_size
from dataserver_client.sampling.base import BatchIndices
from dataserver_client.stats import Meter
from dataserver_client.targets import find_target
from dataserver_client.torch.fetcher import BatchFetcher, FetchResult, request_for
from dataserver_client.torch.folder_index import ABSENT, FolderListing, NotListed
from dataserver_client.torch.image_folder import FolderDescription, describe_folder, split_samples
from dataserver_client.torch.patches import NeedsPython
from dataserver_client.torch.sampler_pass import SampledIndices, SamplerPass
from dataserver_client.transforms import to_dict

log = logging.getLogger("dataserver")

_LEAST_PREFETCH, _MOST_PREFETCH = 4, MAX_SLOTS - MAX_HELD - 2
_MOST_WORKERS = 1024


class _RouteConnection:
    """The folder, opened for one pipeline and seed. Opening makes the daemon look for changes."""

    def __init__(self, folder: FolderDescription, seed: int, loader: Any, meter: Meter) -> None:
        self.settings = _settings(folder)
        self.process_id = os.getpid()
        spec = {"format": "folder", "max_pixels": folder.max_pixels}
        origin = find_target(folder.root, None, spec)
        transforms = tuple(map(to_dict, folder.pipeline.transforms))
        recipe = Recipe(("image",), transforms, seed=seed, like_pillow=True)
        servers = origin.connect(recipe, Member(workers=_workers(loader)), loader.timeout or None)
        self.close = weakref.finalize(self, servers.close)
        self.fingerprint = servers.open().fingerprint
        self.fetcher = Fetcher(servers, meter, ErrorPolicy(origin.name, "raise", None), seed)


class DaemonRoute:
    """What a loader keeps between passes."""

    def __init__(self) -> None:
        self.listing: FolderListing | None = None
        self.in_trainer = 0  # how many batches the dataset itself had to load
        self._latest: _RouteConnection | None = None  # it keeps the daemon and its caches alive

    def check(self, loader: Any) -> FolderDescription:
        """Raises NeedsPython unless the daemon can serve the loader as it is now."""
        folder = describe_folder(loader)
        if self.listing and self.listing.place == (folder.root, os.path.abspath(folder.root)):
            try:
                self.listing.require(folder.samples)
            except NotListed:
                pass  # the folder may have grown
            else:
                return folder
        self.list_folder(folder.root, loader).require(folder.samples)
        return folder

    def list_folder(self, root: str, loader: Any) -> FolderListing:
        try:
            self.listing = FolderListing(root, _workers(loader))
        except (DatasetError, UsageError) as error:
            raise NeedsPython(str(error)) from None
        return self.listing

    def connect(
        self, folder: FolderDescription, seed: int, loader: Any, meter: Meter
    ) -> tuple[_RouteConnection, FolderListing]:
        self._latest = connection = _RouteConnection(folder, seed, loader, meter)
        listing = self.listing
        place = folder.root, os.path.abspath(folder.root)
        if not listing or (listing.place, listing.fingerprint) != (place, connection.fingerprint):
            listing = self.list_folder(folder.root, loader)
        if listing.fingerprint != connection.fingerprint:
            raise DataChangedError(f"{folder.root} is changing")
        return connection, listing

    def close(self) -> None:
        if self._latest:
            self._latest.close()


class _Asked(NamedTuple):
    batch: SampledIndices
    ticket: PendingBatch | None  # None if the daemon cannot make it
    labels: Any = None
    reason: str = ""


class DaemonPass(Iterator[FetchResult]):
    """The daemon makes every batch that it can make exactly, and the dataset itself any other.

    So an odd file or index gives torch's batch or torch's error, whatever is odd about it.
    """

    def __init__(
        self,
        loader: Any,
        route: DaemonRoute,
        folder: FolderDescription,
        sampler: SamplerPass,
        meter: Meter,
    ) -> None:
        self._loader, self._route, self._sampler, self._meter = loader, route, sampler, meter
        self._folder = folder
        ahead = loader.num_workers * (loader.prefetch_factor or 0)
        self._depth = ahead and min(max(ahead, _LEAST_PREFETCH), _MOST_PREFETCH)
        self._link: tuple[_RouteConnection, FolderListing] | None = None
        self._asked: deque[_Asked] = deque()
        self._batches = sampler.untaken()

    def __next__(self) -> FetchResult:
        try:
            for _ in range(2):
                try:
                    return self._next()
                except DataChangedError as error:  # torch would read the files as they are now
                    self._disconnect()
                    reason = str(error)
            batch = next(self._batches)
        except StopIteration:
            raise
        except BaseException:
            self._disconnect()
            raise
        self._disconnect()
        return self._load_here(batch, reason)

    def _next(self) -> FetchResult:
        if self._link and not (
            self._link[0].close.alive and self._link[0].process_id == os.getpid()
        ):
            self._disconnect()
        self._fill(max(self._depth, 1))
        if not self._asked:
            raise StopIteration
        batch, ticket, labels, reason = self._asked.popleft()
        images = None
        if ticket:
            images, reason = self._collect(ticket)
        self._fill(self._depth)
        if images is None:
            return self._load_here(batch, reason)
        images = torch.from_numpy(images).view(self._folder.pipeline.dtype)
        return FetchResult(batch.number, [images, torch.from_numpy(labels)])

    def _fill(self, count: int) -> None:
        while len(self._asked) < count and (batch := next(self._batches, None)):
            try:
                self._asked.append(self._ask(batch))
            except (NeedsPython, LimitError, OverflowError) as reason:
                self._asked.append(_Asked(batch, None, reason=str(reason)))

    def _ask(self, batch: SampledIndices) -> _Asked:
        if not self._depth:  # with num_workers=0, torch shows every change from the next batch on
            self._folder = describe_folder(self._loader)
            if self._link and self._link[0].settings != _settings(self._folder):
                self._link = None
        selected = self._folder.select(batch.index)
        if selected is None:
            raise NeedsPython("its keys are not all indices of the dataset")
        paths, labels = split_samples(selected[1])
        if self._link is None:
            seed = self._sampler.seed
            self._link = self._route.connect(self._folder, seed, self._loader, self._meter)
        connection, listing = self._link
        records = listing.records(paths)
        for at in np.flatnonzero(records == ABSENT)[:1]:
            raise NeedsPython(f"{paths[at]} is not among the images that dataserver finds there")
        labelled = np.array(labels, np.int64)
        step = BatchIndices(
            records, self._sampler.positions(batch, selected[0]), self._sampler.start.epoch
        )
        return _Asked(batch, connection.fetcher.request(step, range(0)), labelled)

    def _collect(self, ticket: PendingBatch) -> tuple[Any, str]:
        """The images, or None and the reason."""
        assert self._link is not None
        fetcher, timeout_s = self._link[0].fetcher, self._loader.timeout
        deadline = time.monotonic() + (timeout_s or float("inf"))
        try:
            fetcher.wait([ticket], lambda: time.monotonic() > deadline and bool(self._depth))
        except Cancelled:
            raise RuntimeError(f"DataLoader timed out after {timeout_s} seconds") from None
        try:
            made = fetcher.collect(ticket)
        except (UsageError, LimitError) as error:  # such as images of several sizes
            return None, str(error)
        if made.bad:
            return None, f"{made.bad[0][1].key}: {made.bad[0][1].reason}"
        return made.columns["image"], ""

    def _load_here(self, batch: SampledIndices, reason: str) -> FetchResult:
        result = BatchFetcher(self._loader).fetch(request_for(self._sampler, batch))
        if not result.failure:
            if not self._route.in_trainer:
                log.warning("dataserver: loading a batch in the trainer, slowly. Why: %s", reason)
            self._route.in_trainer += 1
        return result

    def _disconnect(self) -> None:
        """The next call begins again with the first batch that the trainer lacks."""
        if self._link:
            self._link[0].close()
        self._link, self._batches = None, self._sampler.untaken()
        self._asked.clear()


def _settings(folder: FolderDescription) -> tuple[Any, ...]:
    return os.path.abspath(folder.root), folder.root, folder.pipeline, folder.max_pixels


def _workers(loader: Any) -> int | None:
    """All ranks of a host share the daemon's workers, where each would have had its own."""
    ranks = local_size(find_ranks(None, None).world_size)
    return min(loader.num_workers * ranks, _MOST_WORKERS) or None
