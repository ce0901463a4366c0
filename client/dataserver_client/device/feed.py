"""The trainer's end of the device path."""

import logging
import os
import threading
import weakref
from collections.abc import Callable

from dataserver_client.checks import whole
from dataserver_client.device.base import Device
from dataserver_client.device.copier import Copier, Line
from dataserver_client.device.manifest import Manifests
from dataserver_client.errors import DeviceError
from dataserver_client.feeding.fetcher import HostBatch
from dataserver_client.feeding.prefetcher import Feed
from dataserver_client.protocol.messages import Opened
from dataserver_client.schedules.base import State
from dataserver_client.stats import Meter

log = logging.getLogger("dataserver")

_CLOSE_S = 30.0


class DeviceFeed:
    """A Feed whose numeric arrays are on a device, ready for the caller's current stream.

    It takes `host` over, and keeps `depth` batches ahead. Since a step fetched ahead may never be
    wanted, `host.take` must work again after it has raised, and `host.close` more than once.
    """

    def __init__(
        self, host: Feed, device: Device, opened: Opened, layout: str, meter: Meter, depth: int = 2
    ) -> None:
        self._device = device
        self._process = os.getpid()
        self._line = Line()
        copier = Copier(self._line, host, device, Manifests(opened, layout, device.output), meter)
        thread = threading.Thread(
            target=copier.run, args=(whole("depth", depth, 1),), name="dataserver-copy", daemon=True
        )
        thread.start()
        self._stop = weakref.finalize(self, _stop, self._line, thread, self._process, device.name)

    def take(
        self, state: State, cancelled: Callable[[], bool] | None = None
    ) -> tuple[HostBatch, State]:
        if self._process != os.getpid():
            raise DeviceError('a forked process cannot use its parent\'s GPU. Start it by "spawn"')
        batch, buffer, after = self._line.take(state, cancelled)
        try:
            with self._device.selected():
                return batch._replace(columns=buffer.empty(batch.columns)), after
        finally:
            self._line.release(buffer)

    def close(self) -> None:
        """Waits for the device to finish with the ring. Batches that were taken stay valid."""
        self._stop()


def _stop(line: Line, thread: threading.Thread, process: int, device: str) -> None:
    if process != os.getpid():
        return
    line.end()
    if thread is not threading.current_thread():  # the garbage collector runs on any thread
        thread.join(_CLOSE_S)
        if thread.is_alive():
            log.warning(
                "dataserver: %s is still busy after %g s; the loader's memory there will be freed "
                "when it is done",
                device,
                _CLOSE_S,
            )
