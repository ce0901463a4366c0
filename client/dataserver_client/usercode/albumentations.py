"""Seeds albumentations, whose transforms each keep generators of their own."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

_GENERATORS: dict[str, Callable[[int], Any]] = {
    "random_generator": np.random.default_rng,
    "py_random": random.Random,
}


class AlbumentationsSeeder:
    """Inside `with`, every transform draws from generators made from one seed.

    It replaces them on the classes, so it does not matter where a transform is kept.
    """

    def __init__(self, library: Any, seed: int = 0) -> None:
        self._classes = (library.BasicTransform, library.BaseCompose)
        self._replaced: list[tuple[type, str, Any]] = []
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seed = seed + 1  # so that it differs from the `random` module's
        self._current: dict[str, Any] = {}
        self._seeded: dict[tuple[int, str], Any] = {}  # by the user, since this seed was set

    def __enter__(self) -> "AlbumentationsSeeder":
        for kind in self._classes:
            for name in _GENERATORS:
                self._replaced.append((kind, name, vars(kind).get(name)))
                setattr(kind, name, self._shared(name))
        return self

    def __exit__(self, *exception: object) -> None:
        while self._replaced:
            kind, name, before = self._replaced.pop()
            if before is None:
                delattr(kind, name)
            else:
                setattr(kind, name, before)

    def _shared(self, name: str) -> property:
        def get(transform: Any) -> Any:
            own = self._seeded.get((id(transform), name))
            if own is not None and own is vars(transform).get(name):  # noqa: SIM102
                if getattr(transform, "seed", None) is not None:
                    return own
            if name not in self._current:
                self._current[name] = _GENERATORS[name](self._seed)
            return self._current[name]

        def keep(transform: Any, own: Any) -> None:
            vars(transform)[name] = self._seeded[id(transform), name] = own

        return property(get, keep)
