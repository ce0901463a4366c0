"""The transform that makes several views of an image, each with its own list of transforms."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dataserver_client.errors import UsageError
from dataserver_client.transforms.descriptions import Transform, is_sequence, to_dict

_MAX_VIEWS = 64


@dataclass(frozen=True, init=False)
class Views(Transform):
    """Turns each image into a list of independently drawn views: one for each list given."""

    views: tuple[tuple[Transform, ...], ...]

    def __init__(self, *each: Any, views: Sequence[Any] = ()) -> None:
        from dataserver_client.usercode.from_torchvision import transform_list

        if not is_sequence(views) or not 1 <= len(each) + len(views) <= _MAX_VIEWS:
            raise UsageError(f"Views takes from 1 to {_MAX_VIEWS} lists of transforms")
        self._set(views=tuple(map(transform_list, (*each, *views))))

    @property
    def _nested(self) -> Sequence[Sequence[Transform]]:
        return self.views

    def _arguments(self, code: bool) -> dict[str, Any]:
        return {"views": [[to_dict(transform, code) for transform in view] for view in self.views]}
