"""The field "padding", which marks the rows that last="pad" repeats. The client fills it in."""

import contextlib

import numpy as np

from dataserver_client.common.schema import Indices
from dataserver_client.connection.server_pool import ServerPool
from dataserver_client.errors import UsageError
from dataserver_client.options import Options
from dataserver_client.prefetch.error_policy import ErrorPolicy
from dataserver_client.prefetch.positions import LEAVE_IT_OUT
from dataserver_client.protocol.messages import Failed, Made, Opened, Want

_MOST_TRIED = 1000


def dataset_has_padding(servers: ServerPool, dataset: str, records: Indices | range) -> bool:
    """Whether the daemon can deliver "padding", the only field that `servers` asks for."""
    with contextlib.closing(servers):
        try:
            if servers.open().schema[0].dtype:
                return True
            _make_one(servers, dataset, records)  # the fields of Python's samples show only then
        except UsageError:  # any cause but the missing field will be raised again by the loader
            return False
    return True


def _make_one(servers: ServerPool, dataset: str, records: Indices | range) -> None:
    for number, record in enumerate(records[:: -(-len(records) // _MOST_TRIED)]):
        rows = np.array([record], np.int64)
        servers.ask(Want(number + 1, rows, rows, 0))
        while not (answers := servers.pump(wait=True)):
            pass
        reply: Made | Failed = answers[0].reply
        if isinstance(reply, Failed):
            raise reply.error()
        if not reply.bad:
            return
        bad = reply.bad[0]
    raise ErrorPolicy(dataset, "raise", None).error(int(record), bad, LEAVE_IT_OUT)


def check_padding(options: Options, opened: Opened) -> None:
    """Raise unless the client can tell which rows are repeats."""
    problem = 'the field "padding" marks the rows that last="pad" repeats'
    if options.batches:
        raise UsageError(f"{problem}, but batches= repeats none. Leave it out of `fields`")
    if options.resolved("last", opened) != "pad":
        raise UsageError(f'{problem}. Pass last="pad", or leave it out of `fields`')
    if opened.defaults.get("mix") == "ready":
        raise UsageError(
            f'{problem}, but with mix="ready" an epoch has no fixed records. Use mix="concat", or '
            "leave it out of `fields`"
        )
