"""Begins a loader's next pass at a given batch, without loading those before it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from dataserver_client.torch.dataloader import DataLoader
from dataserver_client.torch.frameworks.wrapping import sampling_of, settings_of
from dataserver_client.torch.sampler_pass import Position
from dataserver_client.torch.samplers import length_of, standard_sampler


def skip_to(loader: DataLoader[Any], batches: int) -> Position | None:
    """Return where the next pass now begins, or None if the whole epoch was skipped.

    The number counts from the epoch's start, also if a state has been loaded that lies within it.
    """
    progress, length = loader._progress, length_of(loader)
    position = progress.position(loader)
    if length is not None and batches >= length:
        has_ended = position is progress._loaded and not position.is_mid_pass
        progress.load(loader, position if has_ended else position.at_start(position.epoch + 1))
        return None
    standard = standard_sampler(loader)
    unit = standard.world_size * getattr(loader.batch_sampler, "batch_size", 1) if standard else 1
    if batches * unit != position.offset + len(position.early) * unit:
        position = replace(position, offset=batches * unit, checksum=None, early=(), ahead=0)
        # Going back into an epoch that has run continues it, so it gets no new augmentations.
        position = replace(position, rewinds=progress._reference().rewinds)
    progress.load(loader, position)
    return position


class RemainderLoader(DataLoader[Any]):
    """What `skip_first_batches` gives for a drop-in that has not been prepared.

    Its attributes are those of Accelerate's own result, so that it can be prepared in turn.
    """

    def __init__(self, theirs: Any, whole: DataLoader[Any], skipped: int) -> None:
        super().__init__(theirs.dataset, **settings_of(whole), **sampling_of(theirs))
        self._whole: DataLoader[Any] = whole._whole if isinstance(whole, RemainderLoader) else whole
        self._skipped: int = skipped + getattr(whole, "_skipped", 0)

    def __iter__(self) -> Iterator[Any]:
        has_batches = not self._skipped or skip_to(self._whole, self._skipped)
        return iter(self._whole if has_batches else ())

    def state_dict(self) -> dict[str, Any]:
        return self._whole.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._whole.load_state_dict(saved)

    def stats(self) -> dict[str, Any]:
        return self._whole.stats()
