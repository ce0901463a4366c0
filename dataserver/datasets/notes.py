"""A dataset's warnings, some of which concern only the loaders that get certain fields."""

from collections.abc import Collection, Iterable, Mapping
from typing import Self

from dataserver.datasets.base import Dataset


class FieldWarning(str):
    """A warning for loaders that get one of `served`, and none of `unserved`."""

    served: frozenset[str]
    unserved: frozenset[str] | None  # None unless it advises how to get further fields

    @classmethod
    def of(cls, text: str, served: Iterable[str], unserved: Iterable[str] | None = None) -> Self:
        warning = cls(text.encode(errors="backslashreplace").decode())  # A path may be no UTF-8.
        warning.served = frozenset(served)
        warning.unserved = None if unserved is None else frozenset(unserved)
        return warning


def notes_of(dataset: Dataset, fields: Collection[str]) -> list[str]:
    """What to tell a loader that gets these fields."""
    return [
        str(text)
        for text in (*dataset.facts.get("notes", ()), *dataset.facts.get("warnings", ()))
        if not isinstance(text, FieldWarning)
        or (not text.served.isdisjoint(fields) and set(fields).isdisjoint(text.unserved or ()))
    ]


def advice_on_fields(dataset: Dataset) -> list[str]:
    """The warnings that may explain why the dataset lacks a field that a loader has asked for."""
    warnings = dataset.facts.get("warnings", ())
    return [x for x in warnings if isinstance(x, FieldWarning) and x.unserved is not None]


def warnings_within(
    dataset: Dataset, part: str = "", names: Mapping[str, str] | None = None
) -> list[str]:
    """Return a part's warnings as the dataset that it is part of gives them.

    `names` has the part's field for each field of the whole, if those were chosen one by one.
    Advice on asking for further fields then no longer applies.
    """
    warnings: list[str] = []
    for own in dataset.facts.get("warnings", ()):
        text = f"in {part}: {own}" if part else own
        if not isinstance(own, FieldWarning):
            warnings.append(text)
        elif names is None:
            warnings.append(FieldWarning.of(text, own.served, own.unserved))
        elif own.unserved is None and (served := [x for x in names if names[x] in own.served]):
            warnings.append(FieldWarning.of(text, served))
    return warnings
