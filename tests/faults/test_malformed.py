"""Seeded nonsense, sent to a daemon of our own and by a mock server to a Loader."""

import contextlib
import copy
import random
import threading

import numpy as np
import pytest
import zmq

from dataserver_client import DataServerError, Loader, ProtocolError, UnavailableError
from dataserver_client import transforms as T
from dataserver_client.common.schema import Field
from dataserver_client.protocol import messages as m
from dataserver_client.protocol.serialization import pack, unpack
from support.daemon import digests, eventually
from support.faults import RAW

ODD = [
    *(None, True, 0, -1, 1, 3, 2**31, 2**63, -(2**63), 0.5, float("nan"), float("inf")),
    *(
        "",
        "x",
        "\x1b[2J\n",
        "|O",
        "<U0",
        "image",
        b"",
        b"\xc1",
        [],
        [[]],
        [-1],
        ["x"],
        {},
        {"x": 1},
    ),
    *(np.arange(0), np.array([-1]), np.array([2**62]), np.zeros((2, 2), int), np.zeros(3)),
]


def _places(value):
    members = value.items() if isinstance(value, dict) else enumerate(value)
    for key, member in members:
        yield value, key
        if isinstance(member, dict | list):
            yield from _places(member)


def mangled(message, chance):
    """The frames of a message with one flaw."""
    content, flaw = m.encode(message), chance.randrange(12)
    if flaw == 0:
        return [content[: chance.randrange(len(content))]]
    if flaw == 1:
        return [content, *[chance.randbytes(chance.randrange(9))] * chance.choice([1, 2, 2000])]
    if flaw == 2:
        at = chance.randrange(len(content))
        return [content[:at] + chance.randbytes(1) + content[at + 1 :]]
    plain = unpack(content)
    parent, key = chance.choice(list(_places(plain)))
    if flaw == 3:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(chance.choice(ODD))
    return [pack(plain)]


def reply_to(dealer, frames):
    dealer.send_multipart(frames)
    assert dealer.poll(20_000), f"no answer to {frames[0]}"
    return m.decode_reply(dealer.recv_multipart()[0])


def test_a_daemon_answers_nonsense_and_serves_on(faulty, unbroken):
    chance, rows = random.Random(7), np.arange(4)
    steps = (T.RandomResizedCrop(8), T.RandomHorizontalFlip(), T.Normalize(0.5, 0.2))
    recipe = m.Recipe(("image", "key"), tuple(map(T.to_dict, steps)), "rgb")
    opening, want = m.Open("raw", recipe), m.Want(1, rows, rows, 0, soon=rows, spent_s={"wait": 1})
    joining = m.Join("fuzz", "terms")
    exchanges = [
        *[(None, opening), (opening, want)] * 3,
        *((None, joining), (joining, m.Claim(0, 5)), (joining, m.Take(0, 0, 0, 5))),
        *((None, want), (opening, opening), (opening, m.Ping())),
    ]
    before = faulty.status()["workers"]["replaced"]
    with zmq.Context() as context:
        for _ in range(400):
            first, request = chance.choice(exchanges)
            with context.socket(zmq.DEALER) as dealer:
                dealer.linger = 0
                dealer.connect(faulty.tcp)
                if first:
                    assert not isinstance(reply_to(dealer, [m.encode(first)]), m.Failed)
                reply = reply_to(dealer, frames := mangled(request, chance))
                if isinstance(reply, m.Opened):
                    reply = reply_to(dealer, [m.encode(want)])
                assert "See its log for" not in getattr(reply, "message", ""), frames[0]
    assert digests(faulty.loader("raw", **RAW), 2) == unbroken.raw
    eventually(lambda: not faulty.status()["clients"] and not faulty.status()["memory"]["slots"])
    assert faulty.status()["workers"]["replaced"] == before
    assert "Traceback" not in faulty.log and "\x1b" not in faulty.log


def test_a_short_message_cannot_stand_for_a_vast_structure():
    vast = pack([[[]] * 900] * 900)
    assert len(unpack(vast)) == 900
    with pytest.raises(ProtocolError, match="more than 1,000 items"):
        unpack(vast, 1000)


SCHEMA = (Field("image", "image", "uint8", (1, 2, 2)), Field("key", "text", "str"))
OPENED = m.Opened(4, SCHEMA, "print", "", (2, 2), 4, {"shuffle": True, "last": "even"})


def made(want):
    block, loose = m.Block("image", "|u1", (1, 2, 2), 0), m.Loose(0, pack({"key": ["a", "b"]}))
    bad = (m.BadRow(0, "key", "reason"),)
    return m.Made(want.id, (block,), 0, (loose,), bad, {"read": 0.1}, 0.1, {"read": 1})


@contextlib.contextmanager
def mock_server(answer):
    """`answer(request)` gives the frames to send back, if any."""
    done = threading.Event()

    def serve():
        while not done.is_set():
            if router.poll(10):
                identity, request = router.recv_multipart()
                if frames := answer(m.decode_request(request)):
                    router.send_multipart([identity, *frames])

    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger = 0
        port = router.bind_to_random_port("tcp://127.0.0.1")
        (thread := threading.Thread(target=serve)).start()
        try:
            yield f"tcp://127.0.0.1:{port}"
        finally:
            done.set()
            thread.join(20)


def test_a_loader_meets_nonsense_with_its_own_errors():
    flawed, sent, outcomes = None, None, set()

    def answer(request):
        nonlocal sent
        if not isinstance(request, m.Open | m.Want):
            return None
        reply, body = (OPENED, []) if isinstance(request, m.Open) else (made(request), [bytes(8)])
        if type(reply) is not flawed:
            return [m.encode(reply), *body]
        sent = mangled(reply, random.Random(seed))
        return [*sent, *body]

    with mock_server(answer) as endpoint:
        for seed in range(500):
            flawed = (m.Opened, m.Made)[seed % 2]
            try:
                with Loader("x", 2, server=endpoint, timeout=0.2, on_error="skip") as loader:
                    next(iter(loader))
                    loader.stats()
                outcomes.add(None)
            except DataServerError as error:
                outcomes.add(type(error))
            except Exception as error:
                raise AssertionError(f"seed {seed}: {sent[0]}") from error
    assert {None, ProtocolError} <= outcomes


@pytest.mark.parametrize(
    ("opens", "message"), [(False, "no daemon answers"), (True, "lost 10 times in a row")]
)
def test_a_daemon_that_forgets_every_connection_is_given_up_on(opens, message):
    def answer(request):
        return [m.encode(OPENED if opens and isinstance(request, m.Open) else m.Forgotten())]

    with mock_server(answer) as endpoint, pytest.raises(UnavailableError, match=message):
        digests(Loader("x", server=endpoint, timeout=1))
