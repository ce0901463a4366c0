"""torch's DataLoader, with a saved position, seeded batches and a fast route for image folders."""

import contextlib
import copy
import inspect
import os
import reprlib
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
from torch.utils import data

import torch
from dataserver_client.common.checks import choice
from dataserver_client.common.schema import Indices
from dataserver_client.errors import BadRecordError, UsageError
from dataserver_client.options import Options
from dataserver_client.prefetch.error_policy import ErrorPolicy
from dataserver_client.prefetch.prefetcher import DefaultDepth
from dataserver_client.protocol.messages import BadRow
from dataserver_client.stats import LoaderSetup, Meter
from dataserver_client.targets import server_endpoints
from dataserver_client.torch import checkpoint, samplers
from dataserver_client.torch.acceleration import AcceleratingInit, dataset_notice
from dataserver_client.torch.daemon import DaemonPass, DaemonRoute
from dataserver_client.torch.fetcher import FetchResult
from dataserver_client.torch.image_folder import FolderDescription, unwrap
from dataserver_client.torch.progress import Progress, ranks_of
from dataserver_client.torch.sampler_pass import SamplerPass
from dataserver_client.torch.streams import StreamProgress
from dataserver_client.torch.transfer import DeviceCopier, has_gpu, wants_pinning
from dataserver_client.torch.workers import WorkerPass, WorkerSet, in_trainer, start_workers
from dataserver_client.usercode.patches import NeedsPython
from dataserver_client.usercode.pickles import label_of
from dataserver_client.usercode.slow_routes import StepsSeen, about_steps, announce

_Sample_co = TypeVar("_Sample_co", covariant=True)
_SIGNATURE = inspect.signature(data.DataLoader.__init__)
_ADDED_KEYWORDS = (
    "device",
    "server",
    "on_error",
    "max_bad_records",
    "pixel_cache",
    "memory",
    "decode",
    "decode_memory",
)
_ITERABLE = "it is an IterableDataset"


class _Resources:
    """What a loader holds in one process. A pickled or copied loader begins without it."""

    def __init__(self) -> None:
        self.daemon = DaemonRoute()
        self.copier: DeviceCopier | None = None
        self.workers: WorkerSet | None = None  # with persistent_workers
        self.route: tuple[FolderDescription | None, str] | None = None  # of the latest pass
        self.identity: dict[str, Any] | None = None  # of the latest pass
        self.seen = StepsSeen()  # by the latest workers

    def __reduce__(self) -> tuple[Any, ...]:
        return _Resources, ()


