"""torch's DataLoader, with a daemon in place of its workers."""

import functools
import inspect
import threading
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch.utils import data

from dataserver_client.torch import samplers
from dataserver_client.torch.driving import Driver
from dataserver_client.torch.iterating import Iterated, NotIndices
from dataserver_client.usercode.shipping import label_of

_Sample_co = TypeVar("_Sample_co", covariant=True)
_SIGNATURE = inspect.signature(data.DataLoader.__init__)


class DataLoader(data.DataLoader[_Sample_co]):  # type: ignore[misc]
    """Takes torch's arguments and yields what torch's would. docs/torch.md has the differences.

    It is a subclass because Lightning and Accelerate shard nothing else. It shards only as its
    sampler says. Nothing is started or copied until the first batch is asked for.
    """

    @functools.wraps(data.DataLoader.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._driver = Driver(self)
        given = _SIGNATURE.bind(self, *arguments, **keywords).arguments
        if given.get("sampler") is None and not self._driver.refusal:
            made = self.sampler
            object.__setattr__(self, "sampler", samplers.announcing(made))  # torch's refuses
            if getattr(self.batch_sampler, "sampler", None) is made:
                self.batch_sampler.sampler = self.sampler

    def __iter__(self) -> Iterator[Any]:
        return self._torchs_pass() if self._driver.refusal else _Pass(self)

    def state_dict(self) -> dict[str, Any]:
        """The position that the trainer has reached, as small plain JSON data."""
        return self._driver.state_dict(self)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position."""
        self._driver.load_state_dict(self, saved)

    def stats(self) -> dict[str, Any]:
        """Loader's, and the routes that the dataset, the sampler and each transform take."""
        served = self._driver.served or self._driver.current(self)
        dataset = {"name": label_of(self.dataset)}
        sampler = {"name": label_of(samplers.sampler_of(self))}
        if served is None:
            reason = self._driver.refusal or "it is empty"
            return {
                "dataset": {**dataset, "route": "torch", "reason": reason},
                "sampler": {**sampler, "route": "torch"},
                "transforms": [],
            }
        sampler["route"] = "python" if isinstance(served.course, Iterated) else "built-in"
        return {**served.stats(), "dataset": {**dataset, **served.route}, "sampler": sampler}

    def close(self) -> None:
        """Let go of the daemon until the next pass. Dropping the loader does the same."""
        self._driver.close()

    def _torchs_pass(self, rest: Iterator[Any] | None = None) -> Iterator[Any]:
        """`rest` stands in for a sampler that has been started already."""
        if rest is None:
            return super().__iter__()  # type: ignore[no-any-return]
        batched = self.batch_sampler is not None
        order = {"batch_sampler": rest} if batched else {"sampler": rest, "batch_size": None}
        kept = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn", "generator")
        settings = {name: getattr(self, name) for name in (*kept, "multiprocessing_context")}
        batches: Iterator[Any] = iter(data.DataLoader(self.dataset, **order, **settings))
        return batches


class _Pass(Iterator[Any]):
    """It begins at its first `next`: Lightning calls `iter` before it names the epoch."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = loader
        self._batches: Iterator[Any] | None = None
        self._beginning = threading.Lock()

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        loader = self._loader
        if self._batches is None:
            with self._beginning:
                if self._batches is None:  # another thread may have begun it meanwhile
                    begun = loader._driver.begin(loader)
                    self._batches = loader._torchs_pass() if begun is None else begun
        try:
            return next(self._batches)
        except NotIndices as found:
            loader._driver.refuse(loader, str(found))
            self._batches = loader._torchs_pass(found.rest)
        return next(self._batches)
