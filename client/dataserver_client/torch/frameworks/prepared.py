"""The drop-in inside a loader that Accelerate has prepared. Accelerate still does the sharding."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, SeedableRandomSampler
from torch.utils import data

from dataserver_client.common.hashing import ORDER, key_of
from dataserver_client.errors import UsageError
from dataserver_client.torch import generators
from dataserver_client.torch.dataloader import DataLoader
from dataserver_client.torch.frameworks.lookahead import LookaheadLoader, LookaheadProgress
from dataserver_client.torch.frameworks.skipping import skip_to
from dataserver_client.torch.frameworks.wrapping import sampling_of, settings_of
from dataserver_client.torch.progress import seed_tag
from dataserver_client.torch.sampler_pass import Position, SamplerPass
from dataserver_client.torch.samplers import (
    SetEpochMixin,
    announced_epoch,
    length_of,
    nested_samplers,
    sampler_of,
    with_set_epoch,
)

# These are the generators' next numbers, for each loader that was prepared since a pass last began.
_seeds_in_use: list[int] = []


class _PreparedProgress(LookaheadProgress):
    """Its seed is fixed when the loader is prepared, before any checkpoint moves the generator."""

    def __init__(self, loader: Any) -> None:
        super().__init__()
        self.epochs = SetEpochMixin()  # Only the script sets these, never Accelerate.
        generator = generators.seed_generator(loader)
        # Drawing the number would shift the trainer's own draws when a resumed run prepares again.
        drawn = generators.next_seed(generator)
        seed = key_of(drawn, _seeds_in_use.count(drawn)) if drawn in _seeds_in_use else drawn
        _seeds_in_use.append(drawn)
        self._next = Position(seed, seed_tag=seed_tag(loader))
        self._initial_seeds = {generator.initial_seed()}

    @property
    def named_epoch(self) -> int | None:
        return self._named(announced_epoch(self.epochs))

    def _epoch_source(self, loader: Any) -> Any:
        return self.epochs

    def _rank(self, loader: Any) -> int:
        """The ranks of a tensor-parallel group read the same shard, and need the same batches."""
        samplers = nested_samplers(sampler_of(loader))
        return next((x.process_index for x in samplers if isinstance(x, BatchSamplerShard)), 0)

    def _open_pass(self, loader: Any, start: Position, draws_seed: bool) -> SamplerPass:
        _seeds_in_use.clear()
        return super()._open_pass(loader, start, draws_seed)

    def _new_start(
        self, loader: Any, named: int | None, announced: tuple[int, int] | None
    ) -> Position:
        if self._latest is None and not self.loads and not self._was_reseeded(loader):
            # A generator that has just been seeded would otherwise replace the fixed seed.
            key = generators.next_seed(generators.seed_generator(loader)), named
            start = self._reference()
            self._starts[key] = start if named is None else self._at_epoch(start, named)
        return super()._new_start(loader, named, announced)


@dataclass
class _Ordering:
    """What decides the order of a prepared loader, beyond the drop-in's own state."""

    iteration: int = 0  # the epoch that Accelerate tells the samplers and the dataset
    seed: int | None = None  # of Accelerate's seedable sampler, or of its shuffle across ranks
    shuffles: int = 0  # how many orders that shuffle has begun
    is_open: bool = False  # the trainer is still in its loop over a pass


