"""Fair shares, quick refusals, and cramped machines."""

import contextlib
import io
import shutil
import struct
import subprocess
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from dataserver_client import BadRecordError, LimitError
from dataserver_client import transforms as T
from dataserver_client.connection.control import ControlClient
from dataserver_client.protocol.messages import MAX_REQUEST_BYTES, MAX_ROWS, Join, Open, Want
from support.daemon import COMMAND, Daemon, digest, digests, eventually
from support.data import write_datums
from support.faults import RAW, FaultyDaemon, trainer

SLOW = "import time\ndef step(image):\n    time.sleep(0.001)\n    return image\n"


@pytest.fixture
def as_user(monkeypatch):
    """A daemon tells remote users apart by their address, and loopback has many."""
    monkeypatch.setattr("dataserver_client.connection.endpoints.resolve", str)
    return lambda daemon, user: daemon.tcp.replace("//", f"//127.0.0.{user}:0;")


def test_workers_are_shared_between_users_and_then_their_loaders(stock, tmp_path, as_user):
    (tmp_path / "slow.py").write_text(SLOW)
    step = '{name="Python", fn="slow:step", input="numpy"}'
    config = f'[datasets.slow]\npath="{stock.raw}"\ntransforms=[{step}]'
    users, sizes = [2, 3, 3, 3], [8, 4, 8, 32]
    counts, done = np.zeros(4, int), threading.Event()

    def train(number):
        server = as_user(daemon, users[number])
        options = {"seed": number, "prefetch": 16, "shuffle": True, "color": "bgr"}
        with daemon.loader("slow", sizes[number], server=server, **options) as loader:
            while not done.is_set():
                for batch in loader:
                    counts[number] += len(batch.label)

    with (
        FaultyDaemon(tmp_path, "--workers=1", config=config, tcp=True) as daemon,
        ThreadPoolExecutor(4) as pool,
    ):
        trainers = pool.map(train, range(4))
        try:
            eventually(lambda: counts.min() >= 128, 40)
            before = counts.copy()
            eventually(lambda: (counts - before).sum() >= 2400, 40)
            shares = (counts - before) / (counts - before).sum()
        finally:
            done.set()
        list(trainers)
    np.testing.assert_allclose(shares, [1 / 2, 1 / 6, 1 / 6, 1 / 6], atol=0.07)


def test_memory_is_shared_even_with_a_user_who_stands_still(stock, as_user):
    options = {**RAW, "batch_size": 32, "prefetch": 64}  # 25 MB on order for each

    def held():
        return [client["memory"] for client in daemon.status()["clients"]]

    with (
        Daemon(*stock.served, "--memory=16MB", "--workers=1", tcp=True) as daemon,
        contextlib.ExitStack() as stack,
    ):
        expected = digests(daemon.loader("raw", **RAW | {"batch_size": 32}), 30)
        eventually(lambda: not held())
        loaders = [
            stack.enter_context(
                daemon.loader("raw", server=as_user(daemon, user), **options, seed=n)
            )
            for n, user in ((1, 3), (2, 3), (0, 2))
        ]
        for loader in loaders[:2]:
            list(loader)
        eventually(lambda: daemon.status()["idle_s"] > 0.2)
        assert sum(held()) > 8e6
        assert [digest(batch) for _ in range(30) for batch in loaders[2]] == expected
        first, second, late = held()
        assert late > 3e6 and max(first, second) < 4.5e6 and first + second + late <= 16e6


def bomb():
    """A small PNG that claims 400 million pixels."""
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "png")
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + file.getvalue()[24:29]
    return (
        file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]
    )


