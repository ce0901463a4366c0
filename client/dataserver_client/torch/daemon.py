"""The drop-in's fast route, on which a daemon makes an ImageFolder's batches."""

import contextlib
import functools
import importlib.util
import logging
import os
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import torch
from dataserver_client import device
from dataserver_client.common.shm import tensor_over
from dataserver_client.connection.control import ask
from dataserver_client.connection.server_pool import Cancelled
from dataserver_client.device.decode_work import DecodeWork
from dataserver_client.device.stage import STAGE_DEPTH, BackgroundStage
from dataserver_client.errors import (
    DataChangedError,
    DatasetError,
    LimitError,
    UnavailableError,
    UsageError,
)
from dataserver_client.prefetch.chain import Stage, build_chain
from dataserver_client.prefetch.error_policy import ErrorPolicy
from dataserver_client.prefetch.fetcher import Fetcher, HostBatch
from dataserver_client.prefetch.prefetcher import (
    DEFAULT_DEPTH,
    MAX_DEPTH,
    BatchSource,
    DefaultDepth,
    with_advice,
)
from dataserver_client.protocol.messages import MAX_ROWS, Member, Recipe, Report, Status
from dataserver_client.ranks import find_ranks, local_size
from dataserver_client.sampling.base import (
    BatchIndices,
    BatchRequest,
    EpochEnded,
    RequestSampler,
    SamplerState,
)
from dataserver_client.targets import EmbeddedTarget, RemoteTarget, find_target, server_endpoints
from dataserver_client.torch import transfer
from dataserver_client.torch.fetcher import BatchFetcher, FetchResult, request_for
from dataserver_client.torch.folder_index import ABSENT, FolderListing, NotListed
from dataserver_client.torch.image_folder import FolderDescription, describe_folder, split_samples
from dataserver_client.torch.sampler_pass import SampledIndices, SamplerPass
from dataserver_client.torch.samplers import SetEpochMixin, sampler_of
from dataserver_client.transforms import to_dict
from dataserver_client.usercode.patches import NeedsPython

log = logging.getLogger("dataserver")

_MOST_WORKERS = 1024
_STATUS_TIMEOUT_S = 10.0


class _DrawnRequests(RequestSampler):
    """The requests that the trainer's thread has drawn, by number. Any thread may read them.

    This keeps the user's sampler off the pin stage's thread.
    """

    def __init__(self) -> None:
        self.by_number: dict[int, BatchRequest] = {}
        self._count = 0

    def add(self, indices: BatchIndices) -> SamplerState:
        state, after = SamplerState(0, self._count), SamplerState(0, self._count + 1)
        self.by_number[state.offset] = BatchRequest(indices, range(0), state, after)
        self._count += 1
        return state

    def draw(
        self, stream: int, state: SamplerState, last: BatchRequest | None
    ) -> BatchRequest | None:
        return self.by_number.get(last.state.offset + 1 if last else state.offset)

    def draw_due(self, state: SamplerState) -> BatchRequest:
        return self.by_number.get(state.offset) or super().draw_due(state)


class _FolderChain:
    """The folder, opened for one pipeline and seed. Opening makes the daemon look for changes."""

    def __init__(
        self,
        target: EmbeddedTarget | RemoteTarget,
        folder: FolderDescription,
        seed: int,
        loader: Any,
        depth: int,
        stages: list[Stage],
    ) -> None:
        self.settings = _settings(folder)
        self.process_id = os.getpid()
        transforms = tuple(map(to_dict, folder.pipeline.transforms))
        sources = folder.pipeline.sources
        recipe = Recipe(("image",), transforms, seed=seed, sources=sources, like_pillow=True)
        options, copier = loader._options, loader._copier()
        lacks_cupy = options.decode == "auto" and copier and not importlib.util.find_spec("cupy")
        recipe = recipe if lacks_cupy else options.decoding(recipe)
        self.servers = target.connect(recipe, _member(loader), loader.timeout or None)
        opened = contextlib.ExitStack()
        opened.callback(self.servers.close)
        self.close = weakref.finalize(self, opened.close)
        served = self.servers.open()
        self.fingerprint, self.decodes_on_device = served.fingerprint, served.packets
        reason = "CuPy is not installed" if lacks_cupy else options.cpu_reason(served)
        loader._meter.decode.device, loader._meter.decode.cpu_reason = None, reason
        fetcher = Fetcher(self.servers, loader._meter, ErrorPolicy("", "raise", None), seed)
        if served.packets:
            gpu = device.open_device(str(copier.device) if copier else options.device, "torch")
            work = DecodeWork(gpu, served, "NCHW", loader._meter, fetcher, options.decode_memory)
            stages = [functools.partial(BackgroundStage, work=work)]
        self.ahead = DecodeWork.depth if served.packets else STAGE_DEPTH * len(stages)
        self.requests = _DrawnRequests()
        self.source: BatchSource = build_chain(fetcher, self.requests, depth, stages)
        opened.callback(self.source.close)


