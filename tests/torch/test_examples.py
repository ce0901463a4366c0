"""The examples, killed and resumed."""

import os
import re
import runpy

import numpy as np
import pytest

from support.data import write_datums, write_folder
from support.launching import EXAMPLES, torchrun

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def digits(tmp_path):
    """MNIST if it is at hand, or else noisy patterns; and how many are held out."""
    if real := os.environ.get("DATASERVER_TEST_DATA"):
        return os.path.abspath(f"{real}/leveldb/mnist-test-leveldb"), 2000
    draws = np.random.default_rng(0)
    patterns = np.kron(draws.integers(0, 2, (10, 4, 4)), np.full((7, 7), 180))
    labels = draws.integers(0, 10, 5000)
    images = (patterns[labels] + draws.integers(0, 70, (5000, 28, 28))).astype(np.uint8)
    write_datums(tmp_path / "digits", images[:, None], labels.tolist())
    return tmp_path / "digits", 1000


def test_mnist_ends_the_same_after_a_kill(tmp_path, digits):
    path, held_out = digits
    example = (tmp_path, 2, EXAMPLES / "mnist_ddp.py", path)
    unbroken = torchrun(*example, "--checkpoint=unbroken.pt")
    torchrun(*example, kill_at="saved step 100 ")
    resumed = torchrun(*example)
    print(unbroken, resumed)
    assert re.search("resuming after step 1[05]0", resumed)
    assert re.findall(r"weights \w+", resumed) == [re.search(r"weights \w+", unbroken)[0]]
    assert float(re.search(rf"accuracy (\S+) on {held_out} ", resumed)[1]) > 0.96


@pytest.mark.parametrize(
    ("options", "steps"),
    [([], 5), (["--limit-train-batches=4"], 4), (["--reload"], 5)],
    ids=["plain", "limited", "reloaded"],
)
@pytest.mark.usefixtures("running_daemon")
def test_lightning_resumes_from_its_checkpoints(tmp_path, capsys, options, steps):
    pytest.importorskip("lightning")
    folder = write_folder(tmp_path / "pictures", 19, 3)
    main = runpy.run_path(str(EXAMPLES / "lightning_folder.py"))["main"]

    def run(checkpoints, *more):
        kept = f"--checkpoints={tmp_path / checkpoints}"
        main([str(folder), "--batch-size=4", "--save-every=1", kept, *options, *more])
        return re.search(r"weights .*", capsys.readouterr().out)[0]

    unbroken = run("first")
    assert unbroken.endswith(f"after {3 * steps} steps")
    for name in ("step=1", f"step={steps}", f"step={steps + 2}", "epoch=0", "epoch=1"):
        assert run(name, f"--resume={tmp_path}/first/{name}.ckpt") == unbroken, name
