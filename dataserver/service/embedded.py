"""The daemon that a job's first Loader starts: `python -m dataserver.service.embedded PATH LOCK`.

Its socket is private to its owner, so it serves whatever its clients bring. It ends with them.
"""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Set
from pathlib import Path

import zmq

from dataserver.engine import machine
from dataserver.engine.cache_limit import CacheLimit
from dataserver.engine.engine import Engine
from dataserver.engine.loop import Loop
from dataserver.engine.session import Session
from dataserver.engine.settings import Settings
from dataserver.service.access import Access
from dataserver.service.connection import Connection
from dataserver.service.listener import Listener
from dataserver.service.rank_check import RankChecker
from dataserver.service.server import Server
from dataserver_client.common import shm_pickle
from dataserver_client.common.storage_env import STORE_VARIABLES
from dataserver_client.connection.embedded import remove_if_dead
from dataserver_client.errors import UsageError
from dataserver_client.launchers import find_launch
from dataserver_client.spec import DatasetSpec

_LINGER_S = 2.0  # a script often closes one loader just before it makes the next
_FIRST_CLIENT_S = 30.0
_LATE_TASKS_S = 10.0  # the tasks of an mpirun or srun may start at different times
_KEEP_CACHES_S = 120.0


class _EmbeddedMode:
    """Serves the loaders of one job, and takes its datasets and settings from them."""

    trusted = True

    def __init__(self, engine: Engine) -> None:
        self.rank_checker = RankChecker()
        self._processes = {os.getppid()}
        self._served: set[int] = set()
        self._launch = find_launch()
        self._launcher = self._launch.launcher() if self._launch else 0
        self._engine = engine
        self._defaults = Settings()
        self._connections: set[Connection] = set()

    def spec(self, connection: Connection) -> Callable[[], DatasetSpec]:
        peer = connection.peer
        if peer is None or peer.attachment is None or peer.uid != os.getuid():
            raise UsageError(
                "this is a job's embedded daemon, which has no named datasets. Give server= the "
                "endpoint of a daemon that `dataserver serve` started"
            )
        self._processes.add(peer.pid)
        self._served.add(peer.pid)
        with contextlib.suppress(AttributeError, OSError):
            self._use_cores(os.sched_getaffinity(peer.pid))
        self._connections.add(connection)
        self._apply_requests()
        descriptor, peer.attachment = peer.attachment, None

        def load_spec() -> DatasetSpec:
            try:
                spec: DatasetSpec = shm_pickle.load(descriptor)
            finally:
                os.close(descriptor)
            return spec

        return load_spec

    def opened(self, connection: Connection, session: Session) -> None:
        handle = session.recipe.handle
        if handle.dataset.compressed:
            self._engine.datasets.keep(handle.identity, handle, _KEEP_CACHES_S)

    def wanting(self, connection: Connection) -> None:
        self.rank_checker.check(connection)

    def closed(self, connection: Connection) -> None:
        self._connections.discard(connection)
        if self._connections:
            self._apply_requests()

    def datasets(self) -> dict[str, dict[str, object]]:
        return {
            connection.opening.dataset: {
                "state": "ready",
                "format": connection.session.recipe.dataset.format,
                "records": connection.session.recipe.dataset.length,
            }
            for connection in self._connections
            if connection.session
        }

    def is_over(self, unused_s: float) -> bool:
        """Whether no more clients are expected, after `unused_s` seconds without any."""
        self._processes = set(filter(_is_running, self._processes))
        linger_s = _LINGER_S if self._served else _FIRST_CLIENT_S
        if self._processes and unused_s <= linger_s:
            return False
        launch = self._launch
        if launch is None or len(self._served) >= (launch.local_size or sys.maxsize):
            return True
        return unused_s > _LATE_TASKS_S or not launch.tasks(self._launcher) - self._served

    def _use_cores(self, cores: Set[int]) -> None:
        """Let the workers run on a rank's cores too, since all ranks share the workers."""
        if not cores <= os.sched_getaffinity(0):
            workers = [worker.process.pid for worker in self._engine.pool.workers]
            machine.add_cores([os.getpid(), *workers], cores)
            self._defaults.workers = machine.cores()

    def _apply_requests(self) -> None:
        """Set workers, pixel cache and memory to the most that any open loader asks for."""
        settings, budget = self._engine.settings, self._engine.budget
        members = [connection.opening.member for connection in self._connections]
        workers = [member.workers for member in members if member.workers]
        settings.workers = max(workers, default=self._defaults.workers)
        caches = [member.pixel_cache for member in members]
        largest = max(size or 0 for size in caches)
        settings.pixel_cache = None if None in caches and not largest else largest
        # A large pixel cache may take most of the machine's memory, but batches still need room.
        usual = self._defaults.memory
        automatic = max(usual, min(largest * 3 // 2, usual * 8 // 5))
        total = max(member.memory or 0 for member in members) or automatic
        if budget.cached > total * 3 // 4:
            self._engine.cache.drop_idle()
        # The caches that are being read stay, so the budget has to cover them.
        budget.resize(max(total, budget.cached * 4 // 3))


def _is_running(process: int) -> bool:
    if process <= 0:  # a process in another PID namespace is judged by its socket alone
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
    # Each dataset brings its trainer's credentials, which must not mix with the first trainer's.
    for name in [name for name in os.environ if name.startswith(STORE_VARIABLES)]:
        del os.environ[name]
    logging.basicConfig(format="dataserver: %(message)s")
    for other in Path(path).parent.glob("job-*.sock.lock"):  # left by jobs that were killed
        remove_if_dead(str(other.with_suffix("")))
    # The launcher may have bound the rank that started this daemon to a single core.
    if launch := find_launch():
        machine.add_cores([os.getpid()], launch.cores())
    machine.give_way_to_trainers()
    machine.keep_freed_memory()
    loop = Loop()
    with contextlib.ExitStack() as stack:
        listener = Listener(stack.enter_context(zmq.Context()), f"ipc://{path}", Access(), lock)
        engine = Engine(loop, Settings())
        stack.callback(engine.close)
        stack.callback(listener.close)
        cache_limit = CacheLimit(engine.budget, path)
        stack.callback(cache_limit.close)
        mode = _EmbeddedMode(engine)
        server = Server(loop, engine, [listener], mode)
        needed_at = time.monotonic()

        def stop_if_job_ended() -> None:
            nonlocal needed_at
            mode.rank_checker.warn_of_missing_ranks()
            if server.peers[listener]:
                needed_at = time.monotonic()
            elif mode.is_over(time.monotonic() - needed_at):
                loop.stop()

        loop.ticks += [cache_limit.update, stop_if_job_ended]
        server.run()
        mode.rank_checker.warn_of_missing_ranks(ending=True)


if __name__ == "__main__":
    main()
