"""What keys cost: CPU seconds for each GB of batches, in the daemon and in the trainer.

    python benchmarks/encryption.py

Linux only. It counts CPU time, which other work on the machine disturbs less than it does rates.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from dataserver_client import Loader
from dataserver_client.connection.control import ask
from dataserver_client.protocol.messages import Status

COMMAND = [sys.executable, "-m", "dataserver"]
IMAGES = np.random.default_rng(0).integers(0, 256, (1024, 3, 224, 224), np.uint8)
EPOCHS, ROUNDS = 3, 3


def cpu_s(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def cost(endpoint):
    """Of the daemon's own process, without its workers, and of this one."""
    pid, gigabytes = ask(endpoint, Status()).status["pid"], EPOCHS * IMAGES.nbytes / 1e9
    with Loader("images", server=endpoint, batch_size=64) as loader:
        sum(1 for _ in loader)
        rounds = []
        for _ in range(ROUNDS):
            before = cpu_s(pid), time.process_time()
            sum(1 for _ in range(EPOCHS) for _ in loader)
            rounds.append((cpu_s(pid) - before[0], time.process_time() - before[1]))
    return [statistics.median(side) / gigabytes for side in zip(*rounds, strict=True)]


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"DATASERVER_KEY": f"{folder}/key", "DATASERVER_RUNTIME_DIR": folder}
        np.save(f"{folder}/images.npy", IMAGES)
        key = subprocess.run([*COMMAND, "keys"], capture_output=True, text=True).stdout.strip()
        serve = [*COMMAND, "serve", f"images={folder}/images.npy", "--detach"]
        serve += [f"--log-file={folder}/log", "--listen=local", "--listen=tcp://127.0.0.1:0"]
        for name, options, number in (
            ("local socket", [], 0),
            ("plain TCP", [], 1),
            ("TCP with keys", [f"--allow=me={key}"], 1),
        ):
            subprocess.run([*serve, *options], check=True, capture_output=True)
            try:
                endpoint = ask(f"ipc://{folder}/server.sock", Status()).status["endpoints"][number]
                daemon, trainer = cost(endpoint)
            finally:
                subprocess.run([*COMMAND, "stop"], check=True, capture_output=True)
            print(f"{name:14} daemon {daemon:.2f}  trainer {trainer:.2f}  CPU s/GB")


if __name__ == "__main__":
    main()
