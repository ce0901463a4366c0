"""Chooses the stages that a Loader's batches pass between the prefetcher and the trainer."""

import functools
import math
import os

import numpy as np

from dataserver_client.errors import UsageError
from dataserver_client.options import Options
from dataserver_client.prefetch.chain import Stage, build_chain
from dataserver_client.prefetch.fetcher import Fetcher
from dataserver_client.prefetch.joined import JoinedSampler, SplitStage, steps_to_join
from dataserver_client.prefetch.prefetcher import BatchSource, DefaultDepth
from dataserver_client.prefetch.preload import HostShardMemory, PreloadedShard, ShardContents
from dataserver_client.protocol.messages import Opened
from dataserver_client.sampling.base import BatchSampler, RequestSampler
from dataserver_client.sampling.clustered import ClusteredSampler
from dataserver_client.sampling.sharded import ShardedBatchSampler
from dataserver_client.stats import Meter


def streaming_chain(
    options: Options,
    opened: Opened,
    fetcher: Fetcher,
    meter: Meter,
    sampler: BatchSampler | RequestSampler,
) -> BatchSource:
    """Build the chain of a loader that asks the daemon for every batch."""
    stages = _device_stages(options, opened, fetcher, meter)
    # A loader in a queue claims few batches, because other loaders must redo them if it is slow.
    depth = int(options.prefetch) if options.queue else options.prefetch
    is_plain = not (options.transforms or options.ragged or options.device)
    if type(sampler) is ShardedBatchSampler and is_plain and isinstance(depth, DefaultDepth):
        count = steps_to_join(opened, sampler.batch_size)
        if count > 1:
            stages.append(functools.partial(SplitStage, sampler=sampler))
            sampler = JoinedSampler(sampler, count)
    return build_chain(fetcher, sampler, depth, stages)


def preloaded_chain(
    options: Options,
    opened: Opened,
    fetcher: Fetcher,
    meter: Meter,
    sampler: ClusteredSampler,
    contents: ShardContents,
) -> BatchSource:
    """Build the chain of a loader with clustered batches, which keeps its rank's records."""
    rows = len(sampler.candidates())
    memory = HostShardMemory(rows)
    if options.device:
        from dataserver_client.device import open_device
        from dataserver_client.device.resident import DeviceShardMemory

        memory = DeviceShardMemory(rows, open_device(options.device, options.output), opened, meter)
    plan = sampler.first_epoch() if options.resident else sampler
    shard = (fetcher, plan, contents, memory, options.resident, options.wants_range)
    stages: list[Stage] = [lambda source: PreloadedShard(source, *shard)]
    if not options.resident:
        stages += _device_stages(options, opened, fetcher, meter)
    return build_chain(fetcher, plan, options.prefetch, stages)


def new_shard(options: Options, opened: Opened, host_rows: int) -> ShardContents:
    """Make room for a rank's records. All the ranks of this host have `host_rows` between them."""
    if opened.draws and options.resident:
        raise UsageError(
            "resident=True makes each batch once, but a random transform or Python may "
            "give other values in each epoch. Leave out resident, or do that work in "
            "the trainer"
        )
    is_one_block = not opened.draws and not options.row_padding
    return ShardContents(is_one_block and _fits_the_host(opened, host_rows))


def _device_stages(options: Options, opened: Opened, fetcher: Fetcher, meter: Meter) -> list[Stage]:
    if not options.device:
        return []
    from dataserver_client.device import open_device
    from dataserver_client.device.decode_work import DecodeWork
    from dataserver_client.device.stage import BackgroundStage, UploadWork

    common = (open_device(options.device, options.output), opened, options.layout, meter)
    work = UploadWork(*common)
    if opened.packets:
        work = DecodeWork(*common, fetcher, options.decode_memory, options.ragged)
    return [functools.partial(BackgroundStage, work=work)]


def _fits_the_host(opened: Opened, rows: int) -> bool:
    """Check the host's memory. A daemon's budget does not cover a shard that came as a frame."""
    row_bytes = sum(
        math.prod(field.shape) * np.dtype(field.dtype).itemsize
        for field in opened.schema
        if field.kind == "array" and field.shape is not None
    )
    size = rows * max(row_bytes, opened.record_bytes)
    return size <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
