"""The scheduler alone, with a backend that does no I/O and finishes work when it is told to."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

from dataserver.engine.batch import TRANSITIONS, Batch, FinishedBatch, LoaderQueue
from dataserver.engine.estimates import CostEstimate, SlotLayout
from dataserver.engine.memory import Counted
from dataserver.engine.pool import WorkerExit, WorkerGroup
from dataserver.engine.scheduler import Scheduler
from dataserver.engine.settings import Settings
from dataserver.engine.worker.messages import FinishResult, TaskError, TaskResult
from dataserver_client.errors import DataServerError, LimitError, ReadError
from dataserver_client.protocol.messages import Made, Want

SPECS = {"x": ("|u1", (4,))}
CRASH = WorkerExit("crashed")


class Resource(Counted):
    def _free(self):
        pass


class FakeRecipe(Resource):
    def __init__(self, specs=SPECS, row_s=0.001):
        self.collated = False
        self.compiled = SimpleNamespace(sends_keys=False, runs_python=False)
        self.dataset = SimpleNamespace(chunks=lambda _: None, keys=lambda x: list(map(str, x)))
        self.group = WorkerGroup(None)
        self.layout = SlotLayout(specs, False, True)
        self.cost = CostEstimate(1000, slow=False)
        self.cost.note(1, row_s)
        self.quarantined = {}


class World:
    """The backend, and the owner of every batch."""

    memory = 1 << 40

    def __init__(self, workers=2):
        self.scheduler = Scheduler(self, Settings(workers=workers, memory=self.memory))
        self.room = 2 * workers
        self.has_slots, self.read_room, self.record_bytes = True, 1 << 30, 1000
        self.reading, self.running, self.copying = [], [], []
        self.batches, self.delivered, self.plans, self.inputs = [], {}, 0, 0

    def loader(self, user="user", recipe=None):
        loader = LoaderQueue(user, recipe or FakeRecipe())
        self.scheduler.join(loader)
        return loader

    def want(self, loader, rows=8, state="queued"):
        records = np.arange(rows)
        batch = Batch(loader, Want(len(self.batches), records, records, 0), self, state)
        self.batches.append(batch)
        self.scheduler.submit(batch)
        return batch

    def finish_reads(self, error=None):
        self.scheduler.advance()
        while self.reading:
            self.scheduler.on_read(self.reading.pop(0), 0.0, error)
        self.scheduler.advance()

    def answer(self, task, answer=None):
        self.running.remove(task)
        self.inputs -= 1
        if isinstance(answer, WorkerExit):
            return self.scheduler.on_lost(task, answer)
        seconds = len(task.rows) * task.batch.recipe.cost.row_s
        specs = SPECS if task.probe else None
        result = TaskResult(seconds, 0.0, {}, None, None, 0, specs, [], 0, 0)
        return self.scheduler.on_answer(task, answer or result, warm=True)

    def settle(self, answer_for=lambda task: None):
        for _ in range(10_000):
            self.finish_reads()
            if not (self.running or self.reading or self.copying):
                return
            if self.running:
                self.answer(self.running[0], answer_for(self.running[0]))
            while self.copying:
                self.scheduler.on_copied(self.copying.pop())
        raise AssertionError("the scheduler never came to rest")

    def deliver(self, batch, outcome):
        assert batch not in self.delivered
        self.delivered[batch] = outcome

    def allocate(self, batch, heap_bytes):
        batch.buffer = Resource().hold() if self.has_slots else None
        if batch.buffer:
            batch.buffer.size = batch.size + heap_bytes
        return self.has_slots

    def plan(self, batch, tasks):
        self.plans += 1
        for task in tasks:
            task.has_reads, task.input_bytes = True, self.record_bytes * len(task.rows)
            self.inputs += task.finishes  # It is never read, but is answered like any other.

    def read(self, tasks):
        started = tasks[: max(self.read_room - self.inputs, 0)]
        self.reading += started
        self.inputs += len(started)
        return len(started)

    def accepts(self, group):
        return len(self.running) < self.room or bool(group.failure)

    def run(self, task):
        assert task.probe or task.batch.buffer.holders
        self.running.append(task)
        return True

    def drop(self, task):
        self.inputs -= 1

    def copy(self, batch):
        self.copying.append(batch)


def test_a_batch_goes_through_its_states():
    world = World()
    batch = world.want(world.loader(recipe=FakeRecipe(specs=None)))
    world.finish_reads()
    assert (batch.state, [len(task.rows) for task in world.running]) == ("probing", [1])
    world.has_slots = False
    world.answer(world.running[0])
    world.finish_reads()
    assert (batch.state, world.running) == ("queued", [])
    world.has_slots = True
    world.finish_reads()
    assert batch.state == "running"
    assert sorted(row for task in world.running for row in task.rows) == list(range(8))
    world.settle()
    assert (batch.state, batch.buffer.holders, batch.recipe.holders) == ("released", 0, 0)
    assert [block.name for block in world.delivered[batch].blocks] == ["x"]


def finishing(*answers):
    """Makes rows that need finishing, and answers each attempt at that with the next answer."""
    left = list(answers)
    made = TaskResult(0.0, 0.0, {}, None, None, 0, None, [], 0, 0, (("x", "array"),))
    return lambda task: left.pop(0) if task.finishes else made


def test_a_batch_is_made_again_if_its_finisher_dies_or_finds_no_room():
    world, finished = World(), FinishResult((), [], 50_000, 0.0)
    batch, answer_for, buffers = world.want(world.loader()), finishing(CRASH, *[finished] * 2), []

    def answer(task):
        buffers.extend([batch.buffer] * task.finishes)
        return answer_for(task)

    world.settle(answer)
    assert isinstance(world.delivered[batch], Made) and batch.size == 50_000
    assert [(x.size >= 50_000, x.holders) for x in buffers] == [(False, 0), (False, 0), (True, 0)]
    assert (batch.state, world.inputs) == ("released", 0)


def test_a_batch_that_no_finisher_survives_fails_and_blames_no_record():
    world = World()
    batch = world.want(world.loader())
    world.settle(finishing(*[CRASH] * 5))
    assert "failed to pad or mix" in str(world.delivered[batch]) and not batch.recipe.quarantined


def test_a_follower_is_copied_and_holds_its_original_meanwhile():
    world, original = World(), Resource()
    batch = world.want(world.loader(), state="following")
    world.settle()
    assert (batch.state, batch.buffer) == ("following", None)
    world.scheduler.offer(batch, FinishedBatch(Made(99), original, 32))
    world.scheduler.advance()
    assert (batch.state, original.holders) == ("copying", 1)
    world.settle()
    assert (world.delivered[batch].id, original.holders, world.plans) == (batch.want.id, 0, 0)


def test_a_cancelled_batch_keeps_its_memory_until_its_last_worker_has_finished():
    world = World()
    batch = world.want(world.loader(), 64)
    world.finish_reads()
    world.scheduler.end(batch, None)
    while world.running:
        assert (batch.state, batch.buffer.holders) == ("draining", 1)
        world.answer(world.running[0])
        world.scheduler.advance()
    assert (batch.state, batch.buffer.holders, world.delivered) == ("released", 0, {})


def test_every_state_can_end_and_no_other_move_is_possible():
    live = {state for state, _ in TRANSITIONS} - {"draining"}
    assert {TRANSITIONS[state, "end"] for state in live} == {"draining"}
    world = World()
    with pytest.raises(KeyError):
        world.want(world.loader()).move("release")


@pytest.mark.parametrize(("ranks", "prefetch", "rows"), [(1, 4, 4), (8, 4, 32), (8, 8, 64)])
def test_tasks_are_sized_from_the_rows_in_flight_of_all_loaders(ranks, prefetch, rows):
    world, recipe = World(workers=128), FakeRecipe()
    loaders = [world.loader(recipe=recipe) for _ in range(ranks)]
    for loader in loaders * prefetch:
        world.want(loader, 256)
    world.settle()
    # The workers have caught up, so a single batch is in flight. Its tasks must not shrink.
    world.plans = 0
    world.want(loaders[0], 256)
    world.finish_reads()
    assert ({len(task.rows) for task in world.running}, world.plans) == ({rows}, 1)


@pytest.mark.parametrize(("workers", "ranks", "rows"), [(128, 8, 256), (128, 1, 256), (48, 2, 8)])
def test_the_advised_prefetch_gives_every_worker_two_tasks(workers, ranks, rows):
    world, recipe = World(workers), FakeRecipe()
    loaders = [world.loader(recipe=recipe) for _ in range(ranks)]
    first = [world.want(loader, rows) for loader in loaders * 4]
    world.settle()
    for loader in loaders * world.scheduler.prefetch_advice(first[0]):
        world.want(loader, rows)
    world.finish_reads()
    assert len(world.running) == 2 * workers
    assert min(len(task.rows) for task in world.running) == min(rows, 64)


def test_advice_stays_within_a_quarter_of_the_memory():
    world = World(workers=128)
    batch = world.want(world.loader(), 256)
    world.settle()
    world.memory = 40 * batch.size
    assert 8 <= world.scheduler.prefetch_advice(batch) <= 10


def test_an_epochs_short_last_batch_does_not_change_the_advice():
    world = World(workers=128)
    loader = world.loader()
    full, short = world.want(loader, 1024), world.want(loader, 1)
    world.settle()
    assert world.scheduler.prefetch_advice(short) == world.scheduler.prefetch_advice(full) == 16


def test_a_batch_of_only_quarantined_records_still_has_its_blocks():
    world = World()
    loader = world.loader()
    loader.recipe.quarantined[0] = "it crashes workers"
    batch = world.want(loader, 1)
    world.settle()
    made = world.delivered[batch]
    assert (len(made.blocks), len(made.bad), batch.state, world.plans) == (1, 1, "released", 0)


def test_large_records_make_smaller_tasks():
    world = World()
    world.record_bytes = 10 << 20
    world.want(world.loader(), 64)
    world.scheduler.advance()
    assert [list(task.rows) for task in world.reading] == [[row] for row in range(64)]


def test_workers_are_shared_between_users_first_and_by_time():
    world = World(workers=1)
    lone = world.loader("one", FakeRecipe(row_s=0.01))
    three = [world.loader("other") for _ in range(3)]
    for loader in [lone, *three] * 200:
        world.want(loader, 16)
    spent = dict.fromkeys([lone, *three], 0.0)
    for _ in range(400):
        world.finish_reads()
        task = world.running[0]
        spent[task.batch.loader] += len(task.rows) * task.batch.recipe.cost.row_s
        world.answer(task)
    shares = [seconds / sum(spent.values()) for seconds in spent.values()]
    assert shares == pytest.approx([1 / 2, 1 / 6, 1 / 6, 1 / 6], abs=0.03)


def test_only_a_batch_that_no_trainer_waits_for_is_unhurried():
    world = World()
    loader = world.loader()
    batches = [world.want(loader, 64) for _ in range(4)]
    for _ in range(20):  # The trainer asks for another as soon as one is finished.
        while len(world.delivered) < len(batches) - 3:
            world.finish_reads()
            world.answer(world.running[0])
        batches.append(world.want(loader, 64))
    world.settle()
    assert not any(batch.unhurried for batch in batches)
    late = world.want(loader, 64)
    world.settle()
    assert late.unhurried


@pytest.mark.parametrize("fault", [TaskError("BadRecordError", "it is cut"), CRASH])
def test_a_fault_is_narrowed_down_to_one_record(fault):
    world = World()
    loader = world.loader()
    batch = world.want(loader, 200)
    world.settle(lambda task: fault if 77 in task.records else None)
    assert [(bad.row, bad.key) for bad in world.delivered[batch].bad] == [(77, "77")]
    assert list(loader.recipe.quarantined) == ([77] if fault is CRASH else [])


def test_a_workers_own_failures_blame_no_record():
    world = World()
    loader = world.loader()
    batch = world.want(loader)
    world.settle(lambda task: WorkerExit("ran out of memory", own=True))
    assert "before they reached its records" in str(world.delivered[batch])
    assert not loader.recipe.quarantined


def test_an_error_in_the_backend_fails_only_its_batch(monkeypatch):
    world = World()
    loader = world.loader()
    first, second = world.want(loader), world.want(loader)

    def allocate(batch, heap_bytes):
        if batch is first:
            raise LimitError("too large")
        return World.allocate(world, batch, heap_bytes)

    monkeypatch.setattr(world, "allocate", allocate)
    world.settle()
    assert [type(world.delivered[batch]) for batch in (first, second)] == [LimitError, Made]


@pytest.mark.parametrize("seed", range(20))
def test_whatever_happens_each_batch_ends_once_and_gives_everything_back(seed):
    draw, world = random.Random(seed), World(workers=3)
    loaders = [world.loader(user, FakeRecipe(draw.choice([None, SPECS]))) for user in "aab"]
    faults = [TaskError("BadRecordError", "bad"), TaskError("UsageError", "wrong"), CRASH]
    cancelled = set()
    for _ in range(600):
        chance = draw.random()
        if chance < 0.1:
            world.want(draw.choice(loaders), draw.randint(1, 100))
        elif chance < 0.12 and world.batches:
            batch = draw.choice(world.batches[-8:])
            cancelled |= set() if batch.ended else {batch}
            world.scheduler.end(batch, None)
        elif chance < 0.2:
            world.has_slots, world.read_room = draw.random() < 0.7, draw.randint(1, 12)
            world.scheduler.tick()
        elif chance < 0.6 and world.reading:
            error = ReadError("gone") if draw.random() < 0.02 else None
            world.scheduler.on_read(world.reading.pop(draw.randrange(len(world.reading))), 0, error)
        elif world.running:
            world.answer(draw.choice(world.running), draw.choice(faults + [None] * 30))
        world.scheduler.advance()
    world.has_slots = True
    world.settle()
    assert world.delivered.keys() == set(world.batches) - cancelled
    assert {batch.state for batch in world.batches} == {"released"}
    assert not any(batch.buffer and batch.buffer.holders for batch in world.batches)
    assert {(x.rows_in_flight, x.recipe.holders, world.inputs) for x in loaders} == {(0, 0, 0)}
    errors = [x for x in world.delivered.values() if isinstance(x, DataServerError)]
    assert not [error for error in errors if "the daemon failed" in str(error)]
