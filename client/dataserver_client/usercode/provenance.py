"""Notes on each transform the torchvision transforms that it was translated from.

Only a worker sees the data, so it needs the note to give torchvision's result for masks, boxes, and
images of any mode or dtype. The note is not an argument, so a description and a fingerprint are the
same with or without it. A recipe carries the notes beside its transforms.
"""

import copy
from collections.abc import Iterator, Sequence

from dataserver_client.transforms import Transform

_ATTRIBUTE = "_translated_from"
# In a note, this follows the name of a resize that does not antialias tensors.
ALIASED = "aliased"


def source_of(transform: Transform) -> tuple[str, ...]:
    """Return names such as "v2.Resize" in running order, or none if it was not translated."""
    source: tuple[str, ...] = getattr(transform, _ATTRIBUTE, ())
    return source


def is_from_v2(source: Sequence[str]) -> bool:
    return bool(source) and source[0].startswith("v2.")


def with_source(transform: Transform, *names: str) -> Transform:
    noted = copy.copy(transform)
    noted._set(**{_ATTRIBUTE: (*source_of(transform), *names)})
    return noted


def every_transform(transforms: Sequence[Transform]) -> Iterator[Transform]:
    """Yield every transform in order, with nested transforms in place of their containers."""
    for transform in transforms:
        for nested in transform._nested:
            yield from every_transform(nested)
        if not transform._nested:
            yield transform


def list_sources(transforms: Sequence[Transform]) -> tuple[str, ...]:
    """Every transform's note, in the form that a recipe holds."""
    sources = tuple(" ".join(source_of(each)) for each in every_transform(transforms))
    return sources if any(sources) else ()


def restore_sources(transforms: Sequence[Transform], sources: Sequence[str]) -> None:
    """The inverse of `list_sources`, for transforms that `from_dict` has just made."""
    for transform, source in zip(every_transform(transforms), sources, strict=False):
        transform._set(**{_ATTRIBUTE: tuple(source.split())})
