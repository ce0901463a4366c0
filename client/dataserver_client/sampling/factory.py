"""Builds the order that a loader's arguments ask for."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from dataserver_client.common.hashing import BLOCKS, MIX, ORDER
from dataserver_client.common.schema import Indices
from dataserver_client.errors import UsageError
from dataserver_client.protocol.messages import Opened
from dataserver_client.sampling.blocks import BlockShuffle
from dataserver_client.sampling.permutations import Permutation, Sequential, Shuffled
from dataserver_client.sampling.sharded import ShardedBatchSampler
from dataserver_client.sampling.units import UnitShuffle
from dataserver_client.sampling.weighted import Weighted

Shuffle: TypeAlias = bool | Literal["blocks"]


def subset(records: Any, length: int) -> Indices | range:
    """All records, or those that a slice, indices or a boolean mask name."""
    chosen: Indices | range
    if records is None or isinstance(records, slice):
        try:
            chosen = range(length)[records or slice(None)]
        except (TypeError, ValueError) as error:
            raise UsageError(f"records={records!r} is not a usable slice: {error}") from None
    else:
        chosen = records if isinstance(records, range) else _numbers(records, length)
        ends = np.array([*chosen[:1], *chosen[-1:]]) if isinstance(chosen, range) else chosen
        outside = ends[(ends < 0) | (ends >= length)]
        if outside.size:
            raise UsageError(
                f"records includes {outside[0]}, but the dataset's records are numbered 0 to "
                f"{length - 1}"
            )
    if not len(chosen):
        raise UsageError(f"records selects none of the dataset's {length} records")
    return chosen


def _numbers(records: Any, length: int) -> Indices:
    try:
        array = np.asarray(records)
    except (TypeError, ValueError):
        array = np.asarray(None)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        raise UsageError("records must be a slice, or a list or 1-D array of record numbers")
    if array.dtype != bool:
        return array.astype(np.int64)
    if len(array) != length:
        raise UsageError(
            f"records is a mask of length {len(array)}, but the dataset has {length} records"
        )
    return np.flatnonzero(array)


def plain_order(
    opened: Opened, records: Indices | range, shuffle: Shuffle, seed: int, part: int = 0
) -> Permutation:
    length = len(records)
    if shuffle == "blocks" and opened.spans:
        spans = list(zip(opened.spans, opened.whole_spans, strict=True))
        return UnitShuffle(records, spans, opened.record_bytes, seed, BLOCKS, part)
    if shuffle == "blocks":
        return BlockShuffle(length, opened.record_bytes, seed, BLOCKS, part)
    return Shuffled(length, seed, ORDER, part) if shuffle else Sequential(length)


def split_by_part(records: Indices | range, part_lengths: Sequence[int]) -> list[Indices | range]:
    """The records that lie in each of the datasets that were joined end to end."""
    ends = np.cumsum(part_lengths).tolist()
    spans = [range(end - length, end) for end, length in zip(ends, part_lengths, strict=True)]
    if isinstance(records, range) and records == range(ends[-1]):
        return list(spans)
    listed = np.asarray(records, np.int64)
    return [listed[(listed >= span.start) & (listed < span.stop)] for span in spans]


def source_samplers(
    opened: Opened, epochs: ShardedBatchSampler, shuffle: Shuffle, seed: int
) -> list[ShardedBatchSampler | None]:
    """For mix="ready": each source's own sampler, or None if none of its records is chosen."""
    samplers: list[ShardedBatchSampler | None] = []
    for number, part in enumerate(split_by_part(epochs.records, opened.part_lengths)):
        if len(part):
            order = plain_order(opened, part, shuffle, seed, number)
            samplers.append(dataclasses.replace(epochs, order=order, records=part, last="wrap"))
        else:
            samplers.append(None)
    return samplers


def choose_order(
    opened: Opened, records: Indices | range, shuffle: Shuffle, seed: int
) -> tuple[Permutation, Indices | range]:
    """The order, and the records that its items stand for."""
    if opened.defaults.get("mix") != "weighted":
        return plain_order(opened, records, shuffle, seed), records
    parts = split_by_part(records, opened.part_lengths)
    present = [number for number, part in enumerate(parts) if len(part)]
    orders = [plain_order(opened, parts[n], shuffle, seed, n) for n in present]
    weights = [opened.defaults["weights"][number] for number in present]
    if not sum(weights):
        raise UsageError("records selects only from sources whose weight is 0")
    if not isinstance(parts[0], range):
        records = np.concatenate(parts)
    return Weighted(orders, weights, len(records), *((seed, MIX) if shuffle else ())), records
