"""Reads one small field of many records, through an opening that touches no other field."""

import contextlib

import numpy as np

from dataserver_client.common.schema import Array, Indices
from dataserver_client.connection.server_pool import ServerPool
from dataserver_client.errors import UsageError
from dataserver_client.output import BatchBuilder
from dataserver_client.prefetch.error_policy import ErrorPolicy
from dataserver_client.prefetch.fetcher import Fetcher
from dataserver_client.sampling.base import BatchIndices
from dataserver_client.stats import Meter

_PIECE_ROWS = 1 << 16
LEAVE_IT_OUT = "Mend it, or leave it out with `records`"


def read_positions(servers: ServerPool, dataset: str, records: Indices) -> Array:
    """One finite row for each record, from the only field that `servers` was opened with."""
    opened, tolerance = servers.open(), ErrorPolicy(dataset, "raise", None)
    (field,) = opened.schema
    unusable = UsageError(
        f"by={field.name!r} must name a field with one real number, or one row of them, for each "
        f"record, but in {dataset} it is {field.dtype or 'something else'} {field.shape or ''}"
    )
    if field.kind != "array" or len(field.shape or ()) > 1:
        raise unusable
    pieces, shaper = [], BatchBuilder(opened, "numpy")
    with contextlib.closing(Fetcher(servers, Meter(), tolerance, 0)) as fetcher:
        for start in range(0, len(records), _PIECE_ROWS):
            piece = records[start : start + _PIECE_ROWS]
            ticket = fetcher.ask(BatchIndices(piece, piece), records)
            while ticket.answer is None:
                fetcher.pump(wait=True)
            batch = fetcher.collect(ticket)
            if batch.bad:
                raise tolerance.error(*batch.bad[0], LEAVE_IT_OUT)
            (column,) = shaper(batch.columns)
            if not isinstance(column, np.ndarray) or column.dtype.kind not in "iuf":
                raise unusable
            pieces.append(column.copy())
    if pieces[0].ndim > 2 or len({piece.shape[1:] for piece in pieces}) > 1:
        raise unusable
    positions = np.concatenate(pieces)
    # The planner checks this too, but knows only a record's place in the subset.
    for row in np.argwhere(~np.isfinite(positions))[:1, 0]:
        raise UsageError(
            f"the {field.name} of record {records[row]} of {dataset} has a NaN or an infinity: "
            f"{positions[row].tolist()}. {LEAVE_IT_OUT}"
        )
    return positions
