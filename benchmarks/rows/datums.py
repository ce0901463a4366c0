"""Caffe's records: large and small, raw and encoded, through shared memory and over TCP."""

import itertools
import multiprocessing
import os

import lmdb
import numpy as np
import zmq

from benchmarks import peers
from benchmarks.daemon import CAFFE_RECIPE, Daemon
from benchmarks.data import Data, Datum, key
from benchmarks.harness import Row, Trial
from benchmarks.timing import BATCH, endless, rate

_SMALL_BATCH = 256
_IN_FLIGHT = 4


def cropped(seconds, path):
    with Daemon(path=path) as daemon, daemon.loader(**CAFFE_RECIPE) as loader:
        delivered = rate(endless(loader), seconds)
        stages = loader.stats()["stages"]
    return {"rate": delivered, **{name: stage["rate"] for name, stage in stages.items()}}


def from_net(seconds, nets, database):
    """`database` is in the net."""
    with Daemon(path=os.path.join(nets, "mean.prototxt")) as daemon, daemon.loader() as loader:
        return {"rate": rate(endless(loader), seconds)}


def small(seconds, path):
    with Daemon(path=path) as daemon, daemon.loader(_SMALL_BATCH, shuffle=True) as loader:
        return {"rate": rate(loader, seconds)}


class _Digits:
    def __init__(self, path):
        self._database = lmdb.open(path, readonly=True, lock=False, readahead=False)
        self._transaction = None

    def __len__(self):
        return self._database.stat()["entries"]

    def __getitem__(self, record):
        self._transaction = self._transaction or self._database.begin()
        datum = Datum.FromString(self._transaction.get(key(record)))
        return np.frombuffer(datum.data, np.uint8).reshape(1, 28, 28), datum.label


def small_torch(seconds, path):
    return peers.torch_rate(_Digits(path), seconds, _SMALL_BATCH)


def over_tcp(seconds, path):
    """The stored pixels as they are, so that there is little to do but read and send."""
    with Daemon(path=path, tcp=True) as daemon, daemon.loader(color="bgr") as loader:
        return {"rate": rate(endless(loader), seconds)}


def _send(endpoints):
    socket = zmq.Context().socket(zmq.PUSH)
    socket.sndhwm = _IN_FLIGHT
    socket.bind("tcp://127.0.0.1:0")
    endpoints.put(socket.last_endpoint)
    for body in itertools.cycle(np.ones((_IN_FLIGHT, BATCH, 3 * 256 * 256), np.uint8)):
        socket.send_multipart([bytes(200), body], copy=False)


def bare_zmq(seconds):
    processes = multiprocessing.get_context("fork")
    endpoints = processes.SimpleQueue()
    processes.Process(target=_send, args=(endpoints,), daemon=True).start()
    socket = zmq.Context().socket(zmq.PULL)
    socket.rcvhwm = _IN_FLIGHT
    socket.connect(endpoints.get())
    bodies = (socket.recv_multipart(copy=False)[1] for _ in itertools.count())
    batches = ([np.frombuffer(body, np.uint8).reshape(BATCH, -1)] for body in bodies)
    return {"rate": rate(batches, seconds)}


def _caffe(net, layers):
    label = "one Caffe Data layer" if layers == 1 else "two Caffe Data layers"
    arguments = {"nets": Data.nets, "net": net, "layers": layers, "database": Data.raw_256}
    return Trial(label, peers.caffe, "caffe", **arguments)["rate"]


_raw = Trial("dataserver on raw", cropped, path=Data.raw_256)
_jpeg = Trial("dataserver on JPEG", cropped, path=Data.jpeg_256)
_net = Trial("dataserver", from_net, nets=Data.nets, database=Data.raw_256)
_CROP = "3x256x256 Datums, crop 227 and mirror"
_UINT8, _FLOAT = f"{_CROP}, uint8 (Caffe has only float)", f"{_CROP}, float less a mean image"
_RECORDS = "records/s"

ROWS = [
    Row("raw-crop", _UINT8, _RECORDS, _raw["rate"], _caffe("plain", 1), at_least=3),
    Row("raw-crop-two", _UINT8, _RECORDS, _raw["rate"], _caffe("plain", 2)),
    Row("float-mean", _FLOAT, _RECORDS, _net["rate"], _caffe("mean", 1), at_least=1.5),
    Row("float-mean-two", _FLOAT, _RECORDS, _net["rate"], _caffe("mean", 2)),
    *(
        Row(f"stage-{stage}", f"{_CROP}: {stage} alone", _RECORDS, _raw[stage], _jpeg[stage])
        for stage in ("read", "decode", "transform", "send")
    ),
    Row("stage-all", f"{_CROP}: delivered", _RECORDS, _raw["rate"], _jpeg["rate"]),
    Row(
        "small",
        "28x28 Datums, shuffled, batch 256, first epoch",
        _RECORDS,
        Trial("dataserver", small, path=Data.digits)["rate"],
        Trial("DataLoader", small_torch, "torchvision", path=Data.digits)["rate"],
        at_least=5,
    ),
    Row(
        "tcp",
        "Batches of 64 raw 3x256x256 Datums over loopback TCP",
        _RECORDS,
        Trial("dataserver", over_tcp, path=Data.raw_256)["rate"],
        Trial("bare pyzmq", bare_zmq)["rate"],
        at_least=0.8,
    ),
]