class DaemonRoute:
    """Keeps the folder's listing and the connection to the daemon between passes."""

    def __init__(self) -> None:
        self.listing: FolderListing | None = None
        self.in_trainer = 0  # how many batches the dataset itself had to load
        self._latest: _FolderChain | None = None  # it keeps the daemon and its caches alive
        self._remote: RemoteTarget | None = None

    def check(self, loader: Any) -> FolderDescription:
        """Raise NeedsPython unless a daemon can serve the loader as it is now."""
        folder = describe_folder(loader)
        if self._lists(folder):
            with contextlib.suppress(NotListed):  # the folder may have grown
                assert self.listing is not None
                self.listing.require(folder.samples)
                return folder
        self.list_folder(folder.root, loader).require(folder.samples)
        return folder

    def list_folder(self, root: str, loader: Any) -> FolderListing:
        try:
            self.listing = FolderListing(root, _member(loader).workers, loader._options.memory)
        except (DatasetError, UsageError) as error:
            raise NeedsPython(str(error)) from None
        self._remote = None
        return self.listing

    def connect(
        self, folder: FolderDescription, seed: int, loader: Any, depth: int, stages: list[Stage]
    ) -> tuple[_FolderChain, FolderListing]:
        """Return a new chain, and a listing of exactly the data that it serves."""
        for _ in range(2):
            listing = self.listing if self._lists(folder) else None
            listing = listing or self.list_folder(folder.root, loader)
            target: EmbeddedTarget | RemoteTarget
            if loader._options.server is None:
                settings = {"format": "folder", "max_pixels": folder.max_pixels}
                target = find_target(folder.root, None, settings)
            else:
                target = self._remote = self._remote or _find_on_server(listing, loader)
            self._latest = chain = _FolderChain(target, folder, seed, loader, depth, stages)
            if chain.fingerprint == listing.fingerprint:
                return chain, listing
            self.listing = None
        raise DataChangedError(
            f"{folder.root} is changing while it is being opened. Wait until nothing writes to it"
        )

    def close(self) -> None:
        if self._latest:
            self._latest.close()

    def _lists(self, folder: FolderDescription) -> bool:
        place = folder.root, os.path.abspath(folder.root)
        return self.listing is not None and self.listing.place == place


def _find_on_server(listing: FolderListing, loader: Any) -> RemoteTarget:
    """The server's dataset that has the folder's fingerprint. Its path there does not matter."""
    endpoints, timeout_s = server_endpoints(loader._options.server), loader.timeout or None
    for endpoint in endpoints:
        try:
            report = ask(endpoint, Status(), timeout_s or _STATUS_TIMEOUT_S)
            break
        except UnavailableError:
            if endpoint == endpoints[-1]:
                raise
    datasets = report.status["datasets"] if isinstance(report, Report) else {}
    alike = [
        name
        for name, row in datasets.items()
        if (row.get("format"), row.get("records")) == ("folder", listing.length)
    ]
    for name in alike + [name for name, row in datasets.items() if row["state"] == "opening"]:
        target = RemoteTarget(name, endpoints)
        servers = target.connect(Recipe(("label",), ()), Member(), timeout_s)
        with contextlib.closing(servers), contextlib.suppress(DatasetError, UsageError):
            if servers.open().fingerprint == listing.fingerprint:
                return target
    root = listing.place[1]
    raise UsageError(
        f"none of the datasets of the daemon at {endpoint} ({', '.join(datasets)}) holds the same "
        f"{listing.length:,} files as {root}. Serve that folder or an exact copy, with "
        f"`dataserver serve NAME={root}` or a [datasets.NAME] table without exif_orientation, or "
        "leave out server"
    )


