"""The trainer's end of the device path."""

import logging
import os
import threading
import weakref
from collections.abc import Callable

from dataserver_client.common.checks import check_int
from dataserver_client.device.base import Device
from dataserver_client.device.prefetcher import UploadQueue, UploadThread
from dataserver_client.device.upload import UploadPlanner
from dataserver_client.errors import DeviceError
from dataserver_client.prefetch.fetcher import HostBatch
from dataserver_client.prefetch.prefetcher import BatchSource
from dataserver_client.protocol.messages import Opened
from dataserver_client.sampling.base import SamplerState
from dataserver_client.stats import Meter

log = logging.getLogger("dataserver")

_CLOSE_S = 30.0


class DeviceFeed:
    """A Feed whose numeric arrays are on a device, ready for the caller's current stream.

    It takes `host` over, and keeps `depth` batches ahead. Since a step fetched ahead may never be
    wanted, `host.take` must work again after it has raised, and `host.close` more than once.
    """

    def __init__(
        self,
        host: BatchSource,
        device: Device,
        opened: Opened,
        layout: str,
        meter: Meter,
        depth: int = 2,
    ) -> None:
        self._device = device
        self._process = os.getpid()
        self._line = UploadQueue()
        copier = UploadThread(
            self._line, host, device, UploadPlanner(opened, layout, device.output), meter
        )
        thread = threading.Thread(
            target=copier.run,
            args=(check_int("depth", depth, 1),),
            name="dataserver-copy",
            daemon=True,
        )
        thread.start()
        self._stop = weakref.finalize(self, _stop, self._line, thread, self._process, device.name)

    def take(
        self, state: SamplerState, cancelled: Callable[[], bool] | None = None
    ) -> tuple[HostBatch, SamplerState]:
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


def _stop(line: UploadQueue, thread: threading.Thread, process: int, device: str) -> None:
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
