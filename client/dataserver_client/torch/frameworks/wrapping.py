"""Wraps another library's functions, and rebuilds the loaders that they return."""

import functools
import types
from collections.abc import Callable, Mapping
from typing import Any

from dataserver_client.torch.dataloader import _ADDED_KEYWORDS, DataLoader

_TORCHS_PREFETCH_FACTOR = 2
_SETTINGS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "generator", "prefetch_factor", "persistent_workers"),
    *("pin_memory_device", "in_order"),
)


def wrap(wrappers: Mapping[tuple[Any, str], Callable[..., Any]]) -> None:
    """Send the calls of each (owner, name) to its wrapper, which gets the original first.

    If one of them is missing, this raises an AttributeError and changes nothing.
    """
    originals = [getattr(owner, name) for owner, name in wrappers]
    for ((owner, name), wrapper), original in zip(wrappers.items(), originals, strict=True):
        if isinstance(owner, type) or getattr(original, "__closure__", True):
            setattr(owner, name, _wrapped(original, wrapper))
        else:
            _wrap_in_place(original, wrapper)


def _wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    return functools.wraps(original)(lambda *given, **named: wrapper(original, *given, **named))


def _wrap_in_place(function: Any, wrapper: Callable[..., Any]) -> None:
    """Change the function itself, so that earlier `from ... import` statements get it too."""
    original = types.FunctionType(function.__code__, function.__globals__)
    original.__defaults__, original.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    functools.update_wrapper(original, function)
    del original.__wrapped__  # type: ignore[attr-defined]
    function.__code__, function.__defaults__ = _forward.__code__, None
    function.__kwdefaults__ = {"_wrapper": functools.partial(wrapper, original)}
    function.__wrapped__ = original


def _forward(*given: Any, _wrapper: Any, **named: Any) -> Any:
    return _wrapper(*given, **named)


def settings_of(loader: Any) -> dict[str, Any]:
    """The keywords that rebuild a loader as the drop-in, apart from its sampler and batch size."""
    settings = {name: getattr(loader, name) for name in _SETTINGS if hasattr(loader, name)}
    if isinstance(loader, DataLoader):
        given = vars(loader).keys() & {*_ADDED_KEYWORDS, "accelerate"}
        return settings | {name: getattr(loader, name) for name in given}
    if settings["prefetch_factor"] == _TORCHS_PREFETCH_FACTOR:
        del settings["prefetch_factor"]  # so that the daemon may advise more
    return settings


def sampling_of(loader: Any) -> dict[str, Any]:
    """The keywords for its sampler and batch size."""
    if loader.batch_size is None and loader.batch_sampler is not None:
        return {"batch_sampler": loader.batch_sampler}
    return {name: getattr(loader, name) for name in ("sampler", "batch_size", "drop_last")}
