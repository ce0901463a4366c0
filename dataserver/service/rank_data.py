"""Refuses to serve ranks of one job that see different data.

A job may make a new loader for each epoch while its data grows, and one rank may be ahead of
another. So a loader is compared only with its counterparts: those that are as many loaders into
their ranks' work, counting the loaders that began with the same seed and epoch.
"""

import os
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from dataserver.engine.open_datasets import DatasetHandle
from dataserver.service.connection import Connection
from dataserver_client.errors import DataChangedError

_FORGET_AFTER_S = 10.0  # without a loader; a later job may have the same name
_MOST_LOADERS = 100_000


@dataclass(eq=False)
class _View:
    """What one loader of one rank sees."""

    connection: Connection
    length: int
    fingerprint: str
    conflict: str | None = None

    @property
    def rank(self) -> int:
        return self.connection.opening.member.rank


@dataclass
class _Group:
    """The loaders of one job that share out one dataset."""

    processes: dict[int, int] = field(default_factory=dict)  # by rank
    views: dict[Hashable, _View] = field(default_factory=dict)  # by rank and loader
    counts: Counter[tuple[int, int, int]] = field(default_factory=Counter)  # by rank, seed, epoch
    counterparts: dict[tuple[int, int, int], list[_View]] = field(default_factory=dict)
    connections: list[Connection] = field(default_factory=list)
    used_at: float = field(default_factory=time.monotonic)


class RankDataChecker:
    def __init__(self, embedded: bool) -> None:
        self._embedded = embedded  # then all clients are one job's, and they name data by its path
        self._groups: dict[Hashable, _Group] = {}
        self._views: dict[Connection, _View] = {}

    def check(self, connection: Connection, holding: DatasetHandle, epoch: int) -> None:
        """Call for each Want. A loader that only looks at the length is compared with no other."""
        member = connection.opening.member
        if member.world_size == 1 or not (self._embedded or member.job):
            return
        if connection not in self._views:
            self._views[connection] = self._enter(connection, holding, epoch)
        if conflict := self._views[connection].conflict:
            raise DataChangedError(conflict)

    def forget_ended_jobs(self) -> None:
        now = time.monotonic()
        self._views = {each: view for each, view in self._views.items() if not each.closed}
        for key, group in list(self._groups.items()):
            group.connections = [each for each in group.connections if not each.closed]
            if group.connections:
                group.used_at = now
            elif now - group.used_at > _FORGET_AFTER_S:
                del self._groups[key]

    def _enter(self, connection: Connection, holding: DatasetHandle, epoch: int) -> _View:
        opening, dataset = connection.opening, holding.dataset
        member, seed = opening.member, opening.recipe.seed
        group = self._group(connection, holding)
        group.connections.append(connection)
        loader = member.rank, member.loader
        if view := group.views.get(loader):  # it has reconnected, and checks the data itself
            view.connection = connection
            return view
        is_stored = any(source.path.is_absolute() for source in holding.sources)
        # A Python dataset or an array in memory may rightly hold what is one rank's own.
        fingerprint = dataset.fingerprint if is_stored else ""
        view = group.views[loader] = _View(connection, dataset.length, fingerprint)
        group.counts[member.rank, seed, epoch] += 1
        place = seed, epoch, group.counts[member.rank, seed, epoch]
        # Those have no path either, so a rank's later ones may be quite other datasets.
        if is_stored or place[2] == 1:
            counterparts = group.counterparts.setdefault(place, [])
            for other in counterparts:
                _compare(view, other)
            counterparts.append(view)
        return view

    def _group(self, connection: Connection, holding: DatasetHandle) -> _Group:
        member = connection.opening.member
        job = "" if self._embedded else member.job
        # A relative path, or the label of a dataset that has no one path, may mean other files.
        named = not self._embedded or os.path.isabs(connection.opening.dataset)
        paths = () if named else tuple(source.path for source in holding.sources)
        fields = tuple(each.name for each in holding.dataset.schema)
        key = connection.user, job, member.name, paths, fields
        group = self._groups.get(key, _Group())
        restarted = group.processes.get(member.rank, member.process) != member.process
        if restarted or len(group.views) > _MOST_LOADERS:
            group = _Group()
        group.processes[member.rank] = member.process
        self._groups[key] = group
        return group


def _compare(view: _View, other: _View) -> None:
    if (view.length, view.fingerprint) == (other.length, other.fingerprint):
        return
    own, theirs = view.connection, other.connection
    if theirs.closed and theirs.opening.member.process == own.opening.member.process:
        return  # one process that plays the ranks in turn
    low, high = sorted((view, other), key=lambda each: each.rank)
    how = "as many, but other ones" if low.length == high.length else f"{high.length:,}"
    conflict = (
        f"rank {low.rank} and rank {high.rank} see different data in {own.opening.dataset}: the "
        f"first has {low.length:,} records and the second {how}, so their parts would not fit "
        "together. Finish writing the data, wait for all ranks at a barrier, and then make a new "
        "Loader on each. If a rank is to read data of its own, pass world_size=1"
    )
    view.conflict, other.conflict = view.conflict or conflict, other.conflict or conflict