class _DrawnBatch(NamedTuple):
    batch: SampledIndices
    state: SamplerState | None  # its place in the chain; None if the daemon cannot make it
    reason: str = ""


class DaemonPass(Iterator[FetchResult]):
    """One pass. The daemon makes each batch that it can make exactly, and the dataset the others.

    So an unusual file or index gives the same batch or the same error as with torch.
    """

    def __init__(
        self,
        loader: Any,
        route: DaemonRoute,
        folder: FolderDescription,
        sampler: SamplerPass,
        copier: transfer.DeviceCopier | None,
    ) -> None:
        self._loader, self._route, self._sampler, self._copier = loader, route, sampler, copier
        self._folder = folder
        self._depth = _depth(loader, sampler)
        self._pins = transfer.pins(loader)
        self._has_stage = self._pins and self._depth > 0  # with no workers, the trainer pins
        self._chain: _FolderChain | None = None
        self._drawn: deque[_DrawnBatch] = deque()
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
        return self._pinned(self._load_here(batch, reason))

    def _next(self) -> FetchResult:
        if self._chain and not (self._chain.close.alive and self._chain.process_id == os.getpid()):
            self._disconnect()
        ahead = self._depth
        if self._chain and isinstance(ahead, DefaultDepth):
            ahead = with_advice(ahead, self._chain.servers) + self._chain.ahead
        while len(self._drawn) <= ahead and (batch := next(self._batches, None)):
            try:
                self._drawn.append(_DrawnBatch(batch, self._request(batch)))
            except (NeedsPython, LimitError, OverflowError) as error:
                self._drawn.append(_DrawnBatch(batch, None, str(error)))
        if not self._drawn:
            raise StopIteration
        batch, state, reason = self._drawn.popleft()
        if state is None:
            return self._pinned(self._load_here(batch, reason))
        try:
            made = self._take(state)
        except (UsageError, LimitError) as error:  # such as images of several sizes
            return self._pinned(self._load_here(batch, str(error)))
        assert self._chain is not None
        if self._chain.decodes_on_device and made.rows:
            if not made.bad:
                return FetchResult(batch.number, [made.columns["image"], made.columns["label"]])
            # The dataset completes the batch on the host.
            made = made._replace(columns={name: _to_host(x) for name, x in made.columns.items()})
        if made.bad:
            return self._pinned(self._complete(batch, made))
        if self._has_stage:
            return FetchResult(batch.number, made.columns["output"])
        return self._pinned(FetchResult(batch.number, _tensors(self._folder.pipeline.dtype, made)))

    def _request(self, batch: SampledIndices) -> SamplerState:
        """Look up a batch's records and labels, and hand them to the chain."""
        if not self._depth:  # with num_workers=0, torch shows every change from the next batch on
            self._folder = describe_folder(self._loader)
            if self._chain and self._chain.settings != _settings(self._folder):
                self._chain = None
        selected = self._folder.select(batch.index)
        if selected is None:
            raise NeedsPython("the batch's keys are not all indices of the dataset")
        paths, labels = split_samples(selected[1])
        if self._chain is None:
            self._chain, self._listing = self._route.connect(
                self._folder, self._sampler.seed, self._loader, self._depth, self._stages()
            )
        records = self._listing.records(paths)
        for at in np.flatnonzero(records == ABSENT)[:1]:
            raise NeedsPython(f"{paths[at]} is not among the images that dataserver finds there")
        if len(records) > MAX_ROWS:
            raise LimitError(f"a batch has more than {MAX_ROWS:,} records")
        positions, epoch = self._sampler.positions(batch, selected[0]), self._sampler.start.epoch
        columns: Any = {"label": np.array(labels, np.int64)}
        return self._chain.requests.add(BatchIndices(records, positions, epoch, columns=columns))

    def _stages(self) -> list[Stage]:
        if not self._has_stage:
            return []
        convert = functools.partial(_tensors, self._folder.pipeline.dtype)
        return [functools.partial(BackgroundStage, work=transfer.PinWork(convert, self._copier))]

    def _take(self, state: SamplerState) -> HostBatch:
        assert self._chain is not None
        chain, timeout_s = self._chain, self._depth and self._loader.timeout
        deadline = time.monotonic() + timeout_s
        is_late = (lambda: time.monotonic() > deadline) if timeout_s else None
        try:
            try:
                return chain.source.take(state, is_late)[0]
            except EpochEnded:  # the pin stage looked for this batch before it had been drawn
                return chain.source.take(state, is_late)[0]
        except Cancelled:
            raise RuntimeError(f"DataLoader timed out after {timeout_s} seconds") from None
        finally:
            del chain.requests.by_number[state.offset]

    def _complete(self, batch: SampledIndices, made: HostBatch) -> FetchResult:
        """Have the dataset load the rows that the daemon could not, under the loader's policy."""
        reason = f"{made.bad[0][1].key}: {made.bad[0][1].reason}"
        if self._loader._options.on_error == "raise" or not made.rows:
            return self._load_here(batch, reason)
        tensors, keys = _tensors(self._folder.pipeline.dtype, made), list(batch.index)
        fetcher, request = BatchFetcher(self._loader), request_for(self._sampler, batch)
        request = request._replace(candidates=request.candidates or keys)
        bad: list[tuple[Any, str]] = []
        pieces, start = [], 0
        for earlier, row in enumerate(sorted(row.row for _, row in made.bad)):
            pieces.append([tensor[start : row - earlier] for tensor in tensors])
            start = row - earlier
            one = fetcher.fetch(request._replace(key=[keys[row]], position=request.position + row))
            if one.failure:
                return one
            pieces += [] if one.batch is None else [one.batch]
            bad += one.bad
        pieces.append([tensor[start:] for tensor in tensors])
        if len({images.shape[1:] for images, _ in pieces}) > 1:
            return self._load_here(batch, reason)
        joined = [torch.cat(column) for column in zip(*pieces, strict=True)]
        return FetchResult(batch.number, joined, bad=tuple(bad))

    def _load_here(self, batch: SampledIndices, reason: str) -> FetchResult:
        result = BatchFetcher(self._loader).fetch(request_for(self._sampler, batch))
        if not result.failure:
            if not self._route.in_trainer:
                log.warning(
                    "dataserver: loading a batch in the trainer, which is slow. The reason is: %s",
                    reason,
                )
            self._route.in_trainer += 1
        return result

    def _pinned(self, result: FetchResult) -> FetchResult:
        return result._replace(batch=transfer.pinned(result.batch)) if self._pins else result

    def _disconnect(self) -> None:
        """Close the chain. The next call begins again with the first batch not yet delivered."""
        if self._chain:
            self._chain.close()
        self._chain, self._batches = None, self._sampler.untaken()
        self._drawn.clear()


