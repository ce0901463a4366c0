"""Kills workers, clients and the daemon at random, and checks every batch and every footprint."""

import argparse
import contextlib
import json
import logging
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from soak.client import EPOCHS, VARIANTS, loader_for
from support.daemon import Daemon, digest, eventually, footprint, is_running
from support.data import datum, picture, write_datums, write_folder, write_values

BLOWS = {"kill worker": 8, "stop worker": 2, "kill client": 6, "stop client": 4}
SILENT_S = 90.0  # a client that gets no batch for this long hangs
# How far a process's usual footprint may rise between the second quarter of its life and the last.
SLACK = {"threads": 4, "descriptors": 64, "mappings": 64, "bytes": 16 << 20}
CLIENT_SLACK = {"threads": 1, "descriptors": 8, "mappings": 24, "bytes": 16 << 20}


class Fault(Exception):
    pass


def write_data(folder):
    pixels = np.random.default_rng(0).integers(0, 256, (150, 3, 48, 48), np.uint8)
    values = [datum(picture(n, 64, 48).transpose(2, 0, 1), n, "jpeg") for n in range(70)]
    values[5], values[40] = values[5][:300], b""
    return [
        f"raw={write_datums(folder / 'raw', pixels, range(150))}",
        f"photos={write_folder(folder / 'photos', 100, size=(160, 120))}",
        f"flawed={write_values(folder / 'flawed', values)}",
    ]


