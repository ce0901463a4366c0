"""Where each pass begins. Unshuffled, a position names both its epoch and its place."""

import json
import pickle
import warnings

import pytest

from dataserver_client import checkpoint
from dataserver_client.epochs import EpochTracker
from dataserver_client.sampling.base import SamplerState
from support.schedules import dealt


class Trainer:
    """Drives Epochs as a loader does, over 100 records, and sees rank 0's first positions."""

    def __init__(self, world=1, step=25, last="even", saved=None):
        self.schedule, self.epochs = dealt(100, step // world, 0, world, last), EpochTracker()
        self.set_epoch = self.epochs.set_epoch
        if saved:
            self.epochs.load(checkpoint.read(saved)[0])

    def __iter__(self):
        current = self.epochs.begin(self.schedule, self.schedule.world_size)
        while not current.finished:
            step, after = self.schedule.step(current.state)
            self.epochs.advance(current, after)
            yield int(step.positions[0])
        self.epochs.exhaust(current)

    def take(self, count):
        return [position for _, position in zip(range(count), self, strict=False)]

    def position(self):
        return self.epochs.position(self.schedule)

    def save(self):
        return json.loads(json.dumps(checkpoint.save(self.position(), 0, "", {})))


def epoch(number, start=0):
    return list(range(100 * number + start, 100 * number + 100, 25))


def saved_at(number, steps):
    trainer = Trainer()
    trainer.set_epoch(number)
    trainer.take(steps)
    return trainer.save()


@pytest.fixture(params=[1, 5])
def world(request):
    return request.param


def test_finishing_moves_on_even_if_the_end_is_never_asked_for(world):
    trainer = Trainer(world)
    assert [list(trainer), trainer.take(4), list(trainer)] == [epoch(0), epoch(1), epoch(2)]


@pytest.mark.parametrize("taken", [1, 3])
def test_after_leaving_early_only_a_lone_rank_moves_on(world, taken):
    trainer = Trainer(world)
    trainer.take(taken)
    assert trainer.position() == SamplerState(0, 25 * taken)
    assert list(trainer) == epoch(1 if world == 1 else 0)


def test_a_peek_at_an_epoch_of_one_step_cannot_split_the_ranks():
    trainer = Trainer(5, step=100)
    assert [trainer.take(1), list(trainer), list(trainer)] == [[0], [0], [100]]


def test_a_pass_that_failed_before_its_first_batch_is_tried_again(world):
    trainer = Trainer(world)
    trainer.epochs.begin(trainer.schedule, world)
    assert list(trainer) == epoch(0)


def test_starting_again_and_again_warns_unless_epochs_are_named():
    trainer = Trainer(5)
    with warnings.catch_warnings(action="error"):
        for number in range(5):
            trainer.take(1)
            trainer.set_epoch(number)
            assert trainer.take(2) == epoch(number)[:2]
    with pytest.warns(UserWarning, match="set_epoch") as caught:
        for _ in range(9):
            trainer.take(2)
    assert len(caught) == 1


@pytest.mark.parametrize("taken", [0, 2, 4])
@pytest.mark.parametrize("named", [0, 1, 7])
def test_set_epoch_overrides(world, taken, named):
    trainer = Trainer(world)
    trainer.take(taken)
    trainer.set_epoch(named)
    assert trainer.position() == SamplerState(named)
    assert [list(trainer), list(trainer)] == [epoch(named), epoch(named + 1)]


@pytest.mark.parametrize("named", [0, 1])
def test_set_epoch_within_a_pass_does_not_hide_what_is_consumed_after_it(world, named):
    trainer = Trainer(world)
    batches = iter(trainer)
    next(batches)
    trainer.set_epoch(named)
    assert (next(batches), trainer.position()) == (25, SamplerState(0, 50))
    assert list(trainer) == epoch(named)


@pytest.mark.parametrize("namings", [0, 1, 2])
def test_a_loaded_state_goes_on_and_naming_its_epoch_keeps_it(world, namings):
    trainer = Trainer(world, saved=saved_at(3, 1))
    for _ in range(namings):
        trainer.set_epoch(3)
    assert trainer.save() == saved_at(3, 1)
    assert list(trainer) == epoch(3, 25)
    trainer.set_epoch(3)
    assert list(trainer) == epoch(3)


@pytest.mark.parametrize("named", [2, 4])
def test_naming_another_epoch_drops_a_loaded_state(world, named):
    trainer = Trainer(world, saved=saved_at(3, 1))
    trainer.set_epoch(named)
    assert list(trainer) == epoch(named)
    trainer.set_epoch(3)
    assert list(trainer) == epoch(3)


@pytest.mark.parametrize(("world", "named"), [(5, False), (5, True), (1, True)])
@pytest.mark.parametrize("steps", [1, 3])
def test_a_peek_after_loading_loses_nothing(world, named, steps):
    trainer = Trainer(world, saved=saved_at(3, steps))
    trainer.take(1)
    if named:
        trainer.set_epoch(3)
    assert list(trainer) == epoch(3, 25 * steps)


@pytest.mark.parametrize("names", [[None, None], [4, 5], [3, 4, 5], [3, None, None]])
def test_a_state_from_an_epochs_end_neither_repeats_nor_skips_one(world, names):
    trainer, seen = Trainer(world, saved=saved_at(3, 4)), []
    for name in names:
        if name is not None:
            trainer.set_epoch(name)
        seen += list(trainer)
    assert seen == epoch(4) + epoch(5)


def test_loading_overrides_a_named_epoch_and_every_open_pass(world):
    trainer = Trainer(world)
    passes = [iter(trainer) for _ in range(20)]
    for batches in passes:
        trainer.set_epoch(0)
        next(batches)
    trainer.set_epoch(9)
    trainer.epochs.load(SamplerState(3, 50))
    list(passes[0])
    assert (trainer.position(), list(trainer)) == (SamplerState(3, 50), epoch(3, 50))


def test_a_remainder_too_short_for_drop_ends_its_epoch():
    trainer = Trainer(step=50, last="drop", saved=saved_at(0, 3))
    assert [list(trainer), list(trainer)] == [[], [100, 150]]


@pytest.mark.parametrize("named", [False, True])
def test_wrap_leaves_no_gap_after_a_resume_on_another_batch_size(named):
    before = Trainer(step=30, last="wrap")
    list(before), before.take(2)
    trainer, seen = Trainer(step=35, last="wrap", saved=before.save()), []
    for number in 1, 2, 3:
        if named:
            trainer.set_epoch(number)
        seen += list(trainer)
    assert seen == list(range(180, 180 + 35 * 8, 35))


def test_a_copy_in_another_process_goes_on_alike():
    trainer = Trainer(saved=saved_at(3, 1))
    assert list(pickle.loads(pickle.dumps(trainer))) == epoch(3, 25)
