"""The usual course: an order, dealt to the ranks, with the next few steps on order."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dataserver_client import checkpoint
from dataserver_client.options import Options
from dataserver_client.prefetch.fetcher import Fetcher
from dataserver_client.prefetch.prefetcher import BatchSource, Prefetcher
from dataserver_client.protocol.messages import Opened
from dataserver_client.ranks import Ranks
from dataserver_client.sampling.base import BatchSampler
from dataserver_client.sampling.factory import choose_order, subset
from dataserver_client.sampling.sharded import ShardedBatchSampler
from dataserver_client.stats import Meter


@dataclass(frozen=True)
class Setup:
    """What a course may depend on."""

    options: Options
    opened: Opened
    ranks: Ranks
    seed: int
    meter: Meter

    def resolved(self, name: str) -> Any:
        return self.options.resolved(name, self.opened)

    def onto_device(self, feed: BatchSource) -> BatchSource:
        if not self.options.device:
            return feed
        from dataserver_client import device

        target = device.open_device(self.options.device, self.options.output)
        return device.DeviceFeed(feed, target, self.opened, self.options.layout, self.meter)


class Course:
    """One for each loader. It is pickled with the loader, and outlives its connections."""

    def schedule(self, setup: Setup) -> BatchSampler:
        chosen = subset(setup.options.records, setup.opened.length)
        order, records = choose_order(setup.opened, chosen, setup.resolved("shuffle"), setup.seed)
        batch_size, last = setup.resolved("batch_size"), setup.resolved("last")
        return ShardedBatchSampler(order, records, batch_size, *setup.ranks, last)

    def order(self, setup: Setup) -> dict[str, Any]:
        """What, besides the data and the seed, decides which record stands at a position."""
        order = {
            "shuffle": setup.resolved("shuffle"),
            "records": checkpoint.digest(subset(setup.options.records, setup.opened.length)),
        }
        weights = setup.opened.defaults.get("weights")
        return order | {"weights": list(weights)} if weights else order

    def feed(self, setup: Setup, schedule: BatchSampler, fetcher: Fetcher) -> BatchSource:
        return setup.onto_device(Prefetcher(fetcher, schedule, setup.options.prefetch))

    def release(self) -> None:
        """Let go of whatever it keeps between connections."""


Cancel = Callable[[], bool] | None
