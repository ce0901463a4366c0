"""The engine as the service sees it: it opens datasets, and gives a session for each loader."""

import os
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from dataserver.datasets.measured import measured
from dataserver.engine import image_memory, machine
from dataserver.engine.batch import LoaderQueue
from dataserver.engine.cache import RecordCache
from dataserver.engine.dedup import BatchDeduplicator
from dataserver.engine.executor import Executor
from dataserver.engine.loop import Loop
from dataserver.engine.memory import TRANSIENT_DESCRIPTORS, Budget, numbers
from dataserver.engine.open_datasets import DatasetHandle, DatasetRegistry
from dataserver.engine.open_recipe import OpenRecipe
from dataserver.engine.pool import ProgramHandle, WorkerPool
from dataserver.engine.reader import Readers
from dataserver.engine.recipe import CompiledRecipe, compile_recipe
from dataserver.engine.session import ReplySink, Session
from dataserver.engine.settings import Settings
from dataserver.engine.slots import Slots
from dataserver.sources.base import Source
from dataserver.sources.remote.fetcher import FETCHER, MOST_WINDOW_BYTES
from dataserver_client.common import shm_pickle
from dataserver_client.errors import DataServerError, LimitError, ReadError
from dataserver_client.protocol.messages import Opened, Recipe
from dataserver_client.spec import DatasetSpec

_VERIFY_EVERY_S = 1.0
_OWN_DESCRIPTORS = 64  # These are for listening sockets, databases and the files being read.
_SESSION_DESCRIPTORS = 2  # A session has a ZeroMQ connection, and its recipe has a program.


class OpenRequest(NamedTuple):
    """What a client wants opened."""

    name: str
    spec: Callable[[], DatasetSpec]  # It is called off the event loop.
    recipe: Recipe
    trusted: bool  # The client may bring Python of its own.
    user: str


