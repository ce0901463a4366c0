"""How many requests the chain keeps in flight, and in which order it delivers, with no daemon."""

import pickle

import pytest

from dataserver_client.common.schema import Field
from dataserver_client.connection.server_pool import Answer
from dataserver_client.prefetch.chain import build_chain
from dataserver_client.prefetch.error_policy import ErrorPolicy
from dataserver_client.prefetch.fetcher import Fetcher
from dataserver_client.prefetch.prefetcher import DEFAULT_DEPTH
from dataserver_client.protocol.messages import Made, Opened
from dataserver_client.sampling.base import SamplerState
from dataserver_client.sampling.interleaved import InterleavedSampler
from dataserver_client.stats import Meter
from support.schedules import dealt


class Servers:
    """At each wait it answers one Want, or all of them once it `is_ahead`."""

    def __init__(self):
        self.wants, self.advised_depth, self.is_ahead = [], 0, False
        self.stalled, self.waits = range(0), 0

    def open(self):
        return Opened(10_000, (Field("record", "array", "int64", ()),), "")

    def request(self, want):
        self.wants.append(want)

    def forget(self, want):
        self.wants = [each for each in self.wants if each is not want]

    def wait(self, done, cancelled):
        self.waits += 1
        while True:
            ready = [want for want in self.wants if int(want.records[0]) not in self.stalled]
            ready = ready if self.is_ahead else ready[:1]
            for want in ready:
                self.forget(want)
            if done([Answer(want, Made(want.id)) for want in ready]):
                return
            assert ready, "it would wait for ever"


class Trainer:
    def __init__(self, depth, sampler=None):
        self.servers, self.state = Servers(), SamplerState(0)
        fetcher = Fetcher(self.servers, Meter(), ErrorPolicy("", "raise", None), 0)
        self._chain = build_chain(fetcher, sampler or dealt(10_000, 1), depth)

    def take(self, steps):
        records = []
        for _ in range(steps):
            batch, self.state = self._chain.take(self.state)
            records += batch.columns["record"].tolist()
        return records


@pytest.mark.parametrize("depth", [DEFAULT_DEPTH, pickle.loads(pickle.dumps(DEFAULT_DEPTH))])
def test_the_default_depth_grows_and_shrinks_with_the_advice(depth):
    trainer, records = Trainer(depth), []
    for advice, expected in [(0, 4), (30, 30), (9000, 256), (9, 9), (1, 4)]:
        trainer.servers.advised_depth = advice
        records += trainer.take(300)
        assert len(trainer.servers.wants) == expected
    assert records == list(range(1500))


@pytest.mark.parametrize("is_ahead", [False, True])
@pytest.mark.parametrize("depth", [1, 4, 300])
def test_an_explicit_depth_is_exact(depth, is_ahead):
    trainer = Trainer(depth)
    trainer.servers.advised_depth, trainer.servers.is_ahead = 30, is_ahead
    for step in range(10):
        assert trainer.take(1) == [step]
        assert trainer.servers.wants[-1].records[0] == step + depth


def test_while_the_daemon_is_ahead_only_every_third_step_talks_to_it():
    trainer = Trainer(DEFAULT_DEPTH)
    trainer.servers.is_ahead, ahead = True, []
    for step in range(30):
        assert trainer.take(1) == [step]
        ahead.append(trainer.servers.wants[-1].records[0] - step)
    assert ahead == [5, 4, 3] * 10 and trainer.servers.waits == 10


def test_a_jump_keeps_only_what_lies_beyond_it():
    trainer = Trainer(4)
    trainer.take(1)
    trainer.state = SamplerState(0, 3)
    assert trainer.take(1) == [3] and [want.id for want in trainer.servers.wants] == [5, 6, 7, 8]
    trainer.state = SamplerState(0, 1)
    assert trainer.take(2) == [1, 2] and len(trainer.servers.wants) == 4


def test_a_trainer_that_keeps_jumping_is_not_prefetched_deeply():
    trainer = Trainer(DEFAULT_DEPTH)
    trainer.servers.advised_depth = 32
    trainer.take(1)
    for epoch in range(1, 4):
        trainer.state = SamplerState(epoch)
        assert trainer.take(1) == [0] and len(trainer.servers.wants) == 4
    assert trainer.take(3) == [1, 2, 3] and len(trainer.servers.wants) == 32


def test_a_stalled_source_holds_up_no_other_and_shares_the_advice():
    sources = [dealt(100, 1, last="wrap", records=part) for part in (range(50), range(50, 100))]
    trainer = Trainer(DEFAULT_DEPTH, InterleavedSampler(dealt(100, 1), [*sources, None]))
    trainer.servers.stalled, trainer.servers.advised_depth = range(50), 20
    assert trainer.take(100) == 2 * list(range(50, 100))
    assert trainer.state == SamplerState(1) and len(trainer.servers.wants) == 20
