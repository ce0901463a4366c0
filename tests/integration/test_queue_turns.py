"""The daemon's side of a queue, one request at a time."""

import pytest

from dataserver.service.queues import Queues
from dataserver_client.protocol.messages import Claim, Join, Take, Turn


@pytest.fixture
def queues():
    queues = Queues()
    for member in ("slow", "fast"):
        queues.join(member, "user", Join("queue", "terms"))
    return queues


def test_a_unit_that_two_have_claimed_goes_only_to_the_first_who_takes_it(queues):
    assert [queues.answer("slow", Claim(0, limit=2)).number for _ in range(2)] == [0, 1]
    assert queues.answer("fast", Claim(0, limit=2, dry=True)).number == 1
    assert queues.answer("fast", Take(0, 1, epoch=0, steps=2)) == Turn(0)
    assert queues.answer("slow", Take(0, 1, epoch=0, steps=2)) == Turn()
    assert queues.answer("slow", Take(0, 0, epoch=0, steps=2)) == Turn(1)


def test_an_epoch_has_no_more_than_its_steps_and_the_claim_lasts_into_the_next(queues):
    assert [queues.answer(member, Claim(0)).number for member in ("slow", "fast")] == [0, 1]
    assert queues.answer("fast", Take(0, 1, epoch=0, steps=1)) == Turn(0)
    assert queues.answer("slow", Take(0, 0, epoch=0, steps=1)) == Turn(over=True)
    assert queues.answer("slow", Take(0, 0, epoch=1, steps=1)) == Turn(0)
