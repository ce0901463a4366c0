"""Keeps a loader's state at the trainer's position while a wrapper reads ahead of the trainer."""

import contextlib
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dataserver_client.torch.dataloader import DataLoader
from dataserver_client.torch.progress import Progress, ranks_of
from dataserver_client.torch.sampler_pass import Position, SamplerPass

_END = object()


class LookaheadPass(SamplerPass):
    def __init__(self, *arguments: Any) -> None:
        # This holds the position and the number of draws before each batch that the wrapper holds.
        self.held: deque[tuple[Position | None, int]] = deque()
        super().__init__(*arguments)

    @property
    def is_peek(self) -> bool:
        return self.taken - len(self.held) <= 1 if self.held else super().is_peek

    def mark(self) -> tuple[Position | None, int]:
        return super().position(), self._drawn + self._ended

    def position(self) -> Position | None:
        position, draws = self.held[0] if self.held else (None, 0)
        if position is None:
            return super().position()
        since = self._drawn + self._ended - draws if self.used_generators else 0
        return replace(position, ahead=position.ahead + since)


class LookaheadProgress(Progress):
    is_wrapper_starting = False

    @property
    def latest(self) -> LookaheadPass | None:
        assert self._latest is None or isinstance(self._latest, LookaheadPass)
        return self._latest

    def _open_pass(self, loader: Any, start: Position, draws_seed: bool) -> SamplerPass:
        return LookaheadPass(loader, start, self._rank(loader), draws_seed)

    def _rank(self, loader: Any) -> int:
        return ranks_of(loader).rank


class LookaheadLoader(DataLoader[Any]):
    """The drop-in inside a wrapper that reads ahead. Used directly, it acts like the drop-in."""

    _progress: LookaheadProgress

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._progress = LookaheadProgress()

    def __iter__(self) -> Iterator[Any]:
        batches = super().__iter__()
        return self._held(batches) if self._progress.is_wrapper_starting else batches

    def delivered(self, wrapper: Iterator[Any], batches_a_step: int = 1) -> Iterator[Any]:
        """Yield the wrapper's items. Its first step must begin its pass over this loader."""
        progress = self._progress
        progress.is_wrapper_starting = True
        try:
            step = next(wrapper, _END)
        finally:
            progress.is_wrapper_starting = False
        held = progress.latest.held if progress.latest else deque()
        while step is not _END:
            for _ in range(min(batches_a_step, len(held))):
                held.popleft()
            yield step
            step = next(wrapper, _END)

    def _held(self, batches: Iterator[Any]) -> Iterator[Any]:
        with contextlib.suppress(StopIteration):
            batch = next(batches)
            current = self._progress.latest
            assert current is not None
            mark: tuple[Position | None, int] = current.start, current.mark()[1]
            while True:
                current.held.append(mark)
                yield batch
                mark = current.mark()
                batch = next(batches)
