"""Release 645cda8's client against today's daemon, and today's client against its daemon."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.daemon import Daemon
from support.data import write_folder
from support.scripts import run_script

CHECKOUT = Path(__file__).parents[2]
RELEASE = "645cda8"
TRAINER = """
import hashlib, json, sys
import numpy as np
import dataserver_client
from dataserver_client import Clustered, DataServerError, Loader, transforms as T

CROPS = [T.RandomResizedCrop(8), T.RandomHorizontalFlip()]
CASES = {
    "images": ("pictures", {"shuffle": True, "transforms": [*CROPS, T.Normalize()]}),
    "views": ("pictures", {"batch_size": 4, "transforms": [T.Views(CROPS, CROPS)]}),
    "text": ("pictures", {"batch_size": 5, "fields": ("key", "label", "record")}),
    "ranks": ("scan", {"batch_size": 4, "rank": 1, "world_size": 3, "last": "pad"}),
    "clustered": ("scan", {"batches": Clustered(count=3)}),
    "queue": ("scan", {"batch_size": 8, "queue": sys.argv[2]}),
    "unequal sizes": ("pictures", {"batch_size": 8}),
    "unknown": ("absent", {}),
}

def plain(value):
    if isinstance(value, np.ndarray):
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    return list(map(plain, value)) if isinstance(value, list | tuple) else value

def outcome(name, options):
    try:
        with Loader(name, server=sys.argv[1], timeout=60, **options) as loader:
            return plain(list(loader))
    except DataServerError as error:
        return type(error).__name__

print(json.dumps([dataserver_client.__file__, {k: outcome(*case) for k, case in CASES.items()}]))
"""


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    """Where each side's source is. The release runs without its extension."""
    folder = tmp_path_factory.mktemp("release")
    command = ["git", "-C", CHECKOUT, "archive", RELEASE, "client", "dataserver"]
    archive = subprocess.run(command, capture_output=True, timeout=60)
    if archive.returncode:
        pytest.skip(f"this checkout lacks commit {RELEASE}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True, timeout=60)
    return {"released": folder, "today": CHECKOUT}


def environment(tree):
    return {"PYTHONPATH": os.pathsep.join(map(str, (tree, tree / "client")))}


def test_any_client_gets_the_same_batches_from_any_daemon(trees, tmp_path):
    write_folder(tmp_path / "pictures", 8)
    numbers = np.arange(50 * 18).reshape(50, 18) ** 2 % 251
    np.savez(tmp_path / "scan.npz", data=numbers, position=numbers[:, :2] / 4)
    datasets = [f"pictures={tmp_path}/pictures", f"scan={tmp_path}/scan.npz", "--workers=1"]
    command, found = [sys.executable, "-P", "-m", "dataserver"], {}
    for server, clients in (("released", ("released", "today")), ("today", ("released",))):
        with Daemon(*datasets, tcp=True, command=command, env=environment(trees[server])) as daemon:
            for client in clients:
                for endpoint in (daemon.endpoint, daemon.tcp):
                    arguments = (TRAINER, endpoint, f"queue-{len(found)}")
                    output = run_script(tmp_path, *arguments, **environment(trees[client]))
                    file, found[server, client, endpoint[:3]] = json.loads(output)
                    assert Path(file).is_relative_to(trees[client])
    expected = found["released", "released", "ipc"]
    errors = {name for name, outcome in expected.items() if isinstance(outcome, str)}
    assert errors == {"unequal sizes", "unknown"}
    assert found == dict.fromkeys(found, expected)


DETECTOR = """
import sys
from dataserver_client import Loader, transforms as T

steps = [T.RandomHorizontalFlip(1)]
with Loader("objects", 2, server=sys.argv[1], transforms=steps, timeout=60) as loader:
    batch = next(iter(loader))
print(batch.boxes[0].tolist(), batch.mask.shape, batch.mask.dtype)
"""


def test_the_release_s_client_takes_kinds_that_it_does_not_know(trees, tmp_path):
    pixels, boxes = np.zeros((2, 8, 10), np.uint8), np.tile([1, 2, 3, 4], (2, 1, 1))
    np.savez(tmp_path / "objects.npz", image=pixels, mask=pixels, boxes=boxes)
    kinds = '{ image = "image", mask = "class_mask", boxes = "boxes" }'
    (tmp_path / "c.toml").write_text(f'[datasets.objects]\npath = "objects.npz"\nkinds = {kinds}')
    with Daemon(tmp_path / "c.toml", "--workers=1") as daemon:
        output = run_script(tmp_path, DETECTOR, daemon.endpoint, **environment(trees["released"]))
    assert output.strip() == "[[7.0, 2.0, 9.0, 4.0]] (2, 8, 10) int64"
