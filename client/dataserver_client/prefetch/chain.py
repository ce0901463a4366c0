"""Builds the chain that every loader reads from: sampler, prefetcher, and pin or device stage."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from dataserver_client.connection.server_pool import Cancel
from dataserver_client.prefetch.fetcher import Fetcher, HostBatch
from dataserver_client.prefetch.prefetcher import BatchSource, OrderedRequests, Prefetcher
from dataserver_client.sampling.base import (
    BatchSampler,
    FirstComeSampler,
    RequestSampler,
    SamplerState,
)

Stage: TypeAlias = Callable[[BatchSource], BatchSource]


def build_chain(
    fetcher: Fetcher,
    sampler: BatchSampler | RequestSampler,
    depth: int,
    stages: Sequence[Stage] = (),
) -> BatchSource:
    """Each stage wraps what comes before it. Closing the result closes every link."""
    requests = sampler if isinstance(sampler, RequestSampler) else OrderedRequests(sampler)
    source: BatchSource = Prefetcher(fetcher, requests, depth)
    try:
        for stage in stages:
            source = stage(source)
    except BaseException:
        if isinstance(sampler, FirstComeSampler):
            sampler.close()
        raise
    if isinstance(sampler, FirstComeSampler):
        return FirstComeStage(source, sampler, fetcher.servers.open().collated)
    return source


class FirstComeStage:
    """Gives first-come batches their places in the epochs.

    It is the last link and runs on the trainer's thread, so a batch that was only prefetched never
    counts as taken.
    """

    def __init__(self, source: BatchSource, sampler: FirstComeSampler, collated: bool) -> None:
        self._source = source
        self._sampler = sampler
        self._collated = collated
        self._reached: SamplerState | None = None  # the source's state, which counts its batches
        self._held: HostBatch | None = None  # If the epoch ends, this serves the next one.

    def take(self, state: SamplerState, cancelled: Cancel = None) -> tuple[HostBatch, SamplerState]:
        if self._reached is None or not (
            self._sampler.endless or self._reached.epoch == state.epoch
        ):
            self._reached = state
        accepted = None
        while accepted is None:
            if self._held is None:
                self._held, self._reached = self._source.take(self._reached, cancelled)
            assert self._held.claim is not None
            accepted = self._sampler.accept(self._held.claim, state)
            batch, self._held = self._held, None
        rows, after = accepted
        if rows is not None and rows < batch.rows and not self._collated:
            columns = {name: column[:rows] for name, column in batch.columns.items()}
            batch = batch._replace(columns=columns, rows=rows)
        return batch, after

    def close(self) -> None:
        self._held = None
        self._source.close()
        self._sampler.close()
