"""What all sessions share."""

from concurrent.futures import ThreadPoolExecutor

from dataserver.engine import image_memory, machine
from dataserver.engine.cache import RecordCache
from dataserver.engine.loop import Loop
from dataserver.engine.memory import Budget
from dataserver.engine.open_datasets import DatasetRegistry
from dataserver.engine.pool import WorkerPool
from dataserver.engine.reader import Reader
from dataserver.engine.settings import Settings
from dataserver.sources.base import Source

_OWN_DESCRIPTORS = 64  # for listening sockets, databases and the files that are being read


class Resources:
    def __init__(self, loop: Loop, settings: Settings) -> None:
        self.loop = loop
        self.settings = settings
        self.descriptor_limit = machine.raise_descriptor_limit()
        own = min(_OWN_DESCRIPTORS + settings.workers, self.descriptor_limit // 2)
        self.budget = Budget(settings.memory, self.descriptor_limit - own)
        self._host_image_bytes = image_memory.host_limit()
        image_memory.set_limit(self.image_bytes)
        self.pool = WorkerPool(loop, settings)
        self.library = DatasetRegistry(loop, self.pool, self._is_cached)
        self.store = RecordCache(self.budget, settings)
        self.readers: dict[Source, Reader] = {}
        self.copier = ThreadPoolExecutor(1, "dataserver-copier")
        self.budget.on_freed = self.pool.forget
        loop.ticks.append(self._tidy)

    @property
    def image_bytes(self) -> int:
        """What the decoding of one image may take. An embedded daemon's loaders set its budget."""
        return min(self.budget.total, self._host_image_bytes)

    def reader(self, source: Source) -> Reader:
        if source not in self.readers:
            self.readers[source] = Reader(source, self.loop, self.budget)
        return self.readers[source]

    def close(self) -> None:
        self.pool.close()
        image_memory.lift_limit()
        self.copier.shutdown(cancel_futures=True)
        if all(reader.idle for reader in self.readers.values()):  # never close under a read
            self.library.close()

    def _is_cached(self, source: Source) -> bool:
        """Whether cached pixels or a shared batch may come from it. Runs on opening threads."""
        others = {x.identity for x in list(self.library.holdings) if source not in x.sources}
        return bool(self.budget.files["shared"] or self.store.datasets_with_pixels() - others)

    def _tidy(self) -> None:
        open_sources = self.library.sources()
        for source, reader in list(self.readers.items()):
            if reader.idle and (source not in open_sources or self.budget.descriptors < 8):
                self.readers.pop(source).close()
        self.store.keep_only({holding.identity for holding in self.library.holdings})