class DataLoader(data.DataLoader[_Sample_co]):  # type: ignore[misc]
    """A subclass of torch's DataLoader that is faster on images and can resume within an epoch.

    It takes all of torch's arguments, with their meanings, and yields batches of the same kind. As
    with torch, it gives each rank a share only if its sampler does.

    Keyword Args:
        device (str): A GPU onto which batches are copied ahead of need.
        decode (str): `"gpu"` or `"auto"` decodes an `ImageFolder` on that GPU.
        decode_memory (int | str): The most device memory for decoding there.
        on_error (str): What a bad record does: `"raise"`, `"skip"` or `"replace"`.
        max_bad_records (int): How many bad records may be skipped or replaced.
        server (str): The endpoint of a standalone daemon that serves the same folder.
        pixel_cache (int | str): The bytes of decoded images that the embedded daemon keeps.
        memory (int | str): The embedded daemon's budget for batches and caches.
        accelerate (bool): `False` runs your transforms exactly as they are, with no native code.
    """

    _accelerates = True
    _has_announced = False  # whether it has said what is slow

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        if "accelerate" in keywords:
            wanted = choice("accelerate", keywords.pop("accelerate"), (False, True))
            self.accelerate = self._accelerates = bool(wanted)
        ours = {name: keywords.pop(name) for name in _ADDED_KEYWORDS if name in keywords}
        super().__init__(*arguments, **keywords)
        self._options = self._checked(ours)
        # Lightning rebuilds a loader from its attributes. Those that were not given stay unset,
        # since a subclass may use a name such as `device` for something else.
        for name, value in ours.items():
            setattr(self, name, value)
        given = _SIGNATURE.bind(self, *arguments, **keywords).arguments
        if self.num_workers and given.get("prefetch_factor") is None:
            self.prefetch_factor: int | None = DefaultDepth(self.prefetch_factor or 0)
        self._progress, self._meter, self._resources = Progress(), Meter(), _Resources()
        budget = self._options.max_bad_records
        self._policy = ErrorPolicy(label_of(self.dataset), self._options.on_error, budget)
        self._first_fingerprint: str | None = None
        self._stream = StreamProgress()
        if given.get("sampler") is None and not self._is_iterable:
            made = self.sampler
            object.__setattr__(self, "sampler", samplers.with_set_epoch(made))  # torch's refuses
            if getattr(self.batch_sampler, "sampler", None) is made:
                self.batch_sampler.sampler = self.sampler
            else:
                self.sampler.batch_sampler_used = self.batch_sampler

    def __iter__(self) -> Iterator[Any]:
        copier = self._copier()
        if not self._is_iterable:
            return _BatchIterator(self)
        self._report_unused_settings(_ITERABLE)
        with self._on_its_gpu():
            batches = super().__iter__() if self._is_data_pipe else self._stream.begin(self)
        return map(copier.finish, batches) if copier else batches

    def state_dict(self) -> dict[str, Any]:
        """Return the position that the trainer has reached, as plain JSON data."""
        if self._is_iterable:
            return dict(checkpoint.NO_POSITION) if self._is_data_pipe else self._stream.save(self)
        position = self._progress.position(self)
        saved = checkpoint.save(self, position, self._progress.used_generators)
        resources = self._resources
        resources.identity = resources.identity or self._identity(self._route()[0])
        if self._first_fingerprint not in (None, resources.identity["fingerprint"]):
            saved["first_fingerprint"] = self._first_fingerprint
        return {**saved, **copy.deepcopy(resources.identity)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position."""
        if saved == checkpoint.NO_POSITION:
            warnings.warn(
                "this state was saved while torch's own DataLoader did the work, so it holds no "
                "position. The next pass begins at the start",
                stacklevel=2,
            )
            return
        if self._is_data_pipe:
            raise UsageError("this loader cannot resume, because its dataset is an IterDataPipe")
        if self._is_iterable:
            self._stream.load(self, saved)
            return
        position = checkpoint.read(saved)
        identity = self._identity(self._choose_route()[0])
        checkpoint.verify(self, saved, identity, self._folder_records)
        self._progress.load(self, checkpoint.restore(self, saved, position))
        self._resources.identity = None

    def stats(self) -> dict[str, Any]:
        """Return Loader's statistics, and where the dataset, sampler and transforms run."""
        dataset: dict[str, Any] = {"name": label_of(self.dataset)}
        sampler = {"name": label_of(samplers.sampler_of(self)), "route": "torch"}
        if self._is_iterable:
            dataset |= {"route": "torch", "reason": _ITERABLE}
            return {"dataset": dataset, "sampler": sampler, "transforms": []}
        folder, reason = self._route()
        sampler["route"] = "built-in" if samplers.standard_sampler(self) else "python"
        if folder:
            dataset |= {
                "route": "built-in",
                "batches_in_trainer": self._resources.daemon.in_trainer,
            }
        else:
            dataset |= {"route": "python", "reason": reason}
        steps = folder.pipeline.routes() if folder else self._resources.seen.steps()
        setup = LoaderSetup(
            is_drop_in=True,
            is_remote=self._options.server is not None,
            has_python_dataset=not folder,
            plans_batches=self.batch_size is None,
            has_workers=bool(self.num_workers),
        )
        return {
            **self._meter.report(setup),
            **self._policy.report(),
            "transforms": steps,
            "dataset": dataset,
            "sampler": sampler,
        }

    def close(self) -> None:
        """Disconnect from the daemon and stop persistent workers, until the next pass."""
        self._resources.daemon.close()
        self._resources.workers = self._iterator = None
        self._stream.close()

    @property
    def _is_iterable(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset)

    @property
    def _is_data_pipe(self) -> bool:
        """torch shards and seeds an IterDataPipe only if its own loader gets it directly."""
        return isinstance(self.dataset, data.IterDataPipe)

    def _get_iterator(self) -> Any:
        """torch calls this for an IterDataPipe."""

        def start(context: Any) -> Any:
            clone = copy.copy(self)
            clone.multiprocessing_context, clone.pin_memory = context, wants_pinning(self)
            if self._accelerates and self.num_workers:
                clone.worker_init_fn = AcceleratingInit(self.worker_init_fn)
            return data.DataLoader._get_iterator(clone)

        return start_workers(self, start) if self.num_workers else start(None)

    def _checked(self, keywords: Mapping[str, Any]) -> Options:
        options = Options(output="torch", **keywords)
        if options.server is not None:
            server_endpoints(options.server)
        if self._is_iterable and options.on_error != "raise":
            raise UsageError(
                f'on_error="{options.on_error}" needs records that can be loaded one by one, but '
                "an IterableDataset ends at its first error. Catch the error in its __iter__"
            )
        options.warn_of_unused(stacklevel=3)
        return options

    def _report_unused_settings(self, reason: str) -> None:
        """Call when a pass runs without a daemon."""
        options = self._options
        if options.server is not None:
            raise UsageError(
                f"server= is for a plain ImageFolder, and no daemon can serve this dataset: "
                f"{reason}. Leave out server, or use dataserver_client.Loader"
            )
        if options.decode == "gpu":
            raise UsageError(
                f'decode="gpu" is for a plain ImageFolder with supported transforms, but {reason}. '
                'Change that, use dataserver_client.Loader, or pass decode="auto" or "cpu"'
            )
        self._meter.decode.device, self._meter.decode.cpu_reason = None, reason
        for name in ("pixel_cache", "memory"):
            if getattr(options, name) is not None:
                message = f"{name} has no effect, since no daemon can serve this dataset: {reason}"
                warnings.warn(message, stacklevel=3)

    def _announce_slow_routes(self) -> None:
        """Call after a first batch, which shows what the dataset does with its images."""
        self._has_announced = True
        folder, reason = self._route()
        if ranks_of(self).rank or not self._accelerates:
            return
        seen = self._resources.seen
        announce(
            about_steps(folder.pipeline.routes()) if folder else dataset_notice(self, reason, seen)
        )

    def _copier(self) -> DeviceCopier | None:
        """The GPU is chosen at the first pass, so a loader may be made before `set_device`."""
        if has_gpu(self) and self._resources.copier is None:
            self._resources.copier = DeviceCopier(self._options.device)
        return self._resources.copier

    def _on_its_gpu(self) -> contextlib.AbstractContextManager[Any]:
        """torch's pinning thread uses the GPU that is current when it starts."""
        copier = self._copier()
        return torch.cuda.device(copier.device) if copier else contextlib.nullcontext()

    def _route(self) -> tuple[FolderDescription | None, str]:
        return self._resources.route or self._choose_route()

    def _choose_route(self) -> tuple[FolderDescription | None, str]:
        """Return the folder that the daemon can serve, or else the reason why it cannot."""
        try:
            self._resources.route = self._resources.daemon.check(self), ""
        except NeedsPython as reason:
            self._resources.route = None, str(reason)
        return self._resources.route

    def _identity(self, folder: FolderDescription | None) -> dict[str, Any]:
        identity, listing = checkpoint.identity_of(self), self._resources.daemon.listing
        return {**identity, "files": listing.fingerprint} if folder and listing else identity

    def _folder_records(self) -> tuple[str, Indices] | None:
        """The folder's fingerprint, and its record for each index of the dataset."""
        folder, subsets = unwrap(self.dataset)
        try:
            listing = self._resources.daemon.list_folder(os.fspath(folder.root), self)
            records = listing.records([os.fspath(path) for path, _ in folder.samples])
        except (NeedsPython, AttributeError, TypeError, ValueError):
            # The dataset is not an ImageFolder.
            return None
        for indices in reversed(subsets):
            records = records[np.asarray(indices)]
        return listing.fingerprint, records

    def _worker_set(self) -> WorkerSet:
        kept = self._resources.workers
        if kept is None or kept.process_id != os.getpid():
            kept, self._resources.seen = WorkerSet(self), StepsSeen()
            self._resources.workers = kept if self.persistent_workers else None
        return kept


def _with_added_keywords(signature: inspect.Signature) -> inspect.Signature:
    """Lightning reads the signature to learn which arguments rebuild a loader."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    added = [inspect.Parameter(x, keyword, default=getattr(Options, x)) for x in _ADDED_KEYWORDS]
    added.append(inspect.Parameter("accelerate", keyword, default=True))
    return signature.replace(parameters=[*signature.parameters.values(), *added])


DataLoader.__init__.__signature__ = _with_added_keywords(_SIGNATURE)  # type: ignore[attr-defined]


class _BatchIterator(Iterator[Any]):
    """One pass. It may go on after an error.

    As with torch, the sampler starts and the workers see the dataset when this is made, except
    that with no workers a user's sampler waits for the first `next`. Lightning calls `iter` before
    `set_epoch`, so the sampler starts again if the epoch is set before the first `next`.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._lock = threading.Lock()  # threads that share a pass must not take the same batch
        self._sampler: SamplerPass | None = None
        self._results: Iterator[FetchResult] | None = None
        self._failed: int | None = None
        # A dataset may fill itself in as it is read, and a resumed run starts without that.
        if loader._first_fingerprint is None:
            loader._first_fingerprint = checkpoint.fingerprint_of(loader.dataset)
        loader._resources.identity = None
        sampler = samplers.sampler_of(loader)
        self._begun: tuple[Any, int] | None = None
        if loader.num_workers or isinstance(
            sampler, samplers.SetEpochMixin | data.DistributedSampler
        ):
            self._start_sampler()
        self._prepare()

    def _start_sampler(self) -> None:
        loader = self._loader
        self._sampler = loader._progress.begin(loader, draws_seed=self._begun is None)
        self._begun = samplers.announced_epoch(samplers.sampler_of(loader)), loader._progress.loads

    def _is_outdated(self) -> bool:
        """Whether a state was loaded, or this pass's epoch was set, since its sampler began."""
        assert self._begun is not None
        loader, (announced, loads) = self._loader, self._begun
        is_named = announced != samplers.announced_epoch(samplers.sampler_of(loader))
        progress = loader._progress
        return loads != progress.loads or (is_named and progress.is_latest(self._sampler))

    def _prepare(self) -> None:
        loader = self._loader
        folder, reason = loader._choose_route()
        if folder is None:
            loader._report_unused_settings(reason)
        if not loader.num_workers:
            loader._resources.seen = StepsSeen()
        self._folder = folder.snapshot() if folder and loader.num_workers else folder
        self._workers = loader._worker_set() if loader.num_workers and not folder else None

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        with self._lock:
            began = time.perf_counter()
            if self._results is None:
                self._results = self._begin()
            sampler, meter = self._sampler, self._loader._meter
            if sampler is None:
                raise StopIteration
            while True:
                # A state saved since the failure still includes that batch.
                if self._failed is not None:
                    sampler.take(self._failed)
                    self._failed = None
                result = next(self._results, None)
                if result is None:
                    self._results, self._sampler = iter(()), None
                    sampler.finish()
                    raise StopIteration
                self._loader._progress.follow(sampler, self._loads)
                self._failed = result.number  # until it is delivered
                if result.seen:
                    self._loader._resources.seen.add(result.seen)
                if result.failure:
                    raise result.failure.error()
                skipped = self._count_bad(result) if result.bad else 0
                if not skipped or result.batch is not None:
                    break
            if not self._loader._has_announced:
                self._loader._announce_slow_routes()
            copier = self._loader._resources.copier
            batch = copier.finish(result.batch) if copier else result.batch
            self._failed, rows = None, sampler.take(result.number)
            if result.busy_s:
                meter.made(rows, result.busy_s, self._lanes)
            meter.delivered(rows - skipped, time.perf_counter() - began)
            return batch

    def _count_bad(self, result: FetchResult) -> int:
        """Count a batch's bad records against the budget. Returns how many were skipped."""
        loader, length = self._loader, samplers.length_of(self._loader.dataset) or 0
        for key, reason in result.bad:
            record: Any = key if isinstance(key, int | str) else reprlib.repr(key)
            loader._policy.charge(record, BadRow(0, str(record), reason), length)
        if loader._options.on_error != "skip":
            return 0
        if result.batch is None and ranks_of(loader).world_size > 1:
            raise BadRecordError(
                f"every record of a batch of {label_of(loader.dataset)} is bad, such as {record}. "
                "Leaving the batch out would give this rank fewer steps than the others, so pass "
                'on_error="replace"'
            )
        return len(result.bad)

    def _begin(self) -> Iterator[FetchResult]:
        loader = self._loader
        if self._begun is None or self._is_outdated():
            self._start_sampler()
            if loader.num_workers and not samplers.standard_sampler(loader):
                self._prepare()  # starting the sampler may have changed the dataset
        sampler, self._loads = self._sampler, loader._progress.loads
        workers, self._workers = self._workers, None
        self._lanes = dict.fromkeys(("decode", "transform"), loader.num_workers or 1)
        if sampler is None:
            return iter(())
        if self._folder:
            route = loader._resources.daemon
            return DaemonPass(loader, route, self._folder, sampler, loader._copier())
        return WorkerPass(loader, workers, sampler) if workers else in_trainer(loader, sampler)
