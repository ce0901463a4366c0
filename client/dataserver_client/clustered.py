"""Describes batches that are clusters of positions."""

from dataclasses import dataclass

from dataserver_client.common.checks import check_int, choice
from dataserver_client.errors import UsageError


@dataclass(frozen=True)
class Clustered:
    """Groups records by their scan positions. Pass it as `Loader(batches=...)`.

    Each rank gets one stripe of the scan, in `count` batches, as `plan_batches` makes them. `by`
    names the field that holds each record's position.
    """

    by: str = "position"
    count: int = 1
    method: str = "compact"
    axis: int = 0

    def __post_init__(self) -> None:
        from dataserver_client.planning import METHODS

        if not isinstance(self.by, str) or not self.by:
            raise UsageError(
                f'by must name a field, such as "position", not a {type(self.by).__name__}. For '
                "an array of your own, add it to the data or call plan_batches"
            )
        choice("method", self.method, METHODS)
        object.__setattr__(self, "count", check_int("count", self.count, 1))
        object.__setattr__(self, "axis", check_int("axis", self.axis, -(1 << 16), 1 << 16))
