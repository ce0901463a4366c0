"""The transforms that choose at random, for each record, which of their lists to apply."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dataserver_client.errors import UsageError
from dataserver_client.transforms.descriptions import Transform, _SameSize, to_dict
from dataserver_client.transforms.views import Views

_MOST_CHOICES = 256


@dataclass(frozen=True)
class _Branching(_SameSize):
    transforms: Any

    def _branch(self, steps: Any) -> tuple[Transform, ...]:
        from dataserver_client.usercode.from_torchvision import transform_list

        branch = transform_list(steps)
        if any(isinstance(each, Views) for each in branch):
            name = type(self).__name__
            raise UsageError(f"{name} cannot hold Views. Put the {name} inside each view")
        return branch

    def _least_size(self, before: tuple[int, int]) -> tuple[int, int]:
        sizes = []
        for branch in self._branches:
            size = before
            for transform in branch:
                size = transform._least_size(size)
            sizes.append(size)
        return min(height for height, _ in sizes), min(width for _, width in sizes)

    @property
    def _branches(self) -> Sequence[Sequence[Transform]]:
        """The lists of transforms, of which each record gets one."""
        return self._nested


@dataclass(frozen=True)
class RandomApply(_Branching):
    """Applies all of `transforms` with probability `p`, and otherwise none."""

    p: float = 0.5

    def __post_init__(self) -> None:
        self._set(transforms=self._branch(_members(self.transforms)), p=self._number("p", 0, 1))

    @property
    def _nested(self) -> Sequence[Sequence[Transform]]:
        return (self.transforms,)

    @property
    def _branches(self) -> Sequence[Sequence[Transform]]:
        return self.transforms, ()

    def _arguments(self, code: bool) -> dict[str, Any]:
        return {"transforms": [to_dict(each, code) for each in self.transforms], "p": self.p}


@dataclass(frozen=True)
class RandomChoice(_Branching):
    """Applies one of `transforms`, each of which may be a list. `p` holds their weights."""

    p: Sequence[float] | None = None

    def __post_init__(self) -> None:
        members = _members(self.transforms)
        if not 1 <= len(members) <= _MOST_CHOICES:
            raise UsageError(f"RandomChoice takes a list of 1 to {_MOST_CHOICES} transforms")
        weights = (1.0,) * len(members) if self.p is None else self._numbers("p")
        if len(weights) != len(members) or min(weights) < 0 or not any(weights):
            raise UsageError(
                f"RandomChoice's p needs one weight for each of its {len(members)} transforms, "
                f"none below 0 and not all 0, but it is {self.p!r}"
            )
        self._set(transforms=tuple(map(self._branch, members)), p=weights)

    @property
    def _nested(self) -> Sequence[Sequence[Transform]]:
        branches: Sequence[Sequence[Transform]] = self.transforms
        return branches

    def _arguments(self, code: bool) -> dict[str, Any]:
        branches = [[to_dict(each, code) for each in branch] for branch in self.transforms]
        return {"transforms": branches, "p": self.p}


def _members(transforms: Any) -> list[Any]:
    """Return the transforms as a list. torch's ModuleList counts as one, though it is callable."""
    if isinstance(transforms, Iterable) and not isinstance(transforms, str | bytes | Mapping):
        return list(transforms)
    return [transforms]
