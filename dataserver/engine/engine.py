"""The engine as the service sees it: datasets are opened, and give sessions."""

import os
import time
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from dataserver.engine.loop import Loop
from dataserver.engine.memory import PASSING_DESCRIPTORS, numbers
from dataserver.engine.open_datasets import DatasetHandle
from dataserver.engine.plan import Plan
from dataserver.engine.pool import ProgramHandle
from dataserver.engine.recipe import CompiledRecipe, compile_recipe
from dataserver.engine.resources import Resources
from dataserver.engine.session import DESCRIPTORS, ReplySink, Session
from dataserver.engine.settings import Settings
from dataserver.engine.sharing import Sharing
from dataserver.engine.turns import Turns
from dataserver_client.common import shm_pickle
from dataserver_client.errors import DataServerError, LimitError, ReadError
from dataserver_client.protocol.messages import Opened, Recipe
from dataserver_client.spec import DatasetSpec

_VERIFY_EVERY_S = 1.0


class OpenRequest(NamedTuple):
    """What a client wants opened."""

    name: str
    spec: Callable[[], DatasetSpec]  # called off the loop
    recipe: Recipe
    trusted: bool  # it may bring Python of its own
    user: str


class Engine:
    def __init__(self, loop: Loop, settings: Settings) -> None:
        self.resources = Resources(loop, settings)
        self.turns = Turns(self.resources)
        self.shared: Counter[str] = Counter()  # lookups and hits of shared batches
        self._plans: dict[str, tuple[Plan, Sharing]] = {}
        self.opening = 0  # for clients, who may have left meanwhile
        self._verified_at = 0.0
        loop.ticks += [self._give_up_on_storage, self._verify]

    def open(
        self,
        order: OpenRequest,
        outlet: ReplySink,
        on_opened: Callable[[Session, Opened], None],
        on_error: Callable[[DataServerError], None],
    ) -> None:
        def prepare(holding: DatasetHandle, spec: DatasetSpec) -> tuple[CompiledRecipe, int]:
            blueprint = compile_recipe(
                order.name, holding.dataset, holding.identity, spec, order.recipe, order.trusted
            )
            return blueprint, shm_pickle.dump(blueprint.program)

        def begin(holding: DatasetHandle, prepared: tuple[CompiledRecipe, int]) -> None:
            self.opening -= 1
            plan, sharing = self._plan(holding, *prepared)
            session = Session(self.resources, self.turns, plan, sharing, outlet, order.user)
            on_opened(session, prepared[0].opened)

        def fail(error: DataServerError) -> None:
            self.opening -= 1
            on_error(error)

        budget, library = self.resources.budget, self.resources.library
        spare = budget.descriptors + budget.files["slots"] - DESCRIPTORS * self.opening

        def spec() -> DatasetSpec:
            settled = order.spec()  # first, since it lets go of what the client has sent
            if spare < PASSING_DESCRIPTORS // 2:
                raise LimitError(
                    f"the daemon's {self.resources.descriptor_limit} descriptors allow no more "
                    "clients. Close some loaders, or raise its `ulimit -n`"
                )
            return settled

        if budget.descriptors < PASSING_DESCRIPTORS:
            self.turns.reclaim()
        library.open(order.name, spec, prepare, begin, fail)
        self.opening += 1

    def _plan(
        self, holding: DatasetHandle, blueprint: CompiledRecipe, program: int
    ) -> tuple[Plan, Sharing]:
        snapshot = holding.take_snapshot()
        key = blueprint.key + (snapshot.token if snapshot else "")
        if key in self._plans:
            os.close(program)
        else:
            parcel = ProgramHandle(next(numbers), program)
            plan = Plan(
                self.resources, blueprint, holding, parcel, snapshot, lambda: self._plans.pop(key)
            )
            self._plans[key] = plan, Sharing(self.resources, self.shared)
        return self._plans[key]

    def _verify(self) -> None:
        if time.monotonic() - self._verified_at > _VERIFY_EVERY_S:
            self._verified_at = time.monotonic()
            for session in self.turns.sessions():
                session.verify()

    def _give_up_on_storage(self) -> None:
        limit_s = self.resources.settings.read_timeout
        for source, reader in self.resources.readers.items():
            if reader.silent_s() > limit_s:
                error = ReadError(
                    f"the storage of {source.path} has not answered for {limit_s:g} s. Check the "
                    "disk or the mount, or raise `read_timeout`"
                )
                for session in self.turns.sessions():
                    if source in session.plan.holding.sources:
                        session.fail_all(error)