class Engine:
    """Owns all that sessions share. Call `advance` after each round of the loop's events."""

    def __init__(self, loop: Loop, settings: Settings) -> None:
        self.settings = settings
        limit = machine.raise_descriptor_limit()
        own = min(_OWN_DESCRIPTORS + settings.workers, limit // 2)
        self.budget = Budget(settings.memory, limit, own)
        image_memory.set_limit(min(self.budget.total, image_memory.host_limit()))
        self.pool = WorkerPool(loop, settings)
        self.budget.on_freed = self.pool.forget
        self.datasets = DatasetRegistry(loop, self.pool, self._is_cached)
        self.cache = RecordCache(self.budget, settings)
        self.readers = Readers(loop, self.budget, settings)
        self._executor = Executor(loop, settings, self.budget, self.pool, self.readers, self.cache)
        self.scheduler = self._executor.scheduler
        self.sessions: dict[Session, None] = {}
        self.shared: Counter[str] = Counter()  # It counts the lookups and hits of shared batches.
        self.opening = 0  # It counts the datasets being opened, whose clients may have left.
        self._recipes: dict[object, tuple[OpenRecipe, BatchDeduplicator]] = {}
        self._verified_at = 0.0
        loop.ticks.append(self._tick)

    def advance(self) -> None:
        """Start all that can be started."""
        calls, pool = self.datasets.calls, self.pool
        pool.reap()
        self._executor.advance(may_dispatch=not calls.waiting or calls.dispatch())
        if pool.may_grow():
            pool.grow(self.scheduler.ready_tasks() + Counter(x.group for x in calls.waiting))

    def open(
        self,
        request: OpenRequest,
        sink: ReplySink,
        on_opened: Callable[[Session, Opened], None],
        on_error: Callable[[DataServerError], None],
    ) -> None:
        budget = self.budget
        spare = budget.descriptors + budget.files["slots"] - _SESSION_DESCRIPTORS * self.opening

        def spec() -> DatasetSpec:
            settled = request.spec()  # This comes first, since it frees what the client has sent.
            if spare < TRANSIENT_DESCRIPTORS // 2:
                raise LimitError(
                    f"the daemon's limit of {budget.descriptor_limit} file descriptors allows no "
                    "more clients. Close some loaders, or raise the daemon's `ulimit -n`"
                )
            return settled

        def prepare(handle: DatasetHandle, spec: DatasetSpec) -> tuple[CompiledRecipe, int]:
            dataset, recipe = handle.dataset, request.recipe
            if recipe.measure:
                dataset = measured(dataset, recipe.measure, handle.sources)
            compiled = compile_recipe(
                request.name, dataset, handle.identity, spec, recipe, request.trusted
            )
            return compiled, shm_pickle.dump(compiled.program)

        def succeed(handle: DatasetHandle, prepared: tuple[CompiledRecipe, int]) -> None:
            self.opening -= 1
            recipe, dedup = self._open_recipe(handle, *prepared, request.recipe.ragged)
            on_opened(self._new_session(recipe, dedup, sink, request.user), prepared[0].opened)

        def fail(error: DataServerError) -> None:
            self.opening -= 1
            on_error(error)

        if budget.descriptors < TRANSIENT_DESCRIPTORS:
            self._trim_slots()
        self.datasets.open(request.name, spec, prepare, succeed, fail)
        self.opening += 1

    def close(self) -> None:
        self.pool.close()
        image_memory.lift_limit()
        self._executor.close()
        if all(reader.idle for reader in self.readers.values()):  # Never close under a read.
            self.datasets.close()

    def _open_recipe(
        self, handle: DatasetHandle, compiled: CompiledRecipe, descriptor: int, ragged: bool
    ) -> tuple[OpenRecipe, BatchDeduplicator]:
        snapshot = handle.take_snapshot()
        key = compiled.key, snapshot and snapshot.token, ragged
        if key in self._recipes:
            os.close(descriptor)
        else:
            program = ProgramHandle(next(numbers), descriptor)
            pool, cache, recipes = self.pool, self.cache, self._recipes
            recipe = OpenRecipe(
                compiled, handle, program, snapshot, ragged, pool, cache, lambda: recipes.pop(key)
            )
            recipes[key] = recipe, BatchDeduplicator(self.scheduler, self.budget, self.shared)
        return self._recipes[key]

    def _new_session(
        self, recipe: OpenRecipe, dedup: BatchDeduplicator, sink: ReplySink, user: str
    ) -> Session:
        loader, scheduler, cache = LoaderQueue(user, recipe), self.scheduler, self.cache
        slots = Slots(
            self.budget, self.settings, cache, lambda: scheduler.share(loader), self._trim_slots
        )
        session = Session(
            loader, slots, sink, dedup, scheduler, self.readers, cache, self.settings, self._forget
        )
        self.sessions[session] = None
        self.budget.descriptors -= _SESSION_DESCRIPTORS
        return session

    def _forget(self, session: Session) -> None:
        del self.sessions[session]
        self.budget.descriptors += _SESSION_DESCRIPTORS

    def _is_cached(self, source: Source) -> bool:
        """Whether a cache or shared batch may hold the source's data. Opening threads call this."""
        others = {x.identity for x in list(self.datasets.handles) if source not in x.sources}
        return bool(self.budget.files["shared"] or self.cache.datasets_with_pixels() - others)

    def _trim_slots(self) -> None:
        for session in self.sessions:
            session.slots.trim()

    def _tick(self) -> None:
        FETCHER.window = min(self.budget.total // 4, MOST_WINDOW_BYTES)
        self.pool.tick()
        self.datasets.tick()
        self.readers.tick(self.datasets.sources())
        self.cache.keep_only({handle.identity for handle in self.datasets.handles})
        self.scheduler.tick()
        self._give_up_on_storage()
        if time.monotonic() - self._verified_at > _VERIFY_EVERY_S:
            self._verified_at = time.monotonic()
            for session in self.sessions:
                session.verify()

    def _give_up_on_storage(self) -> None:
        limit_s = self.settings.read_timeout
        for source, reader in self.readers.items():
            if reader.silent_s() > limit_s:
                error = ReadError(
                    f"the storage of {source.path} has not answered for {limit_s:g} s. Check the "
                    "disk or the mount, or raise `read_timeout`"
                )
                for session in self.sessions:
                    if source in session.recipe.handle.sources:
                        session.fail_all(error)
