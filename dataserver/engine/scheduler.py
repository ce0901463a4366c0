"""Decides what the engine does next. It has no socket, thread or clock of its own.

Events come in as method calls, and `advance` starts all that can be started through the backend.
A batch gets a slot and is cut into tasks. Each task is read, waits for a worker, and runs.
A task that fails is tried again in smaller parts, until one record is to blame.
"""

import dataclasses
import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from dataserver.engine.batch import Batch, FinishedBatch, LoaderQueue, Outcome, RowNumbers, Task
from dataserver.engine.estimates import TASKS_PER_WORKER
from dataserver.engine.open_recipe import OpenRecipe
from dataserver.engine.pool import WorkerExit, WorkerGroup
from dataserver.engine.settings import Settings
from dataserver.engine.worker.messages import FinishResult, TaskError, TaskResult
from dataserver_client.common.checks import byte_text
from dataserver_client.errors import BadRecordError, DataServerError, LimitError, error_named
from dataserver_client.protocol.messages import Loose

log = logging.getLogger("dataserver")

_CREDIT_S = 0.1  # A loader that paused may catch up this much, which covers a gap between Wants.
_ACTIVE_TICKS = 20
_FIRST_BATCHES = 4
_LONG_RUN_ROWS = 1 << 15  # In a shorter run, deeper prefetching would mostly be wasted.
_PARTS_AFTER_FAULT = 16
_MOST_LOST_FINISHERS = 5
_FINISHING_SHARE = 0.1  # of the time that making a batch's rows takes
_BLAME_IF_STUCK, _BLAME_IF_CRASHED, _BLAME_IF_KILLED = 1 / 2, 1 / 3, 1 / 6


class Backend(Protocol):
    """All the I/O that the scheduler asks for. A DataServerError fails only the batch at hand."""

    @property
    def memory(self) -> int:
        """The budget in bytes."""

    def allocate(self, batch: Batch, heap_bytes: int) -> bool:
        """Give the batch its buffer. False means that it has to wait."""

    def plan(self, batch: Batch, tasks: Sequence[Task]) -> None:
        """Work out what each task has to read, and set its `has_reads` and `input_bytes`."""

    def read(self, tasks: Sequence[Task]) -> int:
        """Start reading the first tasks for which there is room, and return their number.

        Each gets an `on_read` later, unless it has nothing to read.
        """

    def accepts(self, group: WorkerGroup) -> bool:
        """Whether one of the group's workers could take a task, once it is the group's turn."""

    def run(self, task: Task) -> bool:
        """Give the task to a worker, which leads to `on_answer` or `on_lost`. False means wait."""

    def drop(self, task: Task) -> None:
        """Give back the input of a task that will not run."""

    def copy(self, batch: Batch) -> None:
        """Start copying the batch's original into its buffer, which leads to `on_copied`."""


class _User:
    def __init__(self) -> None:
        self.loaders = 0
        self.worked_s = 0.0
        self.turn_s = 0.0  # The `worked_s` of the loader whose turn it was last.


