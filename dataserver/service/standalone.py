"""A daemon that serves the datasets of its config, and nothing else."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import zmq

from dataserver.engine.engine import Engine
from dataserver.engine.library import Holding
from dataserver.engine.loop import Loop
from dataserver.engine.session import Session
from dataserver.engine.settings import Settings
from dataserver.service.connection import Connection
from dataserver.service.listening import Access, Listener
from dataserver.service.server import Server
from dataserver_client.connection.progress import ProgressLine
from dataserver_client.errors import DataServerError, DatasetError, UsageError, unknown_name
from dataserver_client.spec import DatasetSpec

log = logging.getLogger("dataserver")


@dataclass(frozen=True)
class Config:
    datasets: Mapping[str, DatasetSpec]
    listen: tuple[str, ...]
    access: Access = field(default_factory=Access)
    settings: Settings = field(default_factory=Settings)
    http: tuple[str, int] | None = None


class _Configured:
    trusted = False

    def __init__(self, loop: Loop, engine: Engine, specs: Mapping[str, DatasetSpec]) -> None:
        self.failures: dict[str, DataServerError] = {}
        self._loop = loop
        self._library = engine.resources.library
        self._specs = specs
        self._open: dict[str, Holding] = {}
        self._bar = ProgressLine()
        loop.ticks.append(self._show_progress)
        for name, spec in specs.items():  # now, so that indexes are built and mistakes are shown
            self._library.open(
                name,
                functools.partial(_itself, spec),
                lambda holding, spec: None,
                functools.partial(self._first_opened, name),
                functools.partial(self._failed, name),
            )

    def spec(self, connection: Connection) -> Callable[[], DatasetSpec]:
        name = connection.opening.dataset
        if name not in self._specs:
            raise UsageError(unknown_name("dataset", name[:200], self._specs))
        return functools.partial(_itself, self._specs[name])

    def opened(self, connection: Connection, session: Session) -> None:
        self._keep(connection.opening.dataset, session.plan.holding)

    def wanting(self, connection: Connection) -> None:
        pass

    def closed(self, connection: Connection) -> None:
        pass

    def datasets(self) -> dict[str, dict[str, object]]:
        return {
            name: {"path": spec.path, **self._state(name)} for name, spec in self._specs.items()
        }

    def _state(self, name: str) -> dict[str, object]:
        if name in self._open:
            dataset = self._open[name].dataset
            return {"state": "ready", "format": dataset.format, "records": dataset.length}
        if name in self.failures:
            return {"state": "failed", "error": str(self.failures[name])}
        return {"state": "opening"}

    def _keep(self, name: str, holding: Holding) -> None:
        self._library.keep(name, holding, math.inf)
        self._open[name] = holding
        self.failures.pop(name, None)

    def _first_opened(self, name: str, holding: Holding, _: None) -> None:
        self._bar.finish()
        self._keep(name, holding)
        log.info("%s: %s records (%s)", name, f"{holding.dataset.length:,}", holding.dataset.format)

    def _failed(self, name: str, error: DataServerError) -> None:
        self._bar.finish()
        self.failures[name] = error
        if len(self._specs) > 1:
            log.error("%s: %s", name, error)
        if len(self.failures) == len(self._specs):
            self._loop.stop()

    def _show_progress(self) -> None:
        for alive in list(self._library.progress.values())[:1]:
            self._bar.show(alive)


def _itself(spec: DatasetSpec) -> DatasetSpec:
    return spec


def serve(config: Config) -> None:
    """Returns when stopped. Raises if it cannot listen, or if no dataset can be served."""
    loop = Loop()
    with contextlib.ExitStack() as stack:
        context = stack.enter_context(zmq.Context())
        listeners = []
        for endpoint in config.listen:
            listeners.append(Listener(context, endpoint, config.access))
            stack.callback(listeners[-1].close)
        engine = Engine(loop, config.settings)
        stack.callback(engine.resources.close)
        host = _Configured(loop, engine, config.datasets)
        server = Server(loop, engine, listeners, host)
        if config.http:
            from dataserver.service.http import Port

            port = stack.enter_context(Port(*config.http, loop))
            stack.enter_context(port.answering(server.status))
            log.info("health and metrics on %s", port.url)
        log.info("listening on %s", ", ".join(listener.endpoint for listener in listeners))
        server.run()
    if len(host.failures) == len(config.datasets):
        first, *others = host.failures.values()
        raise DatasetError("none of the datasets can be served") if others else first
    log.info("stopped")