def _tensors(dtype: Any, batch: HostBatch) -> list[Any]:
    images, labels = (tensor_over(batch.columns[name]) for name in ("image", "label"))
    return [images.view(dtype), labels]


def _to_host(tensor: Any) -> Any:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


def _depth(loader: Any, sampler: SamplerPass) -> int:
    """Return how many batches to keep in flight. With no workers that is 0, as with torch."""
    torchs = min(loader.num_workers * (loader.prefetch_factor or 0), MAX_DEPTH)
    if not torchs or not isinstance(loader.prefetch_factor, DefaultDepth):
        return int(torchs)
    # The daemon's advice varies from run to run. It must not decide when a sampler runs that could
    # depend on the trainer, through its code or through a generator that the two share.
    own = sampler_of(loader)
    if sampler.standard and (isinstance(own, SetEpochMixin) or not getattr(own, "generator", None)):
        return DEFAULT_DEPTH
    return int(max(torchs, DEFAULT_DEPTH))


def _settings(folder: FolderDescription) -> tuple[Any, ...]:
    return os.path.abspath(folder.root), folder.root, folder.pipeline, folder.max_pixels


def _member(loader: Any) -> Member:
    """A host's ranks share the daemon's workers, so it gets num_workers for each of them."""
    ranks, options = local_size(find_ranks(None, None).world_size), loader._options
    workers = min(loader.num_workers * ranks, _MOST_WORKERS) or None
    return Member(workers=workers, pixel_cache=options.pixel_cache, memory=options.memory)
