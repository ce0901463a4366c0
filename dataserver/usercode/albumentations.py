"""Calls albumentations, which takes a record's fields as keywords."""

from typing import Any, NamedTuple

from dataserver.ops.coordinates import find_coordinates
from dataserver.ops.rows import RowBatch, title_of
from dataserver_client.common.schema import Array
from dataserver_client.errors import UsageError


class OnImage(NamedTuple):
    """An albumentations transform, as a function of the image."""

    transform: Any

    def __call__(self, image: Array) -> Any:
        return self.transform(image=image)["image"]


def check_keys(rows: RowBatch, transform: Any) -> None:
    """albumentations passes over the keywords that it does not know."""
    if not _moves(transform):
        return
    found = find_coordinates(rows)
    titles = [title_of(name) for name in (*rows.named("mask"), *found.typed) if rows.keeps(name)]
    known = set(map(repr, transform.available_keys))
    for title in (*titles, *found.plain):
        if title not in known:
            raise UsageError(
                f"albumentations moves the image, but does not know the key {title}. Call it "
                '"mask", "masks", "bboxes" or "keypoints", or name it in `additional_targets`'
            )


def _moves(transform: Any) -> bool:
    bases = {kind.__name__ for kind in type(transform).__mro__}
    if "BaseCompose" in bases:
        return any(map(_moves, transform.transforms))
    return "DualTransform" in bases and not bases & {"BaseDropout", "NoOp"}
