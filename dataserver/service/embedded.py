"""The daemon that a job's first Loader starts: `python -m dataserver.service.embedded PATH LOCK`.

Its socket is private to its owner, so it serves whatever its clients bring. It ends with them.
"""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import zmq

from dataserver.engine import machine
from dataserver.engine.engine import Engine
from dataserver.engine.loop import Loop
from dataserver.engine.session import Session
from dataserver.engine.settings import Settings
from dataserver.service.connection import Connection
from dataserver.service.fellows import Fellows
from dataserver.service.listening import Access, Listener
from dataserver.service.server import Server
from dataserver_client import parcels
from dataserver_client.connection.embedded import remove_if_dead
from dataserver_client.errors import UsageError
from dataserver_client.spec import DatasetSpec

_LINGER_S = 2.0  # a script often closes one loader just before it makes the next
_FIRST_CLIENT_S = 30.0
_KEEP_CACHES_S = 120.0


class _Job:
    trusted = True

    def __init__(self, engine: Engine) -> None:
        self.fellows = Fellows()
        self.processes = {os.getppid()}
        self.served = False
        self._resources = engine.resources
        self._defaults = Settings()
        self._connections: set[Connection] = set()

    def spec(self, connection: Connection) -> Callable[[], DatasetSpec]:
        peer = connection.peer
        self.served = True
        if peer is None or peer.attachment is None or peer.uid != os.getuid():
            raise UsageError("this is a job's embedded daemon, which has no named datasets")
        self.processes.add(peer.pid)
        self._connections.add(connection)
        self._apply_requests()
        parcel, peer.attachment = peer.attachment, None

        def unwrap() -> DatasetSpec:
            try:
                spec: DatasetSpec = parcels.unwrap(parcel)
            finally:
                os.close(parcel)
            return spec

        return unwrap

    def opened(self, connection: Connection, session: Session) -> None:
        holding = session.plan.holding
        if holding.dataset.compressed:
            self._resources.library.keep(holding.identity, holding, _KEEP_CACHES_S)

    def wanting(self, connection: Connection) -> None:
        self.fellows.check(connection)

    def closed(self, connection: Connection) -> None:
        self._connections.discard(connection)
        if self._connections:
            self._apply_requests()

    def datasets(self) -> dict[str, dict[str, object]]:
        return {
            connection.opening.dataset: {
                "state": "ready",
                "format": connection.session.plan.dataset.format,
                "records": connection.session.plan.dataset.length,
            }
            for connection in self._connections
            if connection.session
        }

    def _apply_requests(self) -> None:
        """The largest request among the open loaders wins."""
        settings, budget = self._resources.settings, self._resources.budget
        members = [connection.opening.member for connection in self._connections]
        workers = [member.workers for member in members if member.workers]
        settings.workers = max(workers, default=self._defaults.workers)
        caches = [member.pixel_cache for member in members]
        largest = max(size or 0 for size in caches)
        settings.pixel_cache = None if None in caches and not largest else largest
        # A large cache is worth most of the machine, but a batch must still find room.
        usual = self._defaults.memory
        automatic = max(usual, min(largest * 3 // 2, usual * 8 // 5))
        total = max(member.memory or 0 for member in members) or automatic
        if budget.cached > total * 3 // 4:
            self._resources.store.drop_idle()
        # The caches that are being read stay, so the budget has to cover them.
        budget.total = max(total, budget.cached * 4 // 3)


def _is_running(process: int) -> bool:
    if process <= 0:  # it is in another namespace, so only its socket can tell
        return True
    try:
        os.kill(process, 0)
        with contextlib.suppress(OSError), open(f"/proc/{process}/stat", "rb") as status:
            return status.read().rpartition(b") ")[2][:1] != b"Z"
    except OSError:
        return False
    return True


def main() -> None:
    path, lock = sys.argv[1], int(sys.argv[2])
    os.set_inheritable(lock, False)
    logging.basicConfig(format="dataserver: %(message)s")
    for other in Path(path).parent.glob("job-*.sock.lock"):  # of jobs that were killed outright
        remove_if_dead(str(other.with_suffix("")))
    machine.give_way_to_trainers()
    machine.keep_freed_memory()
    loop = Loop()
    with contextlib.ExitStack() as stack:
        listener = Listener(stack.enter_context(zmq.Context()), f"ipc://{path}", Access(), lock)
        engine = Engine(loop, Settings())
        stack.callback(engine.resources.close)
        stack.callback(listener.close)
        job = _Job(engine)
        server = Server(loop, engine, [listener], job)
        needed_at = time.monotonic()

        def end_with_the_job() -> None:
            nonlocal needed_at
            job.fellows.warn_of_the_lonely()
            if server.peers[listener]:
                needed_at = time.monotonic()
                return
            job.processes = set(filter(_is_running, job.processes))
            linger_s = _LINGER_S if job.served else _FIRST_CLIENT_S
            if not job.processes or time.monotonic() - needed_at > linger_s:
                loop.stop()

        loop.ticks.append(end_with_the_job)
        server.run()
        job.fellows.warn_of_the_lonely(ending=True)


if __name__ == "__main__":
    main()
