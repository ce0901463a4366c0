"""Seeds albumentations, whose transforms each keep generators of their own."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np

from dataserver_client.common.hashing import key_of

_GENERATORS: dict[str, Callable[[int], Any]] = {
    "random_generator": np.random.default_rng,
    "py_random": random.Random,
}


class AlbumentationsSeeder:
    """Inside `with`, every transform draws from generators made from one seed.

    The generators are replaced on the classes, so it does not matter where a transform is kept.
    """

    def __init__(self, library: Any, seed: int = 0) -> None:
        self._classes = (library.BasicTransform, library.BaseCompose)
        self._replaced: list[tuple[type, str, Any]] = []
        self.seed(seed)

    def seed(self, seed: int) -> None:
        self._seed = seed + 1  # must differ from the seed of the `random` module
        self._current: dict[tuple[str, int | None], Any] = {}
        self._made: dict[int, Any] = {}  # generators that the library made under this seed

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
            own = vars(transform).get(name)
            user_seed = getattr(transform, "seed", None)
            if user_seed is not None and self._made.get(id(own)) is own:
                return own  # the user seeded it for this very call
            # Pipelines that were given one seed must stay in step, so each has its own stream.
            key = name, None if user_seed is None else id(transform)
            if key not in self._current:
                seed = self._seed if user_seed is None else key_of(self._seed, user_seed)
                self._current[key] = _GENERATORS[name](seed)
            return self._current[key]

        def keep(transform: Any, own: Any) -> None:
            if all(own is not shared for shared in self._current.values()):
                vars(transform)[name] = self._made[id(own)] = own

        return property(get, keep)
