"""What a loader does about records that cannot be decoded."""

import logging
from typing import Any, Literal, TypeAlias

from dataserver_client.common.hashing import REPLACEMENT, key_of
from dataserver_client.common.schema import Indices
from dataserver_client.errors import BadRecordError
from dataserver_client.protocol.messages import BadRow

log = logging.getLogger("dataserver")

OnError: TypeAlias = Literal["raise", "skip", "replace"]

MAX_REPLACEMENTS = 100
NO_REPLACEMENT = "Every record that was tried in its place was bad too"
LEAVE_IT_OUT = "Fix the record, or leave it out with `records`"
_LOGGED, _LISTED = 10, 1000
# The stride is prime so that attempts never repeat, and large so that they skip a damaged range.
_STRIDE = 0x9E3779B97F4A7C55


def replacement(record: int, attempt: int, candidates: Indices | range, seed: int) -> int:
    """The record to try in place of a bad one. It is always the same, and one of `candidates`."""
    place = key_of(seed, REPLACEMENT, record) + attempt * _STRIDE
    return int(candidates[place % len(candidates)])


class ErrorPolicy:
    """Counts and lists the bad records that were skipped or replaced, up to a limit."""

    def __init__(self, dataset: str, on_error: OnError, budget: int | None) -> None:
        self.on_error = on_error
        self._dataset = dataset
        self._budget = budget
        self._count = 0
        self._seen: set[int] = set()
        self._listed: list[dict[str, Any]] = []

    def error(self, record: int, bad: BadRow, way_out: str) -> BadRecordError:
        head, newline, traceback = bad.reason.partition("\n")
        named = self._named(record, bad.key)
        return BadRecordError(f"{named}: {head}. {way_out}{newline}{traceback}")

    def charge(self, record: int, bad: BadRow, length: int) -> None:
        if self.on_error == "raise":
            raise self.error(record, bad, 'Fix the record, or pass on_error="skip" or "replace"')
        self._count += 1
        if record in self._seen:
            return
        budget = max(1000, length // 20) if self._budget is None else self._budget
        if len(self._seen) >= budget:
            raise self.error(
                record,
                bad,
                f"That makes more than {budget} bad records. List them with `dataserver inspect "
                "--check`, or raise max_bad_records",
            )
        self._seen.add(record)
        reason = bad.reason.partition("\n")[0]
        if len(self._seen) <= _LISTED:
            self._listed.append({"record": record, "key": bad.key, "reason": reason})
        if len(self._seen) <= _LOGGED:
            done = "skipped" if self.on_error == "skip" else "replaced"
            rest = " (stats() lists any more)" if len(self._seen) == _LOGGED else ""
            named = self._named(record, bad.key)
            log.warning("dataserver: %s %s: %s%s", done, named, reason, rest)

    def report(self) -> dict[str, Any]:
        return {
            "skipped": self._count if self.on_error == "skip" else 0,
            "replaced": self._count if self.on_error == "replace" else 0,
            "bad_records": list(self._listed),
        }

    def _named(self, record: int, key: str) -> str:
        return f"record {record} (key '{key}') of {self._dataset}"
