"""Speeds up transforms that run in torch's workers, and tells the user what is still slow."""

import sys
from collections.abc import Callable
from typing import Any

from dataserver_client.usercode.pickles import label_of
from dataserver_client.usercode.slow_routes import (
    USE_OPEN_IMAGE,
    StepsSeen,
    about_steps,
    decodes_files,
    is_library_dataset,
)


class Acceleration:
    """It is made in the trainer, so that forked workers share the modules that it imports."""

    def __init__(self, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        self._switch: Any = None
        self.switch()

    def __reduce__(self) -> tuple[Any, ...]:
        return Acceleration, (self._is_wanted,)

    def switch(self) -> Any:
        """Return the context in which every Compose is accelerated, or None if there is none."""
        if self._switch is None and self._is_wanted and "torchvision.transforms" in sys.modules:
            from dataserver.inprocess.switch import Switch

            self._switch = Switch()
        return self._switch


class AcceleratingInit:
    """A worker_init_fn for an IterableDataset, whose workers torch runs without our fetcher."""

    def __init__(self, own: Callable[[int], Any] | None) -> None:
        self._own, self._acceleration = own, Acceleration(True)

    def __call__(self, worker: int) -> None:
        if self._own is not None:
            self._own(worker)
        if switch := self._acceleration.switch():
            switch.__enter__()  # for the rest of the worker's life


def dataset_notice(loader: Any, reason: str, seen: StepsSeen) -> list[str]:
    """Return advice for a dataset that the daemon does not serve, if there is any."""
    sentences = about_steps(seen.steps())
    if "folder" in seen.decoders:
        sentences.insert(0, "Change that to have the daemon serve it, which is faster.")
    elif "native" not in seen.decoders and (
        ("pillow" in seen.decoders and not is_library_dataset(loader.dataset))
        or decodes_files(loader.dataset)
    ):
        sentences.insert(0, USE_OPEN_IMAGE)
    place = "torch's workers" if loader.num_workers else "the trainer"
    opening = f"this {label_of(loader.dataset)} runs in {place}, not in the daemon, since {reason}."
    return sentences and [opening, *sentences]
