"""The transforms that change a record's targets and leave its image alone."""

from dataclasses import dataclass
from typing import Any

from dataserver_client.errors import UsageError
from dataserver_client.transforms.descriptions import _SameSize, is_sequence
from dataserver_client.transforms.lookups import paths_of


@dataclass(frozen=True)
class SanitizeBoundingBoxes(_SameSize):
    """Drops each box that is too small or not inside the image, with all that belongs to it.

    `labels_getter` names the fields that hold one value for each box, or is None if there are
    none. By default that is "labels", or else the fields with "label" in their names. A
    function that only looks them up will do too, such as `lambda sample: sample[1]["labels"]`.
    """

    min_size: float = 1.0
    min_area: float = 1.0
    labels_getter: Any = "default"

    def __post_init__(self) -> None:
        self._set(min_size=self._number("min_size", 1), min_area=self._number("min_area", 1))
        given = self.labels_getter
        if given is None or given == "default":
            return
        names = given if is_sequence(given) else [given]
        if callable(given):
            names = paths_of(given) or names
        if not all(isinstance(name, str | int) for name in names):
            raise UsageError(
                f'{self._title("labels_getter")} takes names, such as ["labels", "area"], or a '
                f"function that only looks them up, not {given!r}. For any other function, use "
                "torchvision's own transform"
            )
        self._set(labels_getter=tuple(map(str, names)))
