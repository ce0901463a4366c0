"""Decides where each pass of a DataLoader begins, from its generator, its sampler and its state."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch.utils import data

from dataserver_client.common.hashing import key_of
from dataserver_client.ranks import Ranks, find_ranks
from dataserver_client.torch import generators
from dataserver_client.torch.generators import seed_generator
from dataserver_client.torch.sampler_pass import Position, SamplerPass
from dataserver_client.torch.samplers import (
    announced_epoch,
    epoch_holder,
    length_of,
    nested_samplers,
    sampler_of,
)

_REMEMBERED_PASSES = 1024

# For DistributedSamplers with equal settings, this numbers each loader by the seed that it drew.
_loader_numbers: defaultdict[tuple[Any, ...], dict[object, int]] = defaultdict(dict)


class Progress:
    """Follows one loader's passes. It holds no reference to the loader, to avoid a cycle."""

    def __init__(self) -> None:
        self.used_generators: list[str] | None = None  # None until the sampler has run
        self.loads = 0
        self._next: Position | None = None  # The next pass begins here if `_latest` is None.
        self._latest: SamplerPass | None = None
        self._loaded: Position | None = None  # It is kept until a pass takes more than one batch.
        self._peeks = 0  # This counts the passes that took only one batch from the loaded position.
        self._announced: tuple[int, int] | None = None
        self._initial_seeds: set[int] = set()  # Any other means that the script reseeded.
        self._starts: dict[tuple[Any, ...], Position] = {}  # by the generator's next number

    def __getstate__(self) -> dict[str, Any]:
        """A running sampler cannot be pickled, so a copy begins with the next pass."""
        following = self._following(self._announced) if self._latest else self._next
        return {**vars(self), "_latest": None, "_next": following}

    def begin(self, loader: Any, draws_seed: bool = True) -> SamplerPass | None:
        """Begin a pass, or return None if it has no batch left. A restart draws no new seed."""
        announced = announced_epoch(self._epoch_source(loader))
        named = self._named(announced)
        start = self._resumed(named, announced)
        has_ended = start is not None and named is not None and start.epoch != named
        if start is None and not draws_seed and named is not None:
            self._loaded, start = None, self._at_epoch(self._reference(), named)
        elif start is None:
            self._loaded = None
            start = self._new_start(loader, named, announced)
        elif not start.is_mid_pass and self._is_new_seed(loader, start):
            self._next, self._latest, self._loaded = start, None, None
            start = self._new_start(loader, named, announced)
        self._announced, self._initial_seeds = announced, {seed_generator(loader).initial_seed()}
        if has_ended:  # the state was saved as the named epoch ended
            self._next, self._latest = start, None
            return None
        self._peeks += bool(self._latest and self._latest.taken)
        self._latest = current = self._open_pass(loader, start, draws_seed)
        self.used_generators = list(current.used_generators)
        return current

    def is_latest(self, current: SamplerPass | None) -> bool:
        return self._latest is current

    def follow(self, current: SamplerPass, loads: int) -> None:
        """A state describes the pass that last gave a batch, unless one was loaded since."""
        if loads == self.loads:
            self._latest = current

    def position(self, loader: Any) -> Position:
        """The position that a saved state holds."""
        announced = announced_epoch(self._epoch_source(loader))
        latest, generator = self._latest, seed_generator(loader)
        if latest is None and self._next is None:
            self._next = _first_position(loader, generators.draw_seed(generator), 0)
            self._initial_seeds = {generator.initial_seed()}
        position = latest.position() if latest else self._next
        named = self._named(announced)
        # During a pass only our own samplers' epochs count, since other samplers may increase
        # theirs as they start.
        is_ours = announced is not None and announced[1] > 0
        if named is not None and (is_ours or position is None or not position.is_mid_pass):
            position = self._resumed(named, announced) or self._at_epoch(self._reference(), named)
        elif position is None:
            start = self._reference()
            position = start.at_start(start.epoch + 1, sampler_epoch=start.sampler_epoch)
        if not position.is_mid_pass and self._was_reseeded(loader) and not _distributed(loader):
            return replace(
                position, seed=generators.next_seed(generator), seed_tag=seed_tag(loader)
            )
        return position

    def load(self, loader: Any, position: Position) -> None:
        sampler = self._epoch_source(loader)
        if set_epoch := getattr(epoch_holder(sampler), "set_epoch", None):
            set_epoch(position.epoch if position.sampler_epoch is None else position.sampler_epoch)
        if self._latest is None and self._next is None:
            _loader_number(loader, object())  # so that later loaders get the numbers that they had
        self._next = self._loaded = position
        self._latest, self._announced = None, announced_epoch(sampler)
        self._initial_seeds = {seed_generator(loader).initial_seed()}
        self._starts.clear()
        self._peeks, self.loads = 0, self.loads + 1

    def _epoch_source(self, loader: Any) -> Any:
        """The object whose `set_epoch` sets this loader's epochs."""
        return sampler_of(loader)

    def _open_pass(self, loader: Any, start: Position, draws_seed: bool) -> SamplerPass:
        return SamplerPass(loader, start, ranks_of(loader).rank, draws_seed)

    def _named(self, announced: tuple[int, int] | None) -> int | None:
        """Return the epoch that `set_epoch` has set since the last pass began, if any."""
        return announced[0] if announced and announced != self._announced else None

    def _was_reseeded(self, loader: Any) -> bool:
        return seed_generator(loader).initial_seed() not in self._initial_seeds

    def _is_new_seed(self, loader: Any, loaded: Position) -> bool:
        """Whether the script set a new seed after loading, and not the saved run's seed again."""
        if loaded.version_1_order or _distributed(loader):  # their seeds stay in either case
            return False
        return self._was_reseeded(loader) and seed_tag(loader) != loaded.seed_tag

    def _reference(self) -> Position:
        position = self._latest.start if self._latest else self._next
        assert position is not None
        return position

    def _resumed(self, named: int | None, announced: tuple[int, int] | None) -> Position | None:
        """The loaded position, if the next pass is to begin there."""
        loaded, latest = self._loaded, self._latest
        if loaded is None or (latest and not latest.is_peek):
            return None
        if named is None:
            # A script that takes every batch with `next(iter(loader))` must still make progress.
            is_stuck = latest and latest.taken and (self._peeks or not loaded.is_mid_pass)
            return None if is_stuck and not _keeps_epoch(announced) else loaded
        if named == loaded.epoch and loaded.sampler_epoch is not None:
            return loaded if loaded.is_mid_pass else replace(loaded, sampler_epoch=None)
        has_ended = named == loaded.epoch - 1 and not loaded.is_mid_pass
        return loaded if named == loaded.epoch or has_ended else None

    def _new_start(
        self, loader: Any, named: int | None, announced: tuple[int, int] | None
    ) -> Position:
        generator = seed_generator(loader)
        drawn, just_seeded = generators.next_seed(generator), generators.is_just_seeded(generator)
        is_distributed = _distributed(loader) is not None
        # The same number again means that the script has restored the generator's state.
        key = drawn, announced[0] if announced else None
        if self._latest is None and self._next is None:
            start = _first_position(loader, drawn, named or 0)
        elif key in self._starts and (just_seeded or not is_distributed):
            start = self._starts[key]
        elif (just_seeded or self._was_reseeded(loader)) and not is_distributed:
            epoch = 0 if just_seeded else self._following(announced).epoch
            epoch = announced[0] if announced and _keeps_epoch(announced) else epoch
            start = _first_position(loader, drawn, epoch if named is None else named)
            start = replace(start, version_1_order=self._reference().version_1_order)
        elif named is None:
            start = self._following(announced)
        else:
            start = self._at_epoch(self._reference(), named)
        self._starts[key] = start
        if len(self._starts) > _REMEMBERED_PASSES:
            del self._starts[next(iter(self._starts))]
        return start

    def _at_epoch(self, before: Position, epoch: int) -> Position:
        """An epoch that has run already gets its order again, but new augmentations."""
        has_run = self._latest is not None and not self._latest.is_peek
        is_rewound = epoch < before.epoch + (has_run and before.sampler_epoch is None)
        return replace(before.at_start(epoch), rewinds=before.rewinds + is_rewound)

    def _following(self, announced: tuple[int, int] | None) -> Position:
        """Where the next pass begins if nothing says otherwise."""
        latest, start = self._latest, self._reference()
        if latest is None or not (latest.taken or latest.exhausted):
            return start
        if announced is None or not _keeps_epoch(announced):
            return start.at_start(start.epoch + 1)
        if latest.is_peek:  # A pass that took only one batch is not an epoch.
            return start.at_start(start.epoch, start.repeat + 1, start.sampler_epoch)
        return start.at_start(start.epoch + 1, sampler_epoch=announced[0])


def seed_tag(loader: Any) -> int:
    """Return a hash of the generator's initial seed, small enough for JSON to hold exactly."""
    return key_of(seed_generator(loader).initial_seed()) >> 16


def ranks_of(loader: Any) -> Ranks:
    sampler = _distributed(loader)
    return find_ranks(None, None) if sampler is None else Ranks(sampler.rank, sampler.num_replicas)


def _keeps_epoch(announced: tuple[int, int] | None) -> bool:
    """Whether the sampler is the user's, and so stays in its epoch until `set_epoch` is called."""
    return announced is not None and not announced[1]


def _distributed(loader: Any) -> Any:
    samplers = nested_samplers(sampler_of(loader))
    found = (each for each in samplers if isinstance(each, data.DistributedSampler))
    names = ("seed", "rank", "num_replicas")  # a subclass need not have set them
    return next((each for each in found if all(hasattr(each, name) for name in names)), None)


def _first_position(loader: Any, drawn: int, epoch: int) -> Position:
    return Position(_seed_for(loader, drawn), epoch, seed_tag=seed_tag(loader))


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
