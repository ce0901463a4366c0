"""Decides where each pass of a DataLoader begins, from its generator, its sampler and its state."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch.utils import data

import torch
from dataserver_client.hashing import key_of
from dataserver_client.ranks import Ranks, find_ranks
from dataserver_client.torch import generators
from dataserver_client.torch.samplers import (
    announced_epoch,
    epoch_holder,
    length_of,
    nested_samplers,
    sampler_of,
)
from dataserver_client.torch.sampling import Position, SamplerPass

_REMEMBERED_PASSES = 1024

# For DistributedSamplers with equal settings: each loader's number, by the seed that it drew.
_loader_numbers: defaultdict[tuple[Any, ...], dict[object, int]] = defaultdict(dict)


class Progress:
    """One for each loader. Every method is given the loader, so that no cycle keeps it alive."""

    def __init__(self) -> None:
        self.used_generators: list[str] | None = None  # by the sampler; None until it has run
        self._next: Position | None = None  # where a pass begins if there has been none since
        self._latest: SamplerPass | None = None
        self._loaded: Position | None = None  # kept until a pass has done more than peek at it
        self._announced: tuple[int, int] | None = None
        self._starts: dict[tuple[Any, ...], Position] = {}  # by the generator's next number

    def __getstate__(self) -> dict[str, Any]:
        """A pass holds a running sampler, so a copy goes on with the next pass."""
        following = self._following(self._announced) if self._latest else self._next
        return {**vars(self), "_latest": None, "_next": following}

    def begin(self, loader: Any) -> SamplerPass | None:
        """None for a pass with no batch left."""
        announced = announced_epoch(sampler_of(loader))
        named = self._named(announced)
        start = self._resumed(named, announced)
        is_over = start is not None and named is not None and start.epoch != named
        if start is None:
            self._loaded = None
            start = self._new_start(loader, named, announced)
        self._announced = announced
        if is_over:  # the state was saved as the named epoch ended, so nothing of it is left
            self._next, self._latest = start, None
            return None
        self._latest = current = SamplerPass(loader, start, ranks_of(loader).rank)
        self.used_generators = list(current.used_generators)
        return current

    def position(self, loader: Any) -> Position:
        """What a saved state holds."""
        announced = announced_epoch(sampler_of(loader))
        latest = self._latest
        if latest is None and self._next is None:
            generator = loader.generator or torch.default_generator
            self._next = Position(_seed_for(loader, generators.draw_seed(generator)))
        position = latest.position() if latest else self._next
        named = self._named(announced)
        # Only our own samplers' epochs count during a pass: others may count up as they start.
        is_ours = announced is not None and announced[1] > 0
        if named is not None and (is_ours or position is None or not position.is_mid_pass):
            return self._resumed(named, announced) or self._reference().at_start(named)
        if position is None:
            start = self._reference()
            return start.at_start(start.epoch + 1, sampler_epoch=start.sampler_epoch)
        return position

    def load(self, loader: Any, position: Position) -> None:
        sampler = sampler_of(loader)
        if set_epoch := getattr(epoch_holder(sampler), "set_epoch", None):
            set_epoch(position.epoch if position.sampler_epoch is None else position.sampler_epoch)
        if self._latest is None and self._next is None:
            _loader_number(loader, object())  # so that later loaders get the numbers that they had
        self._next = self._loaded = position
        self._latest, self._announced = None, announced_epoch(sampler)
        self._starts.clear()

    def _named(self, announced: tuple[int, int] | None) -> int | None:
        """The epoch that `set_epoch` has named since the last pass began."""
        return announced[0] if announced and announced != self._announced else None

    def _reference(self) -> Position:
        position = self._latest.start if self._latest else self._next
        assert position is not None
        return position

    def _resumed(self, named: int | None, announced: tuple[int, int] | None) -> Position | None:
        """The loaded position, if the next pass is to begin there."""
        loaded, latest = self._loaded, self._latest
        if loaded is None or (latest and (latest.taken > 1 or latest.exhausted)):
            return None
        if named is None:
            return loaded if not (latest and latest.taken) or _keeps_epoch(announced) else None
        if named == loaded.epoch and loaded.sampler_epoch is not None:
            return loaded if loaded.is_mid_pass else replace(loaded, sampler_epoch=None)
        has_ended = named == loaded.epoch - 1 and not loaded.is_mid_pass
        return loaded if named == loaded.epoch or has_ended else None

    def _new_start(
        self, loader: Any, named: int | None, announced: tuple[int, int] | None
    ) -> Position:
        generator = loader.generator or torch.default_generator
        drawn = generators.next_seed(generator)
        is_distributed = _distributed(loader) is not None
        # The same number again means that the script has restored the generator's state.
        key = drawn, announced if _keeps_epoch(announced) else None
        if self._latest is None and self._next is None:
            start = Position(_seed_for(loader, drawn))
        elif generators.is_just_seeded(generator) and is_distributed:
            start = self._reference().at_start(announced[0] if announced else 0)
        elif generators.is_just_seeded(generator):
            start = replace(self._reference(), seed=drawn)
            start = start.at_start(announced[0] if announced and not announced[1] else 0)
        elif key in self._starts and not is_distributed:
            start = self._starts[key]
        else:
            start = self._following(announced)
        self._starts[key] = start = start if named is None else start.at_start(named)
        if len(self._starts) > _REMEMBERED_PASSES:
            del self._starts[next(iter(self._starts))]
        return start

    def _following(self, announced: tuple[int, int] | None) -> Position:
        """Where the next pass begins if nothing says otherwise."""
        latest, start = self._latest, self._reference()
        if latest is None or not (latest.taken or latest.exhausted):
            return start
        if announced is None or not _keeps_epoch(announced):
            return start.at_start(start.epoch + 1)
        if latest.taken == 1 and not latest.exhausted:  # a look at one batch is not an epoch
            return start.at_start(start.epoch, start.repeat + 1, start.sampler_epoch)
        return start.at_start(start.epoch + 1, sampler_epoch=announced[0])


def ranks_of(loader: Any) -> Ranks:
    sampler = _distributed(loader)
    return find_ranks(None, None) if sampler is None else Ranks(sampler.rank, sampler.num_replicas)


def _keeps_epoch(announced: tuple[int, int] | None) -> bool:
    """Whether the sampler is the user's, and stays in its epoch until it is told another."""
    return announced is not None and not announced[1]


def _distributed(loader: Any) -> Any:
    samplers = nested_samplers(sampler_of(loader))
    found = (each for each in samplers if isinstance(each, data.DistributedSampler))
    names = ("seed", "rank", "num_replicas")  # a subclass need not have set them
    return next((each for each in found if all(hasattr(each, name) for name in names)), None)


def _seed_for(loader: Any, drawn: int) -> int:
    """A loader's seed, from the first number that it draws.

    With a DistributedSampler every rank needs the same seed, so that one rank's state serves all,
    but ranks often seed torch differently. They do make their loaders in the same order, so the
    sampler's seed and the loader's number in that order take the drawn number's place.
    """
    sampler = _distributed(loader)
    if sampler is None:
        return drawn
    return key_of(sampler.seed, _loader_number(loader, drawn), length_of(loader.dataset) or 0)


def _loader_number(loader: Any, drawn: object) -> int:
    sampler = _distributed(loader)
    if sampler is None:
        return 0
    settings = sampler.seed, sampler.rank, sampler.num_replicas, length_of(loader.dataset)
    return _loader_numbers[settings].setdefault(drawn, len(_loader_numbers[settings]))
