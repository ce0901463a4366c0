"""Checks of arguments that users type."""

import operator
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from dataserver_client.errors import UsageError, unknown_name

T = TypeVar("T")

_BYTES = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def check_int(name: str, value: Any, least: int = 0, most: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least or (most is not None and number > most):
        span = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise UsageError(f"{name} must be a whole number {span}, not {value!r}")
    return number


def choice(name: str, value: object, choices: Sequence[T]) -> T:
    for option in choices:
        if isinstance(value, type(option)) and value == option:
            return option
    raise UsageError(unknown_name(name, value, map(str, choices)))


def byte_count(name: str, value: object) -> int:
    """A size given as a number of bytes, or as text such as "8GB" or "512MiB"."""
    match = None if isinstance(value, bool) else _BYTES.fullmatch(str(value))
    if not match:
        raise UsageError(f'{name} must be a number of bytes or a size like "8GB", not {value!r}')
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    units, _, fraction = number.partition(".")
    scaled: int = int(units + fraction) * (1024 if binary else 1000) ** power // 10 ** len(fraction)
    return scaled


def byte_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
