"""ClientProtocol as a state machine, without sockets or clocks, and the client's quick codec."""

import dataclasses

import numpy as np
import pytest

from dataserver_client import ProtocolError
from dataserver_client.protocol import messages as m
from dataserver_client.protocol.client import (
    PING_EVERY_S,
    ClientProtocol,
    Phase,
    encode_request,
    parse_reply,
)
from dataserver_client.protocol.serialization import pack

OPEN, OPENED = m.Open("data"), m.Opened(10, (), "print")


def want(number, slot=0):
    return m.Want(number, np.array([number]), np.array([number]), slot)


def ids(requests):
    return [request.id for request in requests]


@pytest.fixture
def client():
    client = ClientProtocol()
    assert client.connect(OPEN, now=0) == [OPEN]
    assert client.receive(OPENED, now=0) == []
    return client


def test_wants_wait_for_the_dataset_to_open():
    client = ClientProtocol()
    assert client.want(want(1)) == []
    client.connect(OPEN, now=0)
    assert client.want(want(2)) == []
    assert ids(client.receive(OPENED, now=0)) == [1, 2]
    assert ids(client.want(want(3))) == [3]


@pytest.mark.parametrize("ending", [None, m.Forgotten(), m.Failed("DatasetError", "gone")])
def test_a_new_connection_repeats_each_unanswered_want_once(client, ending):
    client.want(want(1))
    client.receive(ending, now=1) if ending else client.lose()
    assert client.phase is Phase.DOWN and client.want(want(2)) == client.wait(now=99) == []
    client.connect(OPEN, now=2)
    assert ids(client.receive(OPENED, now=2)) == [1, 2]


def test_one_failed_batch_leaves_the_connection_open(client):
    client.receive(m.Failed("LimitError", "large", id=1), now=1)
    assert client.phase is Phase.OPEN


def test_a_retired_slot_is_renewed_once_and_only_on_its_own_connection(client):
    client.retired |= {0, 1}
    assert [client.want(want(number))[0].renew for number in (1, 2)] == [True, False]
    client.connect(OPEN, now=1)
    client.receive(OPENED, now=1)
    assert not client.want(want(3, slot=1))[0].renew


def test_a_reply_out_of_turn_is_an_error(client):
    with pytest.raises(ProtocolError, match="Opened while the connection was OPEN"):
        client.receive(OPENED, now=1)
    client.connect(OPEN, now=1)
    with pytest.raises(ProtocolError, match="Made while the connection was OPENING"):
        client.receive(m.Made(1), now=1)


@pytest.mark.parametrize(
    "change",
    [
        {"length": 0},
        {"part_lengths": (4, 5)},
        {"defaults": {"batch_size": "8"}},
        {"part_lengths": (4, 6), "defaults": {"mix": "weighted", "weights": [1]}},
    ],
)
def test_an_impossible_dataset_is_an_error(change):
    client = ClientProtocol()
    client.connect(OPEN, now=0)
    with pytest.raises(ProtocolError):
        client.receive(dataclasses.replace(OPENED, **change), now=0)


def silence_until_down(client, start):
    now = start
    while client.phase is not Phase.DOWN:
        now += PING_EVERY_S
        assert client.wait(now) in ([], [m.Ping()]) and now < start + 60
    return round(now - start)


def test_a_daemon_that_answers_pings_is_never_given_up(client):
    assert client.wait(now=PING_EVERY_S / 2) == []
    for second in range(1, 100):
        assert client.wait(now=second) == [m.Ping()]
        client.receive(m.Alive(), now=second)
    assert client.phase is Phase.OPEN


def test_the_allowed_silence_doubles_until_a_batch_comes(client):
    waited = [silence_until_down(client, 0)]
    for start, replies in [(100, [OPENED]), (200, [OPENED, m.Made(1)])]:
        client.connect(OPEN, start)
        for reply in replies:
            client.receive(reply, start)
        waited.append(silence_until_down(client, start))
    assert waited == [6, 10, 6]


@pytest.mark.parametrize("rows", [1, 31, 10_000])
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"renew": True},
        {"soon": np.arange(3)},
        {"spent_s": {"wait": 0.5}},
        {"on_host": np.arange(2)},
    ],
)
def test_a_want_arrives_whole(rows, change):
    fields = {"id", "records", "positions", "slot", "epoch", "renew", "soon", "spent_s", "on_host"}
    assert vars(want(1)).keys() == fields, "encode_request must learn of a new field"
    sent = m.Want(1 << 40, np.arange(2 * rows)[::2], np.arange(rows) << 33, 1023, epoch=7, **change)
    np.testing.assert_equal(vars(m.decode_request(encode_request(sent))), vars(sent))


def test_a_reply_is_checked_as_it_is_parsed():
    made = m.Made(3, (m.Block("x", "<f4", (2,), 0),), bad=(m.BadRow(1, "k", "why"),), held_s=0.5)
    for reply in (made, m.Made(4), m.Turn(None), m.Alive("indexing", 1, 2)):
        assert parse_reply(m.encode(reply)) == reply
    for wrong in ({"id": None}, {"bad": {}}, {"busy_s": []}, {"lanes": {"a": "b"}}, {"memory": []}):
        with pytest.raises(ProtocolError):
            parse_reply(pack({"type": "Made", "id": 1, **wrong}))
