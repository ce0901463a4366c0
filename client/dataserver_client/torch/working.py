"""What a worker runs for a Python dataset: all that one of torch's would."""

import contextlib
import fcntl
import functools
import importlib
import itertools
import os
import secrets
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data._utils import worker as torch_worker

import torch
from dataserver_client.usercode.map_style import Batched

_NUMBER_BITS = 12
# A forked worker would inherit these, and scripts commonly set them.
_SETTINGS = (("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES"), ("PIL.Image", "MAX_IMAGE_PIXELS"))


class Work(Batched):
    """It hides the dataset's `set_epoch`: as with torch, calling that is up to the trainer."""

    def __init__(self, loader: Any, seed: int, lock_path: str) -> None:
        self._dataset = loader.dataset
        self._batched = loader.batch_sampler is not None
        self._collate = loader.collate_fn
        self._workers = loader.num_workers
        self._start = loader.worker_init_fn
        self._seed = seed
        self._lock = (lock_path, secrets.randbits(40) << _NUMBER_BITS)
        self._dtype = torch.get_default_dtype()
        self._settings = [
            (module, name, getattr(sys.modules[module], name))
            for module, name in _SETTINGS
            if module in sys.modules
        ]
        self._info: Any = None

    def __len__(self) -> int:
        return len(self._dataset)

    def start(self) -> None:
        if not self._workers:
            return
        number = _claim_number(*self._lock)
        seed = (self._seed + number) % (1 << 63)
        self._info = torch_worker.WorkerInfo(
            id=number % self._workers, num_workers=self._workers, seed=seed, dataset=self._dataset
        )
        if self._start is not None:
            torch.default_generator.manual_seed(seed)
            with self._as_in_torch(self._info):
                self._start(self._info.id)

    def samples(self, records: list[int]) -> Any:
        dataset = self._dataset
        with self._as_in_torch(self._info):
            if not self._batched:
                return dataset[records[0]]
            if getattr(dataset, "__getitems__", None):
                return dataset.__getitems__(records)
            return [dataset[record] for record in records]

    def collate(self, samples: Any) -> Any:
        # Told that it is in a worker, default_collate would make shared memory for each tensor.
        with self._as_in_torch(None):
            return self._collate(samples)

    @contextlib.contextmanager
    def _as_in_torch(self, info: Any) -> Iterator[None]:
        """The worker serves other loaders too, so everything is put back."""
        wanted = [(torch_worker, "_worker_info", info)]
        wanted += [(_module(module), name, value) for module, name, value in self._settings]
        before = [(module, name, getattr(module, name)) for module, name, _ in wanted]
        dtype = torch.get_default_dtype()
        try:
            torch.set_default_dtype(self._dtype)
            for setting in wanted:
                setattr(*setting)
            yield
        finally:
            torch.set_default_dtype(dtype)
            for setting in before:
                setattr(*setting)


_module = functools.cache(importlib.import_module)


@functools.cache
def _lock_file(path: str) -> int:
    """Never closed, as that would drop every lock that this process has on it."""
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)


def _claim_number(path: str, first_byte: int) -> int:
    """The lowest that no living worker has for this dataset."""
    descriptor = _lock_file(path)
    for number in itertools.count():
        with contextlib.suppress(BlockingIOError, PermissionError):
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, first_byte + number)
            break
    return number
