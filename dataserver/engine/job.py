"""One batch in the making."""

import dataclasses
import math
import time
from collections import deque
from collections.abc import Callable
from itertools import pairwise
from typing import Protocol

import numpy as np

from dataserver.engine.memory import SharedBuffer
from dataserver.engine.plan import Plan
from dataserver.engine.resources import Resources
from dataserver.engine.task import Rows, Task, contain
from dataserver_client.common.checks import byte_text
from dataserver_client.errors import DataServerError, LimitError
from dataserver_client.protocol.messages import BadRow, Block, Loose, Made, Want
from dataserver_client.protocol.serialization import pack


class Lane(Protocol):
    """A session's queues, as its jobs see them."""

    def rows_to_spread(self) -> float: ...

    def admit_later(self, job: "Job") -> None: ...

    def run_later(self, task: Task) -> None: ...

    def has_enough_ready(self) -> bool: ...


class Job:
    """Holds its plan and memory until it has ended and nothing that it began is under way."""

    def __init__(
        self,
        resources: Resources,
        plan: Plan,
        lane: Lane,
        want: Want,
        find_memory: Callable[["Job"], SharedBuffer | None],
        on_end: Callable[["Job", Made | DataServerError], None],
    ) -> None:
        self.resources = resources
        self.plan = plan.hold()
        self.lane = lane
        self.want = want
        self.arrived = time.perf_counter()
        self.behind = False  # another job is further on with the same batches
        self.ended = False
        self.memory: SharedBuffer | None = None
        self.blocks: tuple[Block, ...] = ()
        self.size = 0
        self.busy_s = {"read": 0.0, "decode": 0.0, "transform": 0.0}
        self.unread: deque[Task] = deque()
        self.probing = False
        self._find_memory = find_memory
        self._on_end = on_end
        self._under_way = 0
        self._rows_left = len(want.records)
        self._bad: dict[int, str] = {}
        self._loose: list[Loose] = []
        self._loose_bytes = 0

    def admit(self) -> bool:
        """Go as far as there is room. True if there is nothing more to begin for now."""
        with contain(self):
            if self.memory is None and not self.unread and not self._begin():
                return False
            while self.unread and not self.ended:
                if self.lane.has_enough_ready() or not self.unread[0].read():
                    return False
        return True

    def _begin(self) -> bool:
        if self.plan.forms is None:
            if not self.probing:
                self.probing = True
                rows = self._rows_to_make()
                if not self.ended:
                    self.unread.append(Task(self, rows if self.plan.collated else rows[:1], True))
            return bool(self.unread) or self.ended
        if self.probing or self.lane.has_enough_ready():
            return False
        self.blocks, self.size = self.plan.lay_out(len(self.want.records))
        self.memory = self._find_memory(self)
        if self.memory is not None:
            self.unread += [Task(self, rows) for rows in self._cut(self._rows_to_make())]
        return self.memory is not None

    def _rows_to_make(self) -> Rows:
        records, fatal = self.want.records, self.plan.fatal
        if fatal and not self.plan.collated:
            for row in np.flatnonzero(np.isin(records, list(fatal))).tolist():
                if row not in self._bad:
                    self.spoil(row, fatal[int(records[row])])
        if not self._bad:
            return range(len(records))
        return np.delete(np.arange(len(records)), list(self._bad))

    def _cut(self, rows: Rows) -> list[Rows]:
        if self.plan.collated or not len(rows):
            return [rows] if len(rows) else []
        count = math.ceil(len(rows) / self.plan.rows_per_task(self.lane.rows_to_spread()))
        return self.split(rows, count)

    def split(self, rows: Rows, count: int) -> list[Rows]:
        """About equal parts. Records that share a stored chunk stay together."""
        if count == 1:
            return [rows]
        bounds = [len(rows) * part // count for part in range(count + 1)]
        where = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        chunks = self.plan.dataset.chunks(self.want.records[where])
        if chunks is not None:
            if (np.diff(chunks) < 0).any():
                order = np.argsort(chunks, kind="stable")
                rows, chunks = np.asarray(rows)[order], chunks[order]
            bounds = [*np.searchsorted(chunks, chunks[bounds[:-1]]).tolist(), len(rows)]
        return [rows[start:stop] for start, stop in pairwise(bounds) if start < stop]

    def redo(self, tasks: list[Task]) -> None:
        self.unread.extendleft(reversed(tasks))
        self.lane.admit_later(self)

    def spoil(self, row: int, reason: str) -> None:
        self._bad[row] = reason
        self.made(1, [])

    def made(
        self, rows: int, loose: list[tuple[int, bytes]], bad: dict[int, str] | None = None
    ) -> None:
        self._bad.update(bad or {})
        self._loose += [Loose(*part) for part in loose]
        self._loose_bytes += sum(len(content) for _, content in loose)
        most = min(self.resources.settings.max_batch_bytes, self.resources.budget.total // 4)
        if self._loose_bytes > most:
            raise LimitError(
                f"a batch of unequal records exceeds {byte_text(most)}. Lower batch_size, or "
                "resize them to one size"
            )
        self._rows_left -= rows
        if not self._rows_left:
            self.end(self._result())

    def _result(self) -> Made:
        records, keys = self.want.records, self.plan.dataset.keys
        if self.plan.blueprint.sends_keys:
            self._loose.append(Loose(0, pack({"key": keys(records)})))
        bad: tuple[BadRow, ...] = ()
        if self._bad:
            rows = sorted(self._bad)
            bad = tuple(map(BadRow, rows, keys(records[rows]), map(self._bad.__getitem__, rows)))
        return Made(self.want.id, self.blocks, 0, tuple(self._loose), bad, self.busy_s)

    def end(self, outcome: Made | DataServerError | None) -> None:
        """With None, nobody wants the batch any more."""
        if self.ended:
            return
        self.ended = True
        self.unread.clear()
        self.enter()
        if outcome is not None:
            self._on_end(self, outcome)
        self.leave()

    def enter(self) -> None:
        """Something begins that uses the plan or the memory."""
        self._under_way += 1

    def leave(self) -> None:
        self._under_way -= 1
        if self.ended and not self._under_way:
            self._let_go()

    def _let_go(self) -> None:
        if self.memory is not None:
            self.memory.release()
        self.plan.release()


class Copy(Job):
    """A batch that has been made already, and only needs copying into the slot."""

    _original: tuple[Made, SharedBuffer, int] | None = None

    def offer(self, made: Made, memory: SharedBuffer, size: int) -> None:
        self._original = dataclasses.replace(made, id=self.want.id), memory.hold(), size
        self.lane.admit_later(self)

    def admit(self) -> bool:
        if self._original is None or self.memory is not None:
            return True
        made, original, self.size = self._original
        with contain(self):
            self.memory = self._find_memory(self)
            if self.memory is None:
                return False
            source, target = original.content[: self.size], self.memory.content[: self.size]

            def copied() -> None:
                self.end(made)
                self.leave()

            def copy() -> None:
                target[:] = source
                self.resources.loop.post(copied)

            self.enter()
            self.resources.copier.submit(copy)
        return True

    def _let_go(self) -> None:
        if self._original:
            self._original[1].release()
        super()._let_go()
