"""Runs each guide as it is printed: its named files, and then its shell commands."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import manual
from support.data import write_folder
from support.object_server import ObjectServer, isolate
from support.shards import write_shards

pytestmark = pytest.mark.timeout(600)

# The sizes of a real run are cut down to these.
SIZES = {"EPOCHS": 2, "BATCH_SIZE": 2, "STEPS": 12, "SAVE_EVERY": 1, "CONTEXT": 64, "SIDE": 64}
# Each guide must print what its patterns match.
PRINTS = {
    "imagenet": [r"epoch 1: accuracy \d"],
    "from-torch": ["route: built-in", "position: 2"],
    "from-timm": ["saved step 12 "],
    "from-hugging-face": [r"\[2, 3, 224, 224\]\) \w", "2 of 3 batches were left"],
    "from-dali": [r"float16 torch.Size\(\[2, 3, 224, 224\]\) torch.Size\(\[2\]\)"],
    "detection": [r"epoch 1: loss \d", "Average Precision", r"int64 torch.Size\(\[2, 512, 512\]\)"],
    "audio-video": [r"\[2, 1, 16000\]", r"\[2, 3, 16, 224, 224\]"],
    "image-text": [r"224\]\) torch.Size\(\[2, 77\]\)", "replaced: 0"],
    "language-model": ["saved step 12 "],
    "several-gpus": ["saved step 6 "],
    "slow": ["is the bottleneck", "RandomResizedCrop.* runs as built-in", "delivered"],
    "shared-daemon": ["(?s)12 records.*12 records"],
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    manual.write_files(folder := tmp_path_factory.mktemp("data"))
    write_folder(folder / "imagenet/train", 12, 3)
    write_folder(folder / "imagenet/val", 2, 2)
    for kind, name in (("leftImg8bit", "leftImg8bit"), ("gtFine", "gtFine_labelIds")):
        (town := folder / "cityscapes" / kind / "train/town").mkdir(parents=True)
        for n in range(2):
            Image.new("L", (40, 30), n).save(town / f"town_{n:06}_{name}.png")
    scored = folder / "coco/annotations/instances_val2017.json"
    coco = json.loads(scored.read_text())
    coco["annotations"] = [{"iscrowd": 0, "area": 1} | x for x in coco["annotations"]]
    scored.write_text(json.dumps(coco))  # pycocotools needs those two keys.
    (folder / "openwebtext").mkdir()
    for split, count in (("train", 1500), ("val", 500)):
        tokens = np.random.default_rng(count).integers(50257, size=count, dtype="uint16")
        tokens.tofile(folder / f"openwebtext/{split}.bin")
    write_shards(folder / "buckets/data", [2, 1, 3, 2])
    return folder


@pytest.fixture
def environment(data, tmp_path):
    with ObjectServer(data / "buckets") as server, tempfile.TemporaryDirectory() as sockets:
        variables = {**os.environ, "DATASERVER_RUNTIME_DIR": sockets, "HF_HUB_OFFLINE": "1"}
        isolate(variables, tmp_path, server.url)
        variables["PATH"] = f"{Path(sys.executable).parent}:{variables['PATH']}"
        yield variables


def smaller(assignment):
    names = assignment[1].split(", ")
    values = map(SIZES.get, names, assignment[2].split(", "))
    return f"{assignment[1]} = {', '.join(map(str, values))}"


def run(name, data, folder, environment, kill_at=None):
    """Return what the guide printed. With `kill_at`, it is killed when it prints that."""
    page = (manual.GUIDES / f"{name}.md").read_text()
    page = re.sub(r'(?<=[ "])/data/', f"{data}/", page).replace("per-node 8", "per-node 2")
    page = re.sub(r"(?m)^([A-Z_, ]+) = ([\d, ]+)$", smaller, page)
    folder.mkdir(exist_ok=True)
    for title, text in re.findall(r'```\w+ title="(.*?)"\n(.*?)```', page, re.S):
        (folder / title).write_text(text)
    commands = "".join(re.findall(r"```sh\n(.*?)```", page, re.S))
    options = {"cwd": folder, "env": environment, "text": True, "start_new_session": True}
    printed = ""
    with subprocess.Popen(["bash", "-ec", commands], stdout=subprocess.PIPE, **options) as shell:
        try:
            for line in shell.stdout:
                printed += line
                if kill_at and kill_at in line:
                    return printed
            assert shell.wait(60) == 0 and not kill_at, printed
        finally:
            kill_tree(shell.pid)
    return printed


def kill_tree(pid):
    """torchrun starts its ranks in sessions of their own, so a signal to the group misses them."""
    try:
        tasks = list(Path(f"/proc/{pid}/task").glob("*/children"))
        children = [int(child) for task in tasks for child in task.read_text().split()]
        os.kill(pid, signal.SIGKILL)
    except OSError:
        return
    for child in children:
        kill_tree(child)


@pytest.mark.parametrize("name", sorted(page.stem for page in manual.GUIDES.glob("*.md")))
def test_a_guide_runs_and_resumes(name, data, tmp_path, environment):
    printed = run(name, data, tmp_path / "unbroken", environment)
    for pattern in PRINTS[name]:
        assert re.search(pattern, printed), printed
    if losses := re.findall("saved step .*", printed):
        run(name, data, tmp_path / "killed", environment, kill_at="saved step 2 ")
        resumed = re.findall("saved step .*", run(name, data, tmp_path / "killed", environment))
        assert 0 < len(resumed) < len(losses) and resumed == losses[-len(resumed) :]