def test_each_limit_is_refused_with_its_numbers(stock, tmp_path):
    photos = shutil.copytree(stock.photos, tmp_path / "photos")
    (photos / "class_001/zz.png").write_bytes(bomb())
    config = 'max_clients=2\nmax_batch_bytes="100kB"\nmax_record_bytes="10kB"'
    served = f"raw={stock.raw}", f"photos={photos}"
    with FaultyDaemon(tmp_path, *served, config=config, tcp=True) as daemon:
        eventually(lambda: {x["state"] for x in daemon.status()["datasets"].values()} == {"ready"})
        for name, options, error, numbers in [
            ("raw", {}, LimitError, r"record 0 .*12\.4 kB.*10 kB.*max_record_bytes"),
            ("photos", {"transforms": T.Resize((99, 99))}, LimitError, r"235 kB.*100 kB"),
            ("photos", {"records": [96]}, BadRecordError, r"20000x20000.*268,435,456 pixels"),
            ("photos", {"queue": "q" * 1001}, LimitError, r"1,001.*1,000"),
        ]:
            with pytest.raises(error, match=numbers):
                digests(daemon.loader(name, **{"batch_size": 8, **options}))
            eventually(lambda: not daemon.status()["clients"])
        with contextlib.closing(ControlClient(daemon.tcp, 20)) as line:
            for request in (Open("x" * MAX_REQUEST_BYTES), Join("x" * MAX_REQUEST_BYTES, "")):
                with pytest.raises(LimitError, match=r"request takes 67\.1 MB.*limit is 67\.1 MB"):
                    line.ask(request)
            rows = np.zeros(MAX_ROWS + 1, np.int64)
            line.ask(Open("raw"))
            with pytest.raises(LimitError, match=r"1,048,577.*1,048,576"):
                line.ask(Want(1, rows, rows, 0))
        eventually(lambda: not daemon.status()["clients"])
        with daemon.loader("raw") as first, daemon.loader("raw") as second:
            assert len(first) == len(second)
            with pytest.raises(LimitError, match=r"2 clients.*max_clients"):
                len(daemon.loader("raw"))


def test_a_huge_record_gets_its_turn_among_small_ones(tmp_path):
    images = [np.full((1, side, side), side % 251, np.uint8) for side in [200] * 63 + [1600]]
    path = write_datums(tmp_path / "uneven", images, range(64))
    done = threading.Event()

    def crowd():
        with daemon.loader("x", 9, records=range(63), prefetch=32) as loader:
            while not done.is_set():
                list(loader)

    with (
        Daemon(f"x={path}", "--memory=32MB", "--workers=1") as daemon,
        ThreadPoolExecutor() as pool,
    ):
        crowding = pool.submit(crowd)
        try:
            eventually(lambda: daemon.status()["totals"].get("batches"))
            with daemon.loader("x", records=[63], prefetch=1) as loader:
                np.testing.assert_array_equal(next(iter(loader)).image[0], images[63])
        finally:
            done.set()
        crowding.result()


def test_a_dev_shm_of_64_mb_is_enough(stock, faulty):
    mount = ["unshare", "-rm", "sh", "-ec", 'mount -t tmpfs -o size=64m x /dev/shm; exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], timeout=20).returncode:
        pytest.skip("this machine allows no mount namespace")
    options = {**RAW, "batch_size": 32, "transforms": T.Resize((512, 512))}
    with (
        Daemon(*stock.served, command=[*mount, *COMMAND]) as daemon,
        daemon.loader("raw", **options) as loader,
    ):
        assert [*map(digest, loader)] == digests(faulty.loader("raw", **options))
        assert daemon.status()["memory"]["slots"] > 64 << 20


def test_256_descriptors_serve_32_clients_and_refuse_too_many(stock, unbroken):
    script = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    loaders = [Loader("raw", server=sys.argv[1], prefetch=16, **RAW) for _ in range(8)]
    for loader in loaders:
        print(*(digest(batch) for _ in range(2) for batch in loader))
    input()
    """
    limited = ["sh", "-ec", 'ulimit -n 256; exec "$@"', "-", *COMMAND]
    with (
        Daemon(*stock.served, "--workers=2", command=limited) as daemon,
        contextlib.ExitStack() as stack,
    ):
        for process in [stack.enter_context(trainer(script, daemon.endpoint)) for _ in range(4)]:
            for _ in range(8):
                assert process.stdout.readline().split() == unbroken.raw
        assert len(daemon.status()["clients"]) == 32
        with pytest.raises(LimitError, match=r"256 file descriptors.*ulimit -n"):
            for seed in range(100):
                next(iter(stack.enter_context(daemon.loader("raw", seed=seed, **RAW))))
        assert seed > 16
        assert not daemon.status()["workers"]["replaced"]
