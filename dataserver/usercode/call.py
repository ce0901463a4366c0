"""Calls a user's Python with a seed for each call, and turns its exceptions into ours."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dataserver.usercode.blame import outside_records, shortage
from dataserver.usercode.seeds import generators
from dataserver_client.common.hashing import PYTHON, hashed
from dataserver_client.common.schema import Indices
from dataserver_client.common.text import printable
from dataserver_client.errors import BadRecordError, DatasetError, LimitError
from dataserver_client.usercode.libraries import trainers_pillow
from dataserver_client.usercode.lmdb_handles import share_environments

# sys.exit() in a dataset is that record's failure, and no reason to lose the worker.
_FAILURES = (Exception, SystemExit)


def seeds_for(positions: Indices, seed: int, *keys: int) -> list[int]:
    seeds: list[int] = hashed(positions, seed, PYTHON, *keys).tolist()
    return seeds


def call_each(
    call: Callable[[int], Any], seeds: Sequence[int], bad: dict[int, str] | None = None
) -> list[Any]:
    """Seed and call each row. A failure is noted in `bad` if that is given, and else raised."""
    reseed = generators().reseed
    results = []
    with trainers_pillow():
        for row, seed in enumerate(seeds):
            reseed(seed)
            try:
                results.append(call(row))
            except _FAILURES as error:
                if shortfall := shortage(error):
                    raise LimitError(f"a worker {shortfall}") from None
                if bad is None:
                    raise BadRecordError(reason_of(error)) from None
                bad[row] = reason_of(error)
    return results


def call_once(call: Callable[[], Any], seed: int, what: str) -> Any:
    """Make a call that belongs to no record, so that its failure is the dataset's."""
    try:
        return call_each(lambda _: call(), [seed])[0]
    except BadRecordError as error:
        raise DatasetError(f"{what} raised {error}") from None


def load(loader: Callable[[], Any], label: str) -> Any:
    """Load with the same seed in all workers, so that a random split is the same in each."""
    share_environments()
    with outside_records():
        return call_once(loader, 0, f"loading {label} in a worker")


@contextmanager
def blaming_record() -> Iterator[None]:
    try:
        yield
    except (OSError, SyntaxError, ValueError) as error:  # as Pillow does for a damaged file
        raise BadRecordError(reason_of(error)) from None


def reason_of(error: BaseException) -> str:
    """Describe an error in one line, followed by the traceback from the user's first frame."""
    if isinstance(error, BadRecordError):
        return str(error)
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("dataserver"):
        frames = frames.tb_next
    if not frames:
        return f"{type(error).__name__}: {printable(str(error))}"
    details = "".join(traceback.format_exception(type(error), error, frames))
    summary = f"{type(error).__name__}: {error}".splitlines()[0]
    return f"{summary}\n{details.rstrip()}"
