"""Finds the random generators that a sampler may draw from, and saves and restores them."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import torch
from dataserver_client.torch.samplers import nested_samplers, sampler_of

GLOBAL = {"torch": torch.default_generator, "random": random, "numpy": np.random}
_KINDS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def generators_of(loader: Any) -> dict[str, Any]:
    """Return the global, loader's and sampler's generators, by names that any process shares."""
    held = {"generator": loader.generator}
    for depth, sampler in enumerate(nested_samplers(sampler_of(loader))):
        attributes = getattr(sampler, "__dict__", {})
        held |= {"sampler." * (depth + 1) + name: value for name, value in attributes.items()}
    found = dict(GLOBAL)
    for name, value in held.items():
        has_state = isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom)
        if has_state and all(value is not other for other in found.values()):
            found[name] = value
    return found


def get_states(generators: Mapping[str, Any]) -> dict[str, Any]:
    """Return each generator's state, as data that JSON can hold and `==` can compare."""
    return {name: _plain(_get_state(generator)) for name, generator in generators.items()}


def set_states(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name in states.keys() & generators.keys():
        _set_state(generators[name], states[name])


@contextlib.contextmanager
def rewound(generators: Mapping[str, Any], states: Mapping[str, Any]) -> Iterator[None]:
    """Give the generators these states inside the context, and restore them afterwards."""
    before = get_states({name: generators[name] for name in states.keys() & generators.keys()})
    set_states(generators, states)
    try:
        yield
    finally:
        set_states(generators, before)


def seed_generator(loader: Any) -> Any:
    return loader.generator or torch.default_generator


def draw_seed(generator: Any) -> int:
    """The number that torch's loader draws for each pass."""
    drawn = torch.empty((), dtype=torch.int64, device=generator.device)
    return int(drawn.random_(generator=generator))


def next_seed(generator: Any) -> int:
    """What `draw_seed` would give, without drawing it."""
    return draw_seed(torch.Generator(generator.device).set_state(generator.get_state()))


def is_just_seeded(generator: Any) -> bool:
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return bool(torch.equal(fresh.get_state(), generator.get_state()))


def _get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes().hex()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        version, words, gaussian = state
        generator.setstate((version, tuple(words), gaussian))


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(member) for key, member in value.items()}
    if isinstance(value, tuple):
        return [list(member) if isinstance(member, tuple) else member for member in value]
    return value.tolist() if isinstance(value, np.ndarray) else value
