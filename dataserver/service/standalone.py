"""A daemon that serves the datasets of its config, and nothing else."""

import contextlib
import functools
import logging
import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import zmq

from dataserver.codecs import jpeg
from dataserver.engine import machine
from dataserver.engine.engine import Engine
from dataserver.engine.loop import Loop
from dataserver.engine.open_datasets import DatasetHandle
from dataserver.engine.session import Session
from dataserver.engine.settings import Settings
from dataserver.service import access_log
from dataserver.service.access import Access, Keyring, OwnerAuth
from dataserver.service.connection import Connection
from dataserver.service.listener import Listener
from dataserver.service.server import Server
from dataserver.service.supervision import Systemd, stop_on_signals
from dataserver_client.common.paths import title_of
from dataserver_client.connection import keys
from dataserver_client.connection.connection_file import ConnectionFile
from dataserver_client.connection.progress import ProgressLine
from dataserver_client.errors import (
    AccessError,
    DataServerError,
    DatasetError,
    UsageError,
    unknown_name,
)
from dataserver_client.spec import DatasetSpec

log = logging.getLogger("dataserver")

_READY_AFTER_S = 2.0  # how long to wait for the other datasets once the first is open


@dataclass(frozen=True)
class Config:
    datasets: Mapping[str, DatasetSpec]
    listen: tuple[str, ...]
    access: Access = field(default_factory=Access)
    settings: Settings = field(default_factory=Settings)
    http: tuple[str, int] | None = None


class _StandaloneMode:
    """Serves the configured datasets by name, and keeps them open while the daemon runs."""

    trusted = False

    def __init__(self, loop: Loop, engine: Engine, specs: Mapping[str, DatasetSpec]) -> None:
        self.failures: dict[str, DataServerError] = {}
        self._loop = loop
        self._registry = engine.datasets
        self._specs = specs
        self._open: dict[str, DatasetHandle] = {}
        self._bar = ProgressLine()
        self._first_open_at = math.inf
        loop.ticks.append(self._show_progress)
        for name, spec in specs.items():  # open now, to build indexes and report mistakes early
            self._registry.open(
                name,
                functools.partial(_itself, spec),
                lambda handle, spec: None,
                functools.partial(self._first_opened, name),
                functools.partial(self._failed, name),
            )

    def is_ready(self) -> bool:
        settled = len(self._open) + len(self.failures) >= len(self._specs)
        return bool(self._open) and (
            settled or time.monotonic() > self._first_open_at + _READY_AFTER_S
        )

    def spec(self, connection: Connection) -> Callable[[], DatasetSpec]:
        name = connection.opening.dataset
        if name not in self._specs:
            raise UsageError(unknown_name("dataset", name[:200], self._specs))
        return functools.partial(_itself, self._specs[name])

    def opened(self, connection: Connection, session: Session) -> None:
        self._keep(connection.opening.dataset, session.recipe.handle)
        access_log.log_event(connection, "open", "opened %(dataset)s")

    def wanting(self, connection: Connection) -> None:
        pass

    def closed(self, connection: Connection) -> None:
        if session := connection.session:
            counts = {name: session.stats.totals[name] for name in ("batches", "bad")}
            text = "left %(dataset)s after %(batches)d batches, with %(bad)d bad records"
            access_log.log_event(connection, "close", text, **counts)

    def datasets(self) -> dict[str, dict[str, object]]:
        return {
            name: {"path": spec.path and title_of(spec.path), **self._state(name)}
            for name, spec in self._specs.items()
        }

    def _state(self, name: str) -> dict[str, object]:
        if name in self._open:
            dataset = self._open[name].dataset
            return {"state": "ready", "format": dataset.format, "records": dataset.length}
        if name in self.failures:
            return {"state": "failed", "error": str(self.failures[name])}
        return {"state": "opening"}

    def _keep(self, name: str, handle: DatasetHandle) -> None:
        self._registry.keep(name, handle, math.inf)
        self._open[name] = handle
        self._first_open_at = min(self._first_open_at, time.monotonic())
        self.failures.pop(name, None)

    def _first_opened(self, name: str, handle: DatasetHandle, _: None) -> None:
        self._bar.finish()
        self._keep(name, handle)
        log.info("%s: %s records (%s)", name, f"{handle.dataset.length:,}", handle.dataset.format)

    def _failed(self, name: str, error: DataServerError) -> None:
        self._bar.finish()
        self.failures[name] = error
        if len(self._specs) > 1:
            log.error("%s: %s", name, error)
        if len(self.failures) == len(self._specs):
            self._loop.stop()

    def _show_progress(self) -> None:
        for alive in list(self._registry.progress.values())[:1]:
            self._bar.show(alive)


def _itself(spec: DatasetSpec) -> DatasetSpec:
    return spec


def _own_keys() -> keys.KeyPair:
    file = keys.key_file()
    if keys.create(file):
        log.info("made a key pair in %s", file)
    pair = keys.load(file)
    if keys.is_exposed(file):
        log.warning("others can read the secret key in %s", file)
    return pair


def _listen(config: Config, loop: Loop, stack: contextlib.ExitStack) -> list[Listener]:
    context = stack.enter_context(zmq.Context())
    keyring = None
    if config.access.allow is not None and any(e.startswith("tcp://") for e in config.listen):
        keyring = Keyring(context, loop, _own_keys(), config.access.allow)
        stack.callback(keyring.close)
    listeners = []
    for endpoint in config.listen:
        listeners.append(Listener(context, endpoint, config.access, keyring=keyring))
        stack.callback(listeners[-1].close)
    return listeners


def serve(config: Config, on_ready: Callable[[], None] = lambda: None) -> None:
    """Returns when stopped. Raises if it cannot listen, or if no dataset can be served."""
    machine.give_way_to_trainers()
    machine.keep_freed_memory()
    loop, systemd, throttle = Loop(), Systemd(), access_log.LogThrottle()
    stop_on_signals(loop)
    access_log.log.addFilter(throttle)
    loop.ticks += [systemd.ping_watchdog, throttle.tick]
    # The connection file is removed last, because `stop` waits for it to disappear.
    with contextlib.ExitStack() as last, contextlib.ExitStack() as stack:
        listeners = _listen(config, loop, stack)
        connection_file = ConnectionFile([listener.endpoint for listener in listeners])
        with contextlib.suppress(OSError, AccessError):  # a container may have nowhere to write
            loop.ticks.append(last.enter_context(connection_file.kept()))
        engine = Engine(loop, config.settings)
        stack.callback(engine.close)
        mode = _StandaloneMode(loop, engine, config.datasets)
        server = Server(
            loop, engine, listeners, mode, OwnerAuth(connection_file), access_log.LoggingConnection
        )
        if config.http:
            from dataserver.service.http import HttpServer

            port = stack.enter_context(HttpServer(*config.http, loop))
            stack.enter_context(port.serving(server.status))
            log.info("health and metrics on %s", port.url)
        if not jpeg.HAS_SIMPLEJPEG:
            log.warning(jpeg.SLOW_NOTICE)
        log.info("listening on %s", ", ".join(listener.advertised() for listener in listeners))

        announced = False

        def announce() -> None:
            nonlocal announced
            if not announced and mode.is_ready():
                announced = True
                log.info("ready, as process %d", os.getpid())
                systemd.notify("READY=1")
                on_ready()

        loop.ticks.append(announce)
        server.run()
        systemd.notify("STOPPING=1")
        throttle.flush()
    if len(mode.failures) == len(config.datasets):
        first, *others = mode.failures.values()
        raise DatasetError("none of the datasets can be served") if others else first
    log.info("stopped")
