"""Notes on a transform which torchvision steps it was translated from.

Only a worker sees the data, so it needs this to give torchvision's result for masks, boxes, and
images of any mode or dtype. The note is no argument: a description, and so a fingerprint, is the
same with or without it. A recipe carries the notes beside its transforms.
"""

import copy
from collections.abc import Iterator, Sequence

from dataserver_client.transforms import Transform, Views

_ATTRIBUTE = "_translated_from"
# Follows the name of a resize that does not antialias tensors.
ALIASED = "aliased"


def source_of(transform: Transform) -> tuple[str, ...]:
    """Names such as "v2.Resize", in the order that they run. Empty if it was not translated."""
    source: tuple[str, ...] = getattr(transform, _ATTRIBUTE, ())
    return source


def is_from_v2(source: Sequence[str]) -> bool:
    return bool(source) and source[0].startswith("v2.")


def with_source(transform: Transform, *names: str) -> Transform:
    noted = copy.copy(transform)
    noted._settle(**{_ATTRIBUTE: (*source_of(transform), *names)})
    return noted


def every_transform(transforms: Sequence[Transform]) -> Iterator[Transform]:
    """Those inside Views too, in place of the Views."""
    for transform in transforms:
        if isinstance(transform, Views):
            for view in transform.views:
                yield from every_transform(view)
        else:
            yield transform


def list_sources(transforms: Sequence[Transform]) -> tuple[str, ...]:
    """As a recipe holds them."""
    sources = tuple(" ".join(source_of(each)) for each in every_transform(transforms))
    return sources if any(sources) else ()


def restore_sources(transforms: Sequence[Transform], sources: Sequence[str]) -> None:
    """The inverse of `list_sources`, for transforms that were just revived."""
    for transform, source in zip(every_transform(transforms), sources, strict=False):
        transform._settle(**{_ATTRIBUTE: tuple(source.split())})