class PreparedLoader(LookaheadLoader):
    """`adapter` is always Accelerate's wrapper around this loader, or a copy that skips batches."""

    _progress: _PreparedProgress

    def __init__(self, adapter: Any, source: Any, shuffles: bool, is_stateful: bool) -> None:
        """`shuffles` says that the source was made with shuffle=True and nothing more."""
        theirs = adapter.base_dataloader
        sampling, batches = sampling_of(theirs), theirs.batch_sampler
        is_plain = type(batches) is data.BatchSampler
        if shuffles and is_plain and type(batches.sampler) is data.RandomSampler:
            sampler = with_set_epoch(batches.sampler)
            batches = data.BatchSampler(sampler, batches.batch_size, batches.drop_last)
            sampling = {"batch_sampler": batches}
        super().__init__(theirs.dataset, **settings_of(source), **sampling)
        self._progress = _PreparedProgress(self)
        if "batch_sampler" in sampling:
            self.sampler.batch_sampler_used = self._progress.epochs
        self.is_stateful = is_stateful
        self._shuffler = getattr(adapter, "synchronized_generator", None) if shuffles else None
        self._ordering = _Ordering(seed=self._shuffler and self._shuffler.initial_seed())
        self._restarts: bool | None = None  # True restarts a loaded pass, and False ends it.
        self._is_reader = not isinstance(adapter, DataLoaderDispatcher) or (
            adapter.state.process_index == 0
        )

    def __iter__(self) -> Iterator[Any]:
        is_idle = self._progress.is_wrapper_starting and not self._is_reader
        return iter(()) if is_idle else super().__iter__()

    def name_epoch(self, epoch: int) -> None:
        if not self._progress.is_wrapper_starting:
            self._progress.epochs.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        ordering, named = self._ordering, self._progress.named_epoch
        if seedable := self._seedable():
            ordering = replace(ordering, seed=seedable.initial_seed)
        saved = super().state_dict()
        if named is not None:
            is_begun = bool(saved["offset"] or saved.get("early"))
            ordering = replace(ordering, iteration=named, shuffles=named + is_begun)
        return {**saved, "accelerate": asdict(ordering)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        try:
            ordering = _Ordering(**saved["accelerate"])
        except (KeyError, TypeError):
            raise UsageError(
                "this is not the state of a loader that Accelerate has prepared. Pass what the "
                "prepared loader's state_dict() returned"
            ) from None
        super().load_state_dict(saved)
        self._ordering, self._restarts = ordering, None
        if (seedable := self._seedable()) and ordering.seed is not None:
            seedable.initial_seed = ordering.seed

    def load_checkpoint(self, saved: Mapping[str, Any]) -> None:
        """Unless the loader is stateful, the script expects to say how many batches to skip."""
        self.load_state_dict(saved)
        self._restarts = None if self.is_stateful else self._ordering.is_open

    def run(self, adapter: Any, steps: Iterator[Any], skipped: int) -> Iterator[Any]:
        """One pass of the adapter. `steps` is its own iterator, which has not started."""
        progress, ordering, batches_a_step = self._progress, self._ordering, _per_step(adapter)
        named = progress.named_epoch
        if named is not None:
            ordering.iteration = named
        loaded = progress._loaded
        is_all = skipped and length_of(adapter) == 0
        start = self._start(len(self) if is_all else skipped * batches_a_step, named)
        if skipped and start is None:
            if named is not None or progress._loaded is not loaded:
                ordering.iteration += 1
            ordering.shuffles = ordering.shuffles if named is None else named + 1
            return
        goes_on = start is not None and bool(start.generators)
        ordering.shuffles = ordering.shuffles + (not goes_on) if named is None else named + 1
        if self._shuffler is not None and ordering.seed is not None:
            self._shuffler.manual_seed(key_of(ordering.seed, ORDER, ordering.shuffles))
        adapter.iteration = iteration = ordering.iteration
        ordering.is_open = True
        try:
            for number, step in enumerate(self.delivered(steps, batches_a_step)):
                if skipped and not number and not goes_on:
                    self._warn_of_global_draws()
                ordering.iteration = iteration + adapter.end_of_dataloader
                yield step
        finally:
            ordering.is_open = False

    def _start(self, skipped: int, named: int | None) -> Position | None:
        """Return where the pass begins, or None if it is a new epoch or is skipped entirely."""
        progress, restarts, self._restarts = self._progress, self._restarts, None
        if skipped:
            return skip_to(self, skipped)
        start = progress._resumed(named, announced_epoch(progress.epochs))
        if start is None or not start.is_mid_pass:
            return None
        if restarts is None:
            return start
        if restarts or named is not None:
            return skip_to(self, 0)
        progress.load(self, start.at_start(start.epoch + 1))  # the script had left that pass
        return None

    def _seedable(self) -> Any:
        samplers = nested_samplers(sampler_of(self))
        return next((x for x in samplers if isinstance(x, SeedableRandomSampler)), None)

    def _warn_of_global_draws(self) -> None:
        if generators.GLOBAL.keys() & (self._progress.used_generators or ()):
            warnings.warn(
                f"{type(nested_samplers(sampler_of(self))[-1]).__name__} draws from a global "
                "generator, and this loader has no checkpoint with the order of the epoch whose "
                "first batches it skips. So the rest of the epoch may repeat and miss records. "
                "Resume with accelerator.save_state and load_state",
                stacklevel=3,
            )


def _per_step(adapter: Any) -> int:
    """How many of the loader's batches make one step. A dispatcher reads those of all ranks."""
    if not isinstance(adapter, DataLoaderDispatcher) or adapter.split_batches:
        return 1
    return 1 if getattr(adapter, "submesh_tp", None) else int(adapter.state.num_processes)


def only_shuffles(loader: Any) -> bool:
    """Whether the loader's order is that of shuffle=True, without a generator of the script's."""
    sampler = sampler_of(loader)
    if not isinstance(sampler, data.RandomSampler) or sampler.generator is not None:
        return False
    if isinstance(loader, DataLoader):
        return isinstance(sampler, SetEpochMixin)
    is_whole = not sampler.replacement and sampler.num_samples == length_of(loader.dataset)
    return type(sampler) is data.RandomSampler and is_whole
