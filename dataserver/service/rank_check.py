"""Catches two mistakes of a job's ranks: seeds that differ, and ranks that never come."""

import logging
import time
from dataclasses import dataclass, field

from dataserver.service.connection import Connection
from dataserver_client.errors import UsageError

log = logging.getLogger("dataserver")

_MISSING_RANKS_S = 10.0


@dataclass
class _Rank:
    latest: Connection
    process: int
    seeds: set[int] = field(default_factory=set)  # a job may give each epoch a seed of its own


@dataclass
class _RankGroup:
    since: float
    ranks: dict[int, _Rank] = field(default_factory=dict)
    warned: bool = False


class RankChecker:
    """Compares the ranks that read one dataset through an embedded daemon."""

    def __init__(self) -> None:
        self._groups: dict[str, _RankGroup] = {}

    def check(self, connection: Connection) -> None:
        """Call at each Want, not at Open: a loaded state may change the seed in between."""
        member, seed = connection.opening.member, connection.opening.recipe.seed
        if member.world_size == 1:
            return
        group = self._groups.setdefault(member.name, _RankGroup(time.monotonic()))
        process = connection.peer.pid if connection.peer else 0
        own = group.ranks.setdefault(member.rank, _Rank(connection, process))
        own.latest, own.process = connection, process
        own.seeds.add(seed)
        for rank, other in group.ranks.items():
            theirs = other.latest.opening.recipe.seed
            replaced = other.latest.closed and other.process == process
            if not replaced and theirs not in own.seeds and seed not in other.seeds:
                raise UsageError(
                    f"rank {member.rank} has seed={seed}, but rank {rank} has seed={theirs}, so "
                    "some records would be seen twice and others never. Give every rank the same "
                    "seed; each still gets its own records and random draws"
                )

    def warn_of_missing_ranks(self, ending: bool = False) -> None:
        for group in self._groups.values():
            if group.warned or not (ending or time.monotonic() - group.since > _MISSING_RANKS_S):
                continue
            group.warned = True
            opening = next(iter(group.ranks.values())).latest.opening
            if len(group.ranks) < opening.member.local_size:
                log.warning(
                    "only rank %s of %d is reading %s, and so gets only a part of it. If that is "
                    "to read all of it alone, pass world_size=1",
                    ", ".join(map(str, sorted(group.ranks))),
                    opening.member.world_size,
                    opening.dataset,
                )
