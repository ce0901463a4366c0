"""The transforms that change a record's targets and leave its image alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from dataserver_client.errors import UsageError
from dataserver_client.transforms.descriptions import Transform, is_sequence


@dataclass(frozen=True)
class SanitizeBoundingBoxes(Transform):
    """Drops each box that is too small or not inside the image, with all that belongs to it.

    `labels_getter` names the fields that hold one value for each box, or is None if there are
    none. By default that is "labels", or else the fields with "label" in their names.
    """

    min_size: float = 1.0
    min_area: float = 1.0
    labels_getter: str | int | Sequence[str | int] | None = "default"

    def __post_init__(self) -> None:
        for argument in ("min_size", "min_area"):
            least = self._numbers(argument)
            if len(least) != 1 or least[0] < 1:
                raise UsageError(f"{self._title(argument)} must be at least 1, not {least[0]}")
            self._set(**{argument: least[0]})
        given = self.labels_getter
        if given is None or given == "default":
            return
        names = given if isinstance(given, Sequence) and is_sequence(given) else [given]
        if not all(isinstance(name, str | int) for name in names):
            raise UsageError(
                f'{self._title("labels_getter")} takes names, such as ["labels", "area"], not '
                f"{given!r}. For a function, use torchvision's own step"
            )
        self._set(labels_getter=tuple(map(str, names)))

    def _least_size(self, before: tuple[int, int]) -> tuple[int, int]:
        return before
