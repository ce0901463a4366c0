"""Carries out a DataLoader's passes: follows its sampler's epoch, torch's seed and its dataset."""

import logging
import numbers
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils import data

import torch
from dataserver_client import states
from dataserver_client.checks import whole
from dataserver_client.errors import UsageError
from dataserver_client.torch.iterating import Iterated
from dataserver_client.torch.samplers import Announcing, sampler_of, sampling_of
from dataserver_client.torch.serving import Served
from dataserver_client.torch.watching import Stamp
from dataserver_client.usercode.map_style import is_dataset
from dataserver_client.usercode.shipping import label_of

log = logging.getLogger("dataserver")

_NO_POSITION = {"version": states.VERSION, "route": "torch"}


class Driver:
    """It is handed its DataLoader at each call, so that dropping that one closes the connection."""

    def __init__(self, loader: Any) -> None:
        self.served: Served | None = None
        self.refusal = ""  # why torch's own loader does the work
        if isinstance(loader.dataset, data.IterableDataset):
            self.refusal = "it is an IterableDataset"
        self._seed: int | None = None
        self._built_from: tuple[Stamp, Any] | None = None
        self._heard: tuple[int, int] | None = None  # the sampler's epoch, and its count of calls
        self._behind: int | None = None  # that epoch, while passes have gone on without it
        self._resuming = False

    def begin(self, loader: Any) -> Iterator[Any] | None:
        """A pass whose start is settled; None if it is torch's to make."""
        if self.refusal:
            return None
        sampling = sampling_of(loader) if is_dataset(loader.dataset) else None
        generator = _generator_of(loader)
        announcing, restarts = isinstance(sampler_of(loader), Announcing), False
        if not (sampling and sampling.seed is not None) and _is_just_seeded(generator):
            drawn = _draw(generator)
            if not self._resuming:
                self._seed, restarts = drawn, self._heard is None or announcing
        served = self.current(loader)
        if served is None:
            return None
        if restarts:
            served.move_to(0)
        self._listen(loader, served)
        self._resuming = False
        batches, epoch = served.begun()
        if isinstance(served.course, Iterated):
            served.course.drawings.pop(epoch, None)
        heard = None if announcing else self._heard
        self._behind = heard[0] if heard and heard[0] != epoch else None
        served.hold_order(self._behind if sampling and sampling.shuffle else None)
        return batches

    def refuse(self, loader: Any, reason: str) -> None:
        name = label_of(loader.dataset)
        log.warning("dataserver: torch's own DataLoader will load the %s, as %s", name, reason)
        self.close()
        self.served, self.refusal = None, reason

    def state_dict(self, loader: Any) -> dict[str, Any]:
        served = self.served or self.current(loader)
        if served is None:
            return dict(_NO_POSITION)
        heard = _epoch_of(sampler_of(loader))
        saved = served.state_dict()
        # A sampler may count its epoch up as a pass starts, so mid-pass only `begin` listens.
        if not saved["offset"] and heard and heard != self._heard and not self._resuming:
            saved["epoch"] = heard[0]
        elif self._behind is not None:
            saved["sampler_epoch"] = self._behind
        if isinstance(course := served.course, Iterated):
            saved["drawn"] = [*course.ranks, course.checksum(states.read(saved)[0])]
        return saved

    def load_state_dict(self, loader: Any, saved: Mapping[str, Any]) -> None:
        if saved == _NO_POSITION:
            warnings.warn(
                "this state was saved while torch's own DataLoader did the work, so it holds no "
                "position. The next pass begins at the start",
                stacklevel=3,
            )
            return
        state, seed = states.read(saved)
        before, self._seed = self._seed, seed
        try:
            served = self.current(loader)
            if served is None:
                raise UsageError(f"this loader cannot resume, as {self.refusal}")
            if isinstance(served.course, Iterated):
                served.course.resume(state, saved.get("drawn"))
            served.load_state_dict(saved)
        except BaseException:
            self._seed = before
            raise
        self._behind = saved.get("sampler_epoch")
        sampler = sampler_of(loader)
        if set_epoch := getattr(_epoch_holder(sampler), "set_epoch", None):
            epoch = state.epoch if self._behind is None else self._behind
            set_epoch(whole("the state's sampler_epoch", epoch, 0))
        self._heard, self._resuming = _epoch_of(sampler), True

    def close(self) -> None:
        """The position is kept, and the next pass connects again."""
        if self.served:
            self.served.let_go()

    def _listen(self, loader: Any, served: Served) -> None:
        heard = _epoch_of(sampler_of(loader))
        if heard and heard != self._heard:
            if self._behind is not None:  # a loaded position counts passes, not these epochs
                served.move_to(heard[0])
            served.set_epoch(heard[0])
        self._heard = heard

    def current(self, loader: Any) -> Served | None:
        """Made again whenever something that it was made from has changed."""
        if self.refusal:
            return None
        if not is_dataset(loader.dataset):
            self.refuse(loader, "it has no length")
            return None
        if not len(loader.dataset):
            return None
        sampling = sampling_of(loader)
        if sampling and sampling.seed is not None:
            self._seed = sampling.seed
        elif self._seed is None:
            self._seed = _draw(_generator_of(loader))
        settings: Any = (self._seed, loader.num_workers, loader.prefetch_factor, loader.timeout)
        if sampling:
            settings += (*{**vars(sampling), "indices": states.digest(sampling.indices)}.values(),)
        watched = (loader.dataset, loader.collate_fn, loader.worker_init_fn)
        stamp, before = Stamp(watched), self._built_from
        if self.served and before and (before[0].marks, before[1]) == (stamp.marks, settings):
            return self.served
        if stamp.on_device:
            self.refuse(loader, "it holds tensors on a device")
            return None
        try:
            served = Served(loader, sampling, self._seed)
        except UsageError as error:
            self.refuse(loader, str(error))
            return None
        if self.served:
            served.take_over(self.served)
        # Stamped again, since reading a dataset may fill in its lazy attributes.
        self.served, self._built_from = served, (Stamp(watched), settings)
        return served


def _epoch_of(sampler: Any) -> tuple[int, int] | None:
    if isinstance(sampler, Announcing):
        return (sampler.epoch, sampler.calls) if sampler.calls else None
    holder = _epoch_holder(sampler)
    return None if holder is None else (int(holder.epoch), 0)


def _epoch_holder(sampler: Any) -> Any:
    for each in (sampler, getattr(sampler, "sampler", None)):
        epoch = getattr(each, "epoch", None)
        if isinstance(epoch, numbers.Integral) and 0 <= int(epoch) < 1 << 31:
            return each
    return None


def _generator_of(loader: Any) -> Any:
    sampler = sampler_of(loader)
    standard = type(sampler).__module__.startswith(("torch.", "dataserver_client."))
    own = getattr(sampler, "generator", None) if standard else None
    return own or loader.generator or torch.default_generator


def _is_just_seeded(generator: Any) -> bool:
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return bool(torch.equal(fresh.get_state(), generator.get_state()))


def _draw(generator: Any) -> int:
    drawn = torch.empty((), dtype=torch.int64, device=generator.device)
    return int(drawn.random_(generator=generator))
