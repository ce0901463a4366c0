"""Reads single fields of a dataset, which a loader needs before its first batch."""

import contextlib
import hashlib
from typing import NamedTuple

import numpy as np

from dataserver_client import checkpoint
from dataserver_client.common.schema import Array, Indices
from dataserver_client.connection.server_pool import ServerPool
from dataserver_client.errors import DataChangedError, UsageError
from dataserver_client.output import BatchBuilder
from dataserver_client.prefetch.error_policy import LEAVE_IT_OUT, ErrorPolicy
from dataserver_client.prefetch.fetcher import Fetcher
from dataserver_client.sampling.base import BatchIndices
from dataserver_client.stats import Meter

_PIECE_ROWS = 1 << 16
_MOST_TRIED = 1000


class Scan(NamedTuple):
    """The coordinates by which batches are clustered, or the sizes by which buckets are filled."""

    records: Indices  # They ascend, so that a plan does not depend on the order of a subset.
    positions: Array
    digests: dict[str, str]  # Saved states hold these digests of the records and the positions.


def read_scan(servers: ServerPool, dataset: str, fingerprint: str, records: Indices) -> Scan:
    """Read the only field that `servers` asks for, and close it."""
    with contextlib.closing(servers):
        _require_same(servers, dataset, fingerprint)
        return scan_of(records, _read_positions(servers, dataset, records))


def read_sizes(servers: ServerPool, dataset: str, fingerprint: str, records: Indices) -> Scan:
    """Have the daemon measure the records, and close `servers`.

    A bad record is given the median, so that the error policy meets it in a batch as usual.
    """
    sizes, policy = np.full(len(records), np.nan), ErrorPolicy(dataset, "raise", None)
    with contextlib.closing(servers):
        _require_same(servers, dataset, fingerprint)
        if [field.name for field in servers.open().schema] not in ([], ["size"]):
            raise UsageError(
                "this daemon is too old to measure records. Upgrade it, or pass the sizes as an "
                "array in `by`"
            )
        fetcher = Fetcher(servers, Meter(), policy, 0, warns=False)
        for start in range(0, len(records), _PIECE_ROWS):
            piece = records[start : start + _PIECE_ROWS]
            batch = fetcher.fetch(BatchIndices(piece, piece))
            if batch.rows:
                rows = np.delete(np.arange(len(piece)), [bad.row for _, bad in batch.bad])
                sizes[start + rows] = batch.columns["size"]
    if (unknown := np.isnan(sizes)).all():
        raise policy.error(*batch.bad[0], "No other record has a size either")
    if unknown.any():
        sizes[unknown] = np.median(sizes[~unknown])
    return scan_of(records, sizes, "sizes")


def given_sizes(sizes: Array, length: int, records: Indices) -> Scan:
    if len(sizes) != length:
        raise UsageError(
            f"by has {len(sizes):,} sizes, but the dataset has {length:,} records. Give one for "
            "each record of the dataset, including those that `records` leaves out"
        )
    return scan_of(records, sizes[records], "sizes")


def _require_same(servers: ServerPool, dataset: str, fingerprint: str) -> None:
    if servers.open().fingerprint != fingerprint:
        raise DataChangedError(
            f"{dataset} has changed since this loader opened it. Make a new Loader"
        )


def scan_of(records: Indices, positions: Array, name: str = "positions") -> Scan:
    # A fingerprint only samples a large file, but one moved position changes the plans.
    content = positions.astype(positions.dtype.newbyteorder("<")).tobytes()
    digests = {
        "records": checkpoint.digest(records),
        name: hashlib.sha256(content).hexdigest()[:16],
    }
    return Scan(records, positions, digests)


def _read_positions(servers: ServerPool, dataset: str, records: Indices) -> Array:
    opened, policy = servers.open(), ErrorPolicy(dataset, "raise", None)
    (field,) = opened.schema
    unusable = UsageError(
        f"by={field.name!r} must name a field with one real number, or one row of them, for each "
        f"record, but in {dataset} it is {field.dtype or 'something else'} {field.shape or ''}"
    )
    if field.kind != "array" or len(field.shape or ()) > 1:
        raise unusable
    fetcher, build = (
        Fetcher(servers, Meter(), policy, 0, warns=False),
        BatchBuilder(opened, "numpy"),
    )
    pieces = []
    for start in range(0, len(records), _PIECE_ROWS):
        piece = records[start : start + _PIECE_ROWS]
        batch = fetcher.fetch(BatchIndices(piece, piece))
        if batch.bad:
            raise policy.error(*batch.bad[0], LEAVE_IT_OUT)
        (column,) = build(batch.columns)
        if not isinstance(column, np.ndarray) or column.dtype.kind not in "iuf":
            raise unusable
        pieces.append(column.copy())
    if pieces[0].ndim > 2 or len({piece.shape[1:] for piece in pieces}) > 1:
        raise unusable
    positions = np.concatenate(pieces)
    # The planner checks this too, but it knows only a record's place in the subset.
    for row in np.argwhere(~np.isfinite(positions))[:1, 0]:
        raise UsageError(
            f"the {field.name} of record {records[row]} of {dataset} has a NaN or an infinity: "
            f"{positions[row].tolist()}. {LEAVE_IT_OUT}"
        )
    return positions


def has_field(servers: ServerPool, dataset: str, records: Indices | range) -> bool:
    """Whether the daemon can deliver the only field that `servers` asks for. Closes `servers`."""
    policy = ErrorPolicy(dataset, "raise", None)
    with contextlib.closing(servers):
        try:
            if servers.open().schema[0].dtype:
                return True
            # The fields of a Python dataset's samples show only once a record has been made.
            fetcher = Fetcher(servers, Meter(), policy, 0, warns=False)
            for record in records[:: -(-len(records) // _MOST_TRIED)]:
                rows = np.array([record], np.int64)
                if not (bad := fetcher.fetch(BatchIndices(rows, rows)).bad):
                    return True
        except UsageError:  # The loader will report any error other than the missing field.
            return False
    raise policy.error(*bad[0], LEAVE_IT_OUT)
