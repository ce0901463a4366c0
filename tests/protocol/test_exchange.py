"""Version 1 on the wire, as literal bytes. Later releases must pass this unchanged."""

from pathlib import Path

import msgpack
import numpy as np
import zmq

from dataserver_client.protocol import messages as m
from dataserver_client.protocol.serialization import unpack
from support.daemon import Daemon

# These differ from run to run, or are for people to read.
VARYING = {"busy_s", "held_s", "lanes", "daemon", "nonce", "message", "status", "settings"}


def exchange():
    """Each request, with the frames of its reply."""
    turns = []
    for line in Path(__file__).with_name("exchange_v1.txt").read_text().splitlines():
        if line.startswith(">"):
            turns.append((bytes.fromhex(line[2:]), []))
        elif line.startswith("<"):
            turns[-1][1].append(bytes.fromhex(line[2:]))
    return turns


def assert_covers(now, then):
    """A later release may add fields."""
    assert type(now) is type(then)
    if isinstance(then, dict):
        for key, value in then.items():
            if key in VARYING:
                assert type(now[key]) is type(value)
            else:
                assert_covers(now[key], value)
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_covers(*pair)
    else:
        assert now == then


def test_the_daemon_answers_as_it_did(numbers):
    with (
        Daemon(f"n={numbers}", tcp=True) as daemon,
        zmq.Context() as context,
        context.socket(zmq.DEALER) as dealer,
    ):
        dealer.linger, dealer.rcvtimeo = 0, 20_000
        dealer.connect(daemon.tcp)
        for request, recorded in exchange():
            dealer.send(request)
            if recorded:
                head, *body = dealer.recv_multipart()
                assert_covers(msgpack.unpackb(head), msgpack.unpackb(recorded[0]))
                assert body == recorded[1:]


def test_the_client_reads_what_was_answered():
    answers = [(m.decode_reply(frames[0]), frames[1:]) for _, frames in exchange() if frames]
    replies = [reply for reply, _ in answers]
    assert " ".join(type(reply).__name__ for reply in replies) == (
        "Forgotten Failed Opened Made Alive Failed Opened Made Turn Turn Turn Turn Report "
        "Challenge Failed"
    )
    assert (replies[2].length, replies[2].schema[0].shape) == (10, (2,))
    (block,), (body,) = answers[3][0].blocks, answers[3][1]
    rows = np.ndarray((3, *block.row_shape), block.dtype, body, block.offset)
    assert rows.tolist() == [[6, 7], [18, 19], [0, 1]]
    assert unpack(replies[7].loose[0].columns) == {"key": ["4"]}
    assert [(turn.number, turn.over) for turn in replies[9:12]] == [(0, False)] * 2 + [(None, True)]
    assert type(replies[-1].error()).__name__ == "AccessError"


def test_the_specification_names_every_message_and_field():
    sections = (Path(__file__).parents[2] / "docs/protocol.md").read_text().split("\n#")
    for kind in (*m.Request.__args__, *m.Reply.__args__, m.Recipe, m.Member, m.Block):
        (text,) = (text for text in sections if text.startswith(f"## {kind.__name__}\n"))
        assert [name for name in kind.__dataclass_fields__ if f"`{name}`" not in text] == []
