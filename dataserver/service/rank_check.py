"""Detects ranks of a job that differ in their seeds or their data, and ranks that are missing."""

import logging
import os
import time
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from dataserver.engine.open_datasets import DatasetHandle
from dataserver.service.connection import Connection
from dataserver_client.errors import DataChangedError, UsageError

log = logging.getLogger("dataserver")

_MISSING_RANKS_S = 10.0
_FORGET_AFTER_S = 10.0  # forget a job without loaders, since a later job may reuse its name
_MAX_LOADERS = 100_000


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
                    "only rank %s of %d is reading %s, and so gets only its share of the "
                    "records. For one rank to read all of them, pass world_size=1",
                    ", ".join(map(str, sorted(group.ranks))),
                    opening.member.world_size,
                    opening.dataset,
                )


@dataclass(eq=False)
class _LoaderView:
    """What one loader of one rank sees."""

    connection: Connection
    length: int
    fingerprint: str
    conflict: str | None = None

    @property
    def rank(self) -> int:
        return self.connection.opening.member.rank


@dataclass
class _JobLoaders:
    """The loaders of one job that divide one dataset between them."""

    processes: dict[int, int] = field(default_factory=dict)  # by rank
    views: dict[Hashable, _LoaderView] = field(default_factory=dict)  # by rank and loader
    counts: Counter[tuple[int, int, int]] = field(default_factory=Counter)  # by rank, seed, epoch
    counterparts: dict[tuple[int, int, int], list[_LoaderView]] = field(default_factory=dict)
    connections: list[Connection] = field(default_factory=list)
    used_at: float = field(default_factory=time.monotonic)


class RankDataChecker:
    """Refuses to serve ranks of one job that see different data.

    A job may make a new loader for each epoch while its data grows, and one rank may be ahead of
    another. So a rank's nth loader with a given seed and first epoch is compared only with its
    counterparts: the other ranks' nth loaders with that seed and epoch.
    """

    def __init__(self, embedded: bool) -> None:
        # If the daemon is embedded, all clients belong to one job and name data by its path.
        self._embedded = embedded
        self._groups: dict[Hashable, _JobLoaders] = {}
        self._views: dict[Connection, _LoaderView] = {}

    def check(self, connection: Connection, handle: DatasetHandle, epoch: int) -> None:
        """Call at each Want, so that a loader which only reads the length is never compared."""
        member = connection.opening.member
        if member.world_size == 1 or not (self._embedded or member.job):
            return
        if connection not in self._views:
            self._views[connection] = self._enter(connection, handle, epoch)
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

    def _enter(self, connection: Connection, handle: DatasetHandle, epoch: int) -> _LoaderView:
        opening, dataset = connection.opening, handle.dataset
        member, seed = opening.member, opening.recipe.seed
        group = self._group(connection, handle)
        group.connections.append(connection)
        loader = member.rank, member.loader
        if view := group.views.get(loader):  # a loader that reconnects checks the data itself
            view.connection = connection
            return view
        is_stored = any(isinstance(x.path, str) or x.path.is_absolute() for x in handle.sources)
        # A Python dataset or an array in memory may rightly differ from rank to rank.
        fingerprint = dataset.fingerprint if is_stored else ""
        view = group.views[loader] = _LoaderView(connection, dataset.length, fingerprint)
        group.counts[member.rank, seed, epoch] += 1
        place = seed, epoch, group.counts[member.rank, seed, epoch]
        # Such datasets have no path to tell them apart, so compare only each rank's first.
        if is_stored or place[2] == 1:
            counterparts = group.counterparts.setdefault(place, [])
            for other in counterparts:
                _compare(view, other)
            counterparts.append(view)
        return view

    def _group(self, connection: Connection, handle: DatasetHandle) -> _JobLoaders:
        member = connection.opening.member
        job = "" if self._embedded else member.job
        # A relative path, or the label of a dataset that has no single path, may mean other files.
        named = not self._embedded or os.path.isabs(connection.opening.dataset)
        paths = () if named else tuple(source.path for source in handle.sources)
        fields = tuple(each.name for each in handle.dataset.schema)
        key = connection.user, job, member.name, paths, fields
        group = self._groups.get(key, _JobLoaders())
        restarted = group.processes.get(member.rank, member.process) != member.process
        if restarted or len(group.views) > _MAX_LOADERS:
            group = _JobLoaders()
        group.processes[member.rank] = member.process
        self._groups[key] = group
        return group


def _compare(view: _LoaderView, other: _LoaderView) -> None:
    if (view.length, view.fingerprint) == (other.length, other.fingerprint):
        return
    own, theirs = view.connection, other.connection
    if theirs.closed and theirs.opening.member.process == own.opening.member.process:
        return  # one process is running the ranks one after another
    low, high = sorted((view, other), key=lambda each: each.rank)
    how = "as many different ones" if low.length == high.length else f"{high.length:,}"
    conflict = (
        f"rank {low.rank} and rank {high.rank} see different data in {own.opening.dataset}: the "
        f"first has {low.length:,} records and the second {how}, so their shares would not fit "
        "together. Finish writing the data, wait for all ranks at a barrier, and then make a new "
        "Loader on each. If each rank should read its own data, pass world_size=1"
    )
    view.conflict, other.conflict = view.conflict or conflict, other.conflict or conflict
