"""Seeds the generators that a user's Python draws from, and keeps its libraries to one thread.

Saved states replay these seeds, so how they are used must never change. No library is imported
for this: each is set up when the user's code imports it.
"""

import functools
import importlib.machinery
import random
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from dataserver_client.usercode.albumentations import AlbumentationsSeeder

Seeder: TypeAlias = Callable[[int], object]


def _torch(torch: Any) -> Seeder:
    torch.set_num_threads(1)
    seeder: Seeder = torch.default_generator.manual_seed  # torch.manual_seed takes 100x as long
    return seeder


def _opencv(cv2: Any) -> Seeder:
    cv2.setNumThreads(1)
    return lambda seed: cv2.setRNGSeed(seed >> 16 & 0x7FFFFFFF)


def _albumentations(library: Any) -> Seeder:
    return AlbumentationsSeeder(library).__enter__().seed  # for the rest of the worker's life


_LIBRARIES: dict[str, Callable[[Any], Seeder]] = {
    "torch": _torch,
    "cv2": _opencv,
    "albumentations": _albumentations,
}


class Generators:
    """Seeds every generator. It is an import hook too, as a call may import a library and draw."""

    def __init__(self) -> None:
        self._seed = 0
        self._seeders = {
            name: set_up(sys.modules[name])
            for name, set_up in _LIBRARIES.items()
            if name in sys.modules
        }

    def reseed(self, seed: int) -> None:
        self._seed = seed
        random.seed(seed)
        np.random.seed(seed >> 32)  # torch has the same algorithm, and takes the low word
        for seeder in self._seeders.values():
            seeder(seed)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name) if name in _LIBRARIES else None
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        loader: Any = spec.loader
        loader.exec_module = functools.partial(self._import, name, loader.exec_module)
        return spec

    def _import(self, name: str, execute: Callable[[Any], None], module: Any) -> None:
        states = random.getstate(), np.random.get_state()
        execute(module)
        random.setstate(states[0])  # The import must not change this record's random draws.
        np.random.set_state(states[1])
        self._seeders[name] = _LIBRARIES[name](sys.modules[name])
        self._seeders[name](self._seed)


@functools.cache
def generators() -> Generators:
    sys.meta_path.insert(0, hook := Generators())
    return hook