class Scheduler:
    """Shares the workers fairly: between users first, and then between each user's loaders."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.active: list[LoaderQueue] = []  # These have lately asked for a batch.
        self.admitting: set[LoaderQueue] = set()  # These have waiting batches.
        self._runnable: dict[LoaderQueue, _User] = {}  # These have ready tasks.
        self._backend = backend
        self._settings = settings
        self._loaders: dict[LoaderQueue, None] = {}
        self._users: dict[str, _User] = {}
        self._turn_s = 0.0  # The `worked_s` of the user whose turn it was last.
        self._rows_in_flight = 0
        # Totals over the active loaders. Those that share their batches count as one.
        self._window = 0.0
        self._streams = 1.0

    # Loaders

    def join(self, loader: LoaderQueue) -> None:
        loader.idle_ticks = _ACTIVE_TICKS
        self._loaders[loader] = None
        self._users.setdefault(loader.user, _User()).loaders += 1

    def leave(self, loader: LoaderQueue) -> None:
        """Remove the loader. Batches that it has started for other loaders are still finished."""
        del self._loaders[loader]
        self._users[loader.user].loaders -= 1
        if not self._users[loader.user].loaders:
            del self._users[loader.user]
        self._count_active()

    def tick(self) -> None:
        for loader in self.active:
            loader.idle_ticks = 0 if loader.rows_in_flight else loader.idle_ticks + 1
        self._count_active()

    def share(self, loader: LoaderQueue) -> float:
        """Return the loader's part of the memory, from 0 to 1."""
        user = self._users.get(loader.user)
        return 1 / len(self._users) / user.loaders if user else 0.0

    def prefetch_advice(self, batch: Batch, least: int = 0) -> int:
        """Return how many full batches keep the loader's part of the workers busy."""
        recipe, rows = batch.recipe, batch.loader.batch_rows
        workers = self._settings.workers / self._streams
        size = max(batch.size, 1) * rows / len(batch.want.records)
        count = recipe.cost.batches_to_prefetch(rows, workers, not recipe.collated)
        if batch.loader.batches_made * rows > _LONG_RUN_ROWS:
            count = max(count, recipe.cost.batches_to_group(rows, size, workers))
        count = max(count, least)
        return min(count, int(self._backend.memory * self.share(batch.loader) / (4 * size)))

    def slot_sizes(self, recipe: OpenRecipe, rows: int) -> tuple[int, int]:
        """Return the sizes of a batch's blocks and heap. The heap is a guess, so it is capped."""
        size = recipe.layout.blocks(rows)[1]
        # Padded batches get more, because one whose padding does not fit has to be made again.
        share = 4 if recipe.layout.pads else 16
        most = min(self._backend.memory // share, self._settings.max_batch_bytes - size)
        return size, max(min(recipe.layout.heap_bytes(rows), most), 0)

    def ready_tasks(self) -> Counter[WorkerGroup]:
        counts: Counter[WorkerGroup] = Counter()
        for loader in self._runnable:
            counts[loader.recipe.group] += len(loader.ready)
        return counts

    def _count_active(self) -> None:
        self.active = [loader for loader in self._loaders if loader.idle_ticks < _ACTIVE_TICKS]
        self._window = sum(loader.window / (1 + len(loader.peers)) for loader in self.active)
        self._streams = max(sum(1 / (1 + len(loader.peers)) for loader in self.active), 1.0)

    # Events

    def submit(self, batch: Batch) -> None:
        loader = batch.loader
        was_idle, loader.idle_ticks = loader.idle_ticks >= _ACTIVE_TICKS, 0
        loader.batch_rows = max(loader.batch_rows, batch.rows_left)
        loader.rows_in_flight += batch.counted_rows
        self._rows_in_flight += batch.counted_rows
        if was_idle or loader.rows_in_flight > loader.window:
            loader.window = max(loader.window, loader.rows_in_flight)
            self._count_active()
        if batch.state == "queued":
            self._admit_later(batch)

    def offer(self, batch: Batch, original: FinishedBatch) -> None:
        """Let a batch copy the identical batch that it was waiting for, which has finished."""
        batch.move("offer")
        original.buffer.hold()
        batch.original = original
        self._admit_later(batch)

    def end(self, batch: Batch, outcome: Outcome | None) -> None:
        """Deliver a batch or its error. An outcome of None cancels the batch."""
        if batch.ended:
            return
        batch.move("end")
        batch.unread.clear()
        batch.loader.waiting.pop(batch, None)
        batch.loader.rows_in_flight -= batch.counted_rows
        self._rows_in_flight -= batch.counted_rows
        batch.users += 1
        try:
            if outcome is not None:
                batch.loader.batches_made += 1
                batch.owner.deliver(batch, outcome)
        finally:
            self._leave(batch)

    def on_read(self, task: Task, busy_s: float, error: DataServerError | None) -> None:
        task.batch.busy_s["read"] += busy_s
        if error:
            self.end(task.batch, error)
        self._make_ready(task)

    def on_answer(
        self, task: Task, answer: TaskResult | FinishResult | TaskError, warm: bool
    ) -> None:
        """`warm` says that the worker has run this recipe before."""
        batch = task.batch
        try:
            if batch.ended:
                pass
            elif isinstance(answer, TaskResult):
                self._on_result(task, answer, warm)
            elif isinstance(answer, FinishResult):
                self._on_finished(batch, answer)
            elif answer.kind == BadRecordError.__name__ and not batch.recipe.collated:
                self._narrow_down(task, answer.message)
            else:
                raise error_named(*answer)
        except Exception as error:
            self._fail(batch, error)
        self._leave(batch)

    def on_lost(self, task: Task, cause: WorkerExit | None) -> None:
        """The task's worker is dead. `cause` is None if it had not begun the task."""
        try:
            if not task.batch.ended and task.finishes:
                self._on_finisher_lost(task.batch, cause)
            elif not task.batch.ended:
                self._retry(task, cause)
        except Exception as error:
            self._fail(task.batch, error)
        self._leave(task.batch)

    def on_copied(self, batch: Batch) -> None:
        assert batch.original
        self.end(batch, dataclasses.replace(batch.original.made, id=batch.want.id))
        self._leave(batch)

    # Starting work

    def advance(self, may_dispatch: bool = True) -> None:
        if self._runnable and may_dispatch:
            self._dispatch()
        if self.admitting:
            self._admit_all()
            if self._runnable and may_dispatch:
                self._dispatch()

    def _admit_later(self, batch: Batch) -> None:
        batch.loader.waiting[batch] = None
        self.admitting.add(batch.loader)

    def _admit_all(self) -> None:
        # Reading further ahead than this would only push the bytes out of the CPU's cache.
        tasks = TASKS_PER_WORKER * self._settings.workers
        enough = max(tasks / self._streams, min(tasks, 4))
        short = [loader for loader in self.admitting if len(loader.ready) < enough]
        for loader in sorted(short, key=self._standing) if len(short) > 1 else short:
            for batch in list(loader.waiting):
                if len(loader.ready) >= enough:
                    break
                batch.users += 1
                try:
                    if batch.ended or self._admit(batch):
                        loader.waiting.pop(batch, None)
                except Exception as error:
                    self._fail(batch, error)
                self._leave(batch)
            if not loader.waiting:
                self.admitting.discard(loader)

    def _admit(self, batch: Batch) -> bool:
        """Start as much of the batch as memory allows. False means that some is left to start."""
        if batch.state == "queued" and not self._start(batch):
            return False
        if batch.unread:
            for _ in range(self._backend.read(list(batch.unread))):
                task = batch.unread.popleft()
                batch.users += 1
                if not task.has_reads:
                    self._make_ready(task)
        return not batch.unread

    def _start(self, batch: Batch) -> bool:
        recipe, count = batch.recipe, len(batch.want.records)
        if batch.original:
            batch.size = batch.original.size
            if not self._backend.allocate(batch, 0):
                return False
            batch.move("copy")
            self._backend.copy(batch)
            batch.users += 1
            return True
        if recipe.layout.specs is None:
            batch.move("probe")
            if len(rows := self._rows_to_make(batch)):
                batch.unread += self._tasks_for(batch, [rows if recipe.collated else rows[:1]])
            return True
        batch.size, heap_bytes = self.slot_sizes(recipe, count)
        if not self._backend.allocate(batch, max(heap_bytes, batch.least_heap)):
            return False
        batch.blocks = recipe.layout.blocks(count)[0]
        batch.move("start")
        if not len(rows := self._rows_to_make(batch)):
            return True
        # If half of what the loaders prefetch is finished, no trainer is waiting for this batch.
        batch.unhurried = 2 * self._rows_in_flight <= self._window and not self._runnable
        rows_per_worker = self._window / self._settings.workers
        if batch.loader.batches_made < _FIRST_BATCHES:  # Smaller tasks cut the start-up time.
            rows_per_worker /= _FIRST_BATCHES
        parts = math.ceil(len(rows) / recipe.cost.rows_per_task(rows_per_worker))
        batch.unread += self._tasks_for(batch, batch.split(rows, parts))
        return True

    def _rows_to_make(self, batch: Batch) -> RowNumbers:
        """Leave out the rows that are known to be bad. If none is left, that ends the batch."""
        records, quarantined = batch.want.records, batch.recipe.quarantined
        if quarantined:
            for row in np.flatnonzero(np.isin(records, list(quarantined))).tolist():
                if row not in batch.bad:
                    self._finish_rows(batch, 1, {row: quarantined[int(records[row])]})
        if not batch.bad:
            return range(len(records))
        return np.delete(np.arange(len(records)), list(batch.bad))

    def _tasks_for(self, batch: Batch, parts: list[RowNumbers]) -> list[Task]:
        """Plan all the parts at once, and halve any whose records turn out to be large."""
        planned = [Task(batch, rows) for rows in parts]
        self._backend.plan(batch, planned)
        large = min(16 << 20, self._backend.memory // 32, self._settings.max_record_bytes)
        tasks: list[Task] = []
        for task in planned:
            halves = batch.split(task.rows, 2) if task.input_bytes > large else []
            tasks += self._tasks_for(batch, halves) if len(halves) > 1 else [task]
        return tasks

    def _make_ready(self, task: Task) -> None:
        loader = task.batch.loader
        if not loader.ready:
            user = self._runnable[loader] = self._users.get(loader.user) or _User()
            user.worked_s = max(user.worked_s, self._turn_s - _CREDIT_S)
            loader.worked_s = max(loader.worked_s, user.turn_s - _CREDIT_S)
        # A finishing task goes first, because its batch is due before the others.
        (loader.ready.appendleft if task.finishes else loader.ready.append)(task)

    def _standing(self, loader: LoaderQueue) -> tuple[float, float]:
        user = self._users.get(loader.user)
        return user.worked_s if user else 0.0, loader.worked_s

    def _dispatch(self) -> None:
        """Run the tasks of the loader that has had the least of the workers' time."""
        runnable, backend = self._runnable, self._backend
        while runnable:
            able = [x for x in runnable if backend.accepts(x.recipe.group)]
            if not able:
                return
            payer = min(able, key=self._standing) if len(able) > 1 else able[0]
            user, loader = runnable[payer], payer
            # A lagging loader gets its peers' turns, until they all ask for the same batches.
            for peer in payer.peers:
                if peer.ready and peer.ready[0].batch.behind:
                    loader = peer
                    break
            task = loader.ready[0]
            if failure := loader.recipe.group.failure:
                self.end(task.batch, DataServerError(failure))
            if task.batch.ended:
                backend.drop(task)
                self._leave(task.batch)
            elif backend.run(task):
                self._turn_s, user.turn_s = user.worked_s, payer.worked_s
                cost_s = _cost_s(task)
                user.worked_s += cost_s
                payer.worked_s += cost_s
            else:  # Another group's workers have to run out of tasks first.
                return
            loader.ready.popleft()
            if not loader.ready:
                del runnable[loader]

    # Finishing work

    def _on_result(self, task: Task, result: TaskResult, warm: bool) -> None:
        batch, recipe, rows = task.batch, task.batch.recipe, len(task.rows)
        recipe.layout.note_task(result.specs, rows, result.heap_bytes)
        if result.notes:
            recipe.handle.notes.update(result.notes)
        if task.probe:
            batch.move("probed")
            self._admit_later(batch)
            return
        if warm:
            recipe.cost.note(rows, result.decode_s + result.transform_s)
        if warm or not recipe.compiled.runs_python:  # Import time is not counted.
            batch.busy_s["decode"] += result.decode_s
            batch.busy_s["transform"] += result.transform_s
        if result.heap_bytes:
            batch.loose += [Loose(*part) for part in result.loose]
            batch.size = max(batch.size, result.heap_end)
            batch.uses_heap |= result.heap_end > 0
            batch.heap_bytes += result.heap_bytes
            self._check_heap(batch)
        batch.to_finish.update(result.to_finish)
        self._finish_rows(batch, rows, result.bad)

    def _check_heap(self, batch: Batch) -> None:
        most = min(self._settings.max_batch_bytes, self._backend.memory // 4)
        if batch.heap_bytes > most:
            raise LimitError(
                f"a batch of records that differ in size exceeds {byte_text(most)}. Lower "
                "batch_size, or resize the records to one size"
            )

    def _finish_rows(self, batch: Batch, count: int, bad: dict[int, str]) -> None:
        batch.bad |= bad
        batch.rows_left -= count
        if batch.rows_left:
            return
        if batch.to_finish:
            batch.move("finish")
            task = Task(batch, range(len(batch.want.records)))
            self._backend.plan(batch, [task])
            batch.users += 1
            self._make_ready(task)
        else:
            batch.recipe.layout.note_batch(len(batch.want.records), batch.heap_bytes)
            self.end(batch, batch.result())

    def _on_finished(self, batch: Batch, result: FinishResult) -> None:
        assert batch.buffer
        batch.busy_s["transform"] += result.busy_s
        batch.heap_bytes += result.size - batch.size
        self._check_heap(batch)
        batch.recipe.layout.note_batch(len(batch.want.records), batch.heap_bytes)
        if result.size > batch.buffer.size:
            # To wait for more memory while holding this buffer could deadlock the loader.
            batch.least_heap = max(batch.least_heap, batch.heap_bytes) * 9 // 8 + 4096
            batch.redo()
            self._admit_later(batch)
            return
        batch.blocks, batch.loose, batch.size = result.blocks, result.loose, result.size
        self.end(batch, batch.result())

    def _leave(self, batch: Batch) -> None:
        """Drop one user of the batch. Its memory is released once nothing can write to it."""
        batch.users -= 1
        if batch.ended and not batch.users and batch.state == "draining":
            batch.move("release")
            batch.release()

    # Faults

    def timeout_s(self, task: Task, warm: bool) -> float:
        """Return how long a worker may take for the task before it counts as stuck."""
        recipe, longest_s = task.batch.recipe, self._settings.task_timeout
        if not warm:
            return max(5 * longest_s, 30.0) if recipe.compiled.runs_python else longest_s
        if task.blame or task.own_failures:
            return longest_s
        return min(max(recipe.cost.timeout_s, 50 * _cost_s(task)), longest_s)

    def _retry(self, task: Task, cause: WorkerExit | None) -> None:
        batch, recipe = task.batch, task.batch.recipe
        if cause:
            recipe.cost.timeout_s *= 2 if cause.stuck else 1
            share = _BLAME_IF_KILLED if cause.killed else _BLAME_IF_CRASHED
            share = _BLAME_IF_STUCK if cause.stuck else share
            if cause.own:
                task.own_failures += share
                if task.own_failures > 0.99:
                    raise DataServerError(
                        "several workers failed while they prepared for a batch, before they "
                        f"reached its records. The last one {cause.text}"
                    )
            elif len(task.rows) > 1 and not recipe.collated:
                return self._narrow_down(task, "")
            else:
                task.blame += share
                if task.blame > 0.99:
                    return self._quarantine(task, f"each worker that was given it {cause.text}")
        batch.unread.appendleft(task)
        return self._admit_later(batch)

    def _on_finisher_lost(self, batch: Batch, cause: WorkerExit | None) -> None:
        """Make the whole batch again, because the lost worker may have mixed some rows in place."""
        batch.lost_finishers += cause is not None
        if cause and batch.lost_finishers >= _MOST_LOST_FINISHERS:
            raise DataServerError(
                f"several workers failed to pad or mix one batch. The last one {cause.text}"
            )
        batch.redo()
        self._admit_later(batch)

    def _quarantine(self, task: Task, reason: str) -> None:
        recipe = task.batch.recipe
        if recipe.collated:
            keys = ", ".join(map(repr, recipe.dataset.keys(task.records[:8])))
            raise BadRecordError(f"the batch that begins with the records {keys}: {reason}")
        recipe.quarantined[int(task.records[0])] = reason
        self._narrow_down(task, reason)

    def _narrow_down(self, task: Task, reason: str) -> None:
        batch, rows = task.batch, task.rows
        if len(rows) > 1:
            step = math.ceil(len(rows) / _PARTS_AFTER_FAULT)
            parts = [rows[start : start + step] for start in range(0, len(rows), step)]
            batch.unread.extendleft(reversed(self._tasks_for(batch, parts)))
            self._admit_later(batch)
            return
        if task.probe:
            batch.move("probed")
            self._admit_later(batch)
        self._finish_rows(batch, 1, {int(rows[0]): reason})

    def _fail(self, batch: Batch, error: Exception) -> None:
        if not isinstance(error, DataServerError):
            log.error("a batch failed", exc_info=error)
            error = DataServerError(f"the daemon failed: {error!r}. Its log has the traceback")
        self.end(batch, error)


def _cost_s(task: Task) -> float:
    rows = len(task.rows) * (_FINISHING_SHARE if task.finishes else 1)
    return rows * (task.batch.recipe.cost.row_s or 0.001)
