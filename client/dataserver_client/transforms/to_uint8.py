"""A transform that is made only by translating torchvision's transforms."""

from dataclasses import dataclass

from dataserver_client.transforms.descriptions import _SameSize


@dataclass(frozen=True)
class ToUint8(_SameSize):
    """v2's `ToDtype(torch.uint8)`, which its recipes put after `ToImage` for other dtypes."""

    scale: bool = False

    def __post_init__(self) -> None:
        self._set(scale=self._flag("scale"))
