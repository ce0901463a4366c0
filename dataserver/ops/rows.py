"""The records on their way through a chain of transforms."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dataserver.ops.renderer import DecodeTimer
from dataserver.ops.traits import PLAIN, Traits
from dataserver_client.common.schema import Columns, Indices, Kind
from dataserver_client.usercode.nesting import ALONE, VIEWS, place_of


@dataclass
class RowBatch:
    """Steps replace columns, and never write into them."""

    columns: Columns
    kinds: dict[str, Kind]
    positions: Indices
    seed: int
    clock: DecodeTimer
    records: Indices
    epoch: int = 0
    # Why rows were left out of a collated batch. Any other step raises BadRecordError instead.
    bad: dict[int, str] = field(default_factory=dict)
    like_pillow: bool = False
    # For the pictures that came from Python, or whose tags Python will be given.
    traits: dict[str, list[Traits]] = field(default_factory=dict)
    # Whether a dataset's PIL images keep any mode, as torchvision's steps expect, or become RGB.
    keeps_modes: bool = False
    # The fields that anything will read; None for all. The others may be left behind.
    wanted: frozenset[str] | None = None
    # Inside Views, the titles of the record's boxes and keypoints that no step can move.
    outside: Sequence[str] = ()

    def named(self, *kinds: Kind) -> list[str]:
        return [name for kind in kinds for name in self.columns if self.kinds[name] == kind]

    def keeps(self, name: str) -> bool:
        return self.wanted is None or name in self.wanted or name.partition("/")[0] in self.wanted

    def traits_of(self, name: str) -> list[Traits]:
        return self.traits.get(name) or [PLAIN] * len(self.columns[name])


def title_of(name: str) -> str:
    """A column as a message names it: 'mask', or sample[1]['boxes']."""
    links = [link for link in place_of(name).links if not link.form.startswith((ALONE, VIEWS))]
    if len(links) == 1 and isinstance(links[0].key, str):
        return repr(links[0].key)
    return "sample" + "".join(f"[{link.key!r}]" for link in links)
