"""A new step is one file in dataserver/ops and a description. Real loaders then serve it."""

import os
import shutil
import textwrap
from pathlib import Path

import pytest

import dataserver
import dataserver_client
from support.scripts import run_script

HERE = Path(__file__).parent
DESCRIPTIONS = """

@dataclass(frozen=True)
class Invert(Transform):
    p: float = 1.0


@dataclass(frozen=True)
class RandomCorner(Transform):
    side: int
"""
START = """
import os
from pathlib import Path

import numpy as np
from PIL import Image

from dataserver_client import DatasetSpec, Loader, transforms as T
from dataserver_client.common.hashing import DRAWS, uniforms

images = np.random.default_rng(0).integers(0, 256, (24, 10, 12, 3), np.uint8)
masks = images[..., :1] % 7
for name, column in ("images", images), ("masks", masks[..., 0]):
    Path(name).mkdir()
    for number, pixels in enumerate(column):
        Image.fromarray(pixels).save(f"{name}/{number:02}.png")
pairs = DatasetSpec(
    zip={"image": DatasetSpec("images"), "mask": DatasetSpec("masks", kinds={"image": "mask"})}
)


def loader(transforms, **settings):
    return Loader(pairs, 8, transforms=transforms, seed=3, layout="NHWC", workers=1, **settings)


def draws(count, place, epoch):
    return uniforms(np.arange(24) + 24 * epoch, count, 3, DRAWS, place)


def corners(column, place, epoch):
    chosen = (draws(2, place, epoch) < 0.5) * [8, 6]
    assert len(np.unique(chosen, axis=0)) == 4
    return np.array([x[top : top + 4, left : left + 4] for x, (left, top) in zip(column, chosen)])


def epoch_of(loader, read=np.array):
    batches = [(read(batch.image), read(batch.mask)) for batch in loader]
    return map(np.concatenate, zip(*batches))


def rows_inverted():
    return len(Path(os.environ["INVERT_LOG"]).read_text())
"""


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """A copy of both packages with two more files, two more descriptions, and no other change."""
    root = tmp_path_factory.mktemp("packages")
    for package in dataserver, dataserver_client:
        shutil.copytree(package.__path__[0], root / package.__name__)
    for name in "invert.py", "corner.py":
        shutil.copy(HERE / "new_ops" / name, root / "dataserver" / "ops")
    with (root / "dataserver_client" / "transforms" / "__init__.py").open("a") as file:
        file.write("from dataclasses import dataclass\n" + DESCRIPTIONS)
    return root


@pytest.fixture
def check(extended, tmp_path):
    def run(source):
        path = os.pathsep.join(map(str, (extended, HERE.parent)))
        source = START + textwrap.dedent(source)
        run_script(tmp_path, source, PYTHONPATH=path, INVERT_LOG=str(tmp_path / "log"))

    return run


def test_each_op_draws_by_its_place_and_masks_follow_only_the_geometric_one(check):
    check(
        """
        with loader([T.RandomCorner(4), T.RandomVerticalFlip(1), T.Invert(0.5)]) as batches:
            for epoch in range(2):
                image, mask = epoch_of(batches)
                expected = corners(images, 0, epoch)[:, ::-1]
                chosen = draws(1, 2, epoch)[:, 0] < 0.5
                assert 0 < chosen.sum() < 24
                expected[chosen] = 255 - expected[chosen]
                assert np.array_equal(image, expected)
                assert np.array_equal(mask, corners(masks, 0, epoch)[:, ::-1])
        """
    )


def test_an_op_that_is_not_random_is_cached_and_the_random_one_after_it_is_not(check):
    check(
        """
        with loader([T.Invert(), T.RandomCorner(4)], pixel_cache=64 << 20) as batches:
            counts = []
            for epoch in range(8):
                image, mask = epoch_of(batches)
                assert np.array_equal(image, corners(255 - images, 1, epoch))
                assert np.array_equal(mask, corners(masks, 1, epoch))
                counts.append(rows_inverted())
        assert counts[0] >= 24 and counts[-1] == counts[-3], counts
        """
    )


def test_a_closing_normalize_still_runs_on_the_device(check):
    check(
        """
        import dataserver_client.device
        from support.simulated_device import SimulatedDevice

        gpu, lookups = SimulatedDevice(), []
        look_up = gpu.look_up
        gpu.look_up = lambda *arguments: lookups.append(look_up(*arguments))
        dataserver_client.device.open_device = lambda name, output: gpu
        steps = [T.RandomCorner(4), T.Invert(0.5), T.Normalize(0.4, 0.2)]
        with loader(steps) as host, loader(steps, device="cuda", output="cupy") as device:
            for ours, theirs in zip(epoch_of(device, lambda x: x.get()), epoch_of(host)):
                np.testing.assert_array_equal(ours, theirs, strict=True)
        assert len(lookups) >= 3
        gpu.shut_down()
        """
    )
