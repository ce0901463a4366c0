"""Chooses the order of a Loader's records from its arguments, and describes it for saved states."""

import dataclasses
from typing import Any, TypeAlias

import numpy as np

from dataserver_client import checkpoint, probes
from dataserver_client.clustered import Clustered
from dataserver_client.errors import UsageError
from dataserver_client.options import Options
from dataserver_client.protocol.messages import Measure, Member, Opened, Recipe
from dataserver_client.ranks import Ranks
from dataserver_client.sampling.buckets import BucketSampler, fill_buckets
from dataserver_client.sampling.clustered import ClusteredSampler
from dataserver_client.sampling.factory import choose_order, subset
from dataserver_client.sampling.sharded import ShardedBatchSampler
from dataserver_client.targets import EmbeddedTarget, RemoteTarget

EpochOrder: TypeAlias = ShardedBatchSampler | ClusteredSampler | BucketSampler


def read_scan(
    options: Options, opened: Opened, target: EmbeddedTarget | RemoteTarget
) -> probes.Scan | None:
    """Fetch every record's position or size, if `batches` plans with those."""
    batches = options.buckets or options.clustered
    if batches is None:
        return None
    if opened.collated:
        raise UsageError(
            "batches= cannot regroup batches that collate_fn has made, so leave out collate_fn"
        )
    if mix := opened.defaults.get("mix"):
        raise UsageError(f'batches= serves each record once, so use mix="concat", not "{mix}"')
    records = np.sort(np.asarray(subset(options.records, opened.length), np.int64))
    if isinstance(batches.by, np.ndarray):
        return probes.given_sizes(batches.by, opened.length, records)
    if isinstance(batches, Clustered):
        read, recipe = probes.read_scan, Recipe((batches.by,), ())
    else:
        measure = Measure(batches._measures, batches.by)
        read, recipe = probes.read_sizes, Recipe(None, (), measure=measure)
    member = Member(workers=options.workers, pixel_cache=options.pixel_cache, memory=options.memory)
    servers = target.connect(recipe, member, options.timeout)
    return read(servers, target.name, opened.fingerprint, records)


def new_sampler(
    options: Options, opened: Opened, scan: probes.Scan | None, ranks: Ranks, seed: int
) -> EpochOrder:
    shuffle = options.resolved("shuffle", opened)
    if scan is None:
        chosen = subset(options.records, opened.length)
        order, chosen = choose_order(opened, chosen, shuffle, seed)
        batch_size, last = (options.resolved(name, opened) for name in ("batch_size", "last"))
        return ShardedBatchSampler(order, chosen, batch_size, *ranks, last)
    records, values, _ = scan
    if batches := options.clustered:
        from dataserver_client.planning import plan_rank

        plan = plan_rank(values, *ranks, batches.count, batches.method, batches.axis, seed)
        return ClusteredSampler(plan, records, opened.length, seed if shuffle else None)
    assert options.buckets is not None
    filled = fill_buckets(options.buckets, values, options.batch_size, records)
    return BucketSampler(filled, records, *ranks, seed if shuffle else None, options.last == "drop")


def describe_order(
    options: Options, opened: Opened, scan: probes.Scan | None, ranks: Ranks
) -> dict[str, Any]:
    """Say what, besides the data and the seed, decides which record stands at a position."""
    shuffle = options.resolved("shuffle", opened)
    if scan is None:
        records = checkpoint.digest(subset(options.records, opened.length))
        order = {"shuffle": shuffle, "records": records}
        weights = opened.defaults.get("weights")
        return order | {"weights": list(weights)} if weights else order
    if batches := options.clustered:
        order = {"batches": dataclasses.asdict(batches), "world_size": ranks.world_size}
    else:
        assert options.buckets is not None
        sizes = {"batch_size": options.batch_size, "last": options.last or "even"}
        order = {**options.buckets._settings(), **sizes}
    return {**order, "shuffle": bool(shuffle), **scan.digests}