class Soak:
    def __init__(self, daemon, folder, options):
        self.daemon, self.folder, self.options = daemon, folder, options
        self.chance = random.Random(options.seed)
        self.counts = np.memmap(folder / "counts", np.int64, "w+", shape=options.clients)
        self.clients, self.stopped, self.progress = {}, {}, {}
        self.workers = set()
        self.blows = Counter()
        self.samples = defaultdict(list)  # for each (role, pid)

    def record_unbroken_run(self):
        expected = []
        for variant in range(VARIANTS):
            # On both transports, since the first frame makes ZeroMQ start threads that stay.
            endpoint = self.daemon.endpoint if variant % 2 else self.daemon.tcp
            with loader_for(variant, endpoint) as loader:
                expected.append([[*map(digest, loader)] for _ in range(EPOCHS)])
        if self.options.sabotage:
            expected[0][1][1] = expected[0][1][0]
        (self.folder / "expected.json").write_text(json.dumps(expected))

    def start_client(self, number):
        endpoint = self.daemon.endpoint if number % 3 else self.daemon.tcp
        script = Path(__file__).with_name("client.py")
        self.clients[number] = subprocess.Popen(
            [sys.executable, script, str(number), self.folder, endpoint],
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        )
        self.progress[number] = self.counts[number], time.monotonic()

    def run(self):
        """The daemon is spared for the middle half, so that a leak has time to show."""
        for number in range(self.options.clients):
            self.start_client(number)
        self.wait_for_all()
        began, seconds = time.monotonic(), self.options.seconds
        while (part := (time.monotonic() - began) / seconds) < 1:
            is_due = part > 0.1 and self.blows["kill daemon"] < 1 + (part > 0.85)
            if not 0.25 < part < 0.75 and (is_due or self.chance.random() < 0.03):
                self.blows["kill daemon"] += 1
                self.daemon.kill()
                self.daemon.start()
            else:
                self.strike()
            time.sleep(self.chance.uniform(0.2, 1.5))
            self.check()
            self.sample()
        self.wait_for_all()

    def strike(self):
        (blow,) = self.chance.choices(list(BLOWS), list(BLOWS.values()))
        # The first quarter of the clients are never killed, so that their leaks show too.
        number = self.chance.randrange(self.options.clients // 4, self.options.clients)
        pause_s, pick = self.chance.uniform(0.5, 8), self.chance.random()
        if blow == "kill client":
            self.clients[number].kill()
            self.clients[number].wait(20)
            self.start_client(number)
        elif blow == "stop client":
            self.clients[number].send_signal(signal.SIGSTOP)
            self.stopped[number] = time.monotonic() + pause_s
        elif workers := self.daemon.workers():
            sent = signal.SIGKILL if blow == "kill worker" else signal.SIGSTOP
            with contextlib.suppress(ProcessLookupError):
                os.kill(workers[int(pick * len(workers))], sent)
        self.blows[blow] += 1

    def check(self):
        now = time.monotonic()
        if self.daemon.process.poll() is not None:
            raise Fault(f"the daemon ended by itself:\n{self.daemon.log[-3000:]}")
        for number, client in self.clients.items():
            if client.poll() is not None:
                raise Fault(f"client {number} ended with status {client.returncode}")
            if self.stopped.get(number, now) < now:
                del self.stopped[number]
                client.send_signal(signal.SIGCONT)
            count, since = self.progress[number]
            if self.counts[number] > count:
                self.progress[number] = self.counts[number], now
            elif now - since > SILENT_S:
                raise Fault(f"client {number} has had no batch for {SILENT_S:g} s")

    def wait_for_all(self):
        before = self.counts.copy()
        while not (self.counts > before).all():
            self.check()
            time.sleep(0.1)

    def sample(self):
        status = self.daemon.status()
        workers, used = status["workers"]["pids"], status["memory"]
        budget = used.pop("budget")
        if sum(used.values()) > budget or used.get("shared", 0) > budget // 8:
            raise Fault(f"the daemon uses {used} of a budget of {budget:,}")
        self.workers.update(workers)
        processes = [("daemon", self.daemon.process.pid), *(("worker", pid) for pid in workers)]
        for role, pid in [*processes, *(("client", each.pid) for each in self.clients.values())]:
            with contextlib.suppress(OSError, TypeError):  # it has just been killed
                self.samples[role, pid].append(_without_shared_batches(pid))

    def end_clients(self):
        for client in self.clients.values():
            client.kill()
            client.wait(20)

    def check_flat(self):
        for role in ("daemon", "worker", "client"):
            lives = [life for (own, _), life in self.samples.items() if own == role]
            for life in sorted((life for life in lives if len(life) >= 12), key=len):
                quarter = len(life) // 4
                early, late = _usual(life[quarter : 2 * quarter]), _usual(life[-quarter:])
                trend = ", ".join(f"{name} {early[name]:,} -> {late[name]:,}" for name in SLACK)
                slack = CLIENT_SLACK if role == "client" else SLACK
                if any(late[name] > early[name] + slack[name] for name in slack):
                    raise Fault(f"a {role} grew: {trend}")
                if life is max(lives, key=len):
                    print(f"longest-lived {role} ({len(life)} samples): {trend}")

    def check_idle(self, fresh):
        """With its clients gone, the daemon holds no more than it did after the unbroken run."""

        def excess():
            status, now = self.daemon.status(), footprint(self.daemon.process.pid)
            left = {use: status["memory"].get(use) for use in ("slots", "shared")}
            left["clients"] = len(status["clients"])
            left |= {name: max(now[name] - fresh[name] - 4, 0) for name in SLACK if name != "bytes"}
            return {name: amount for name, amount in left.items() if amount}

        with contextlib.suppress(AssertionError):
            eventually(lambda: not excess())
        if left := excess():
            kinds = dict(_descriptors(self.daemon.process.pid))
            raise Fault(f"the daemon kept {left} after its clients had gone. It has {kinds}")

    def check_nothing_left(self):
        self.daemon.process.terminate()
        self.daemon.process.wait(20)
        left = [f"worker {pid}" for pid in self.workers if is_running(pid)]
        left += [str(file) for file in self.daemon.folder.iterdir() if file.name != "log"]
        if left:
            raise Fault(f"left behind: {', '.join(left)}")


def _without_shared_batches(pid):
    """Batches kept for a twin are a cache: it fills up to its budget, and empties at the end."""
    sample = footprint(pid)
    sample["mappings"] -= Path(f"/proc/{pid}/maps").read_text().count("dataserver-shared")
    sample["descriptors"] -= _descriptors(pid)["/memfd:dataserver-shared"]
    return sample


def _descriptors(pid):
    kinds = Counter()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            kinds[re.sub(r":\[\d+\]| \(deleted\)", "", os.readlink(descriptor))] += 1
    return kinds


def _usual(samples):
    return {name: statistics.median_low(sample[name] for sample in samples) for name in SLACK}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--sabotage", action="store_true", help="expect one wrong batch, and fail")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the clients are ended too
    with tempfile.TemporaryDirectory(prefix="soak-") as name:
        folder = Path(name)
        os.environ.update(DATASERVER_CACHE_DIR=f"{name}/cache", DATASERVER_RUNTIME_DIR=name)
        with Daemon(*write_data(folder), "--workers=3", "--memory=512MB", tcp=True) as daemon:
            soak = Soak(daemon, folder, options)
            try:
                soak.record_unbroken_run()
                fresh = footprint(daemon.process.pid)
                soak.run()
                soak.end_clients()
                soak.check_flat()
                soak.check_idle(fresh)
                soak.check_nothing_left()
            except Fault as fault:
                sys.exit(f"FAILED: {fault}")
            finally:
                soak.end_clients()
                print(f"{soak.counts.sum():,} batches checked by {options.clients} clients")
                print(", ".join(f"{blow}: {count}" for blow, count in sorted(soak.blows.items())))
    print("passed: no wrong batch, no hang, no growth, nothing left behind")


if __name__ == "__main__":
    main()
