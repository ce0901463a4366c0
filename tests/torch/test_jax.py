"""output="jax". It runs in a process of its own, since JAX's threads do not survive a fork."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from dataserver_client import Loader, UsageError

_SCRIPT = """
import sys
import jax, numpy as np, pytest
from dataserver_client import Loader, UsageError, transforms as T

root = sys.argv[1]
def load(name, **settings):
    return Loader(f"{root}/{name}", 4, **{"output": "jax", **settings})

# Every batch is held while the slots are used again.
held = list(load("fits.npz", shuffle=True, prefetch=2))
for ours, theirs in zip(held, load("fits.npz", shuffle=True, output="numpy"), strict=True):
    assert all(isinstance(array, jax.Array) for array in ours)
    assert [str(x.dtype) for x in ours] == ["float32", "int32", "float32", "uint16"]
    for array, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(array, expected)

for field in ("large", "fine"):
    with pytest.raises(UsageError, match="jax_enable_x64"):
        next(iter(load("wide.npz", fields=(field,))))
with jax.enable_x64(True):
    batch = next(iter(load("wide.npz")))
    assert batch.large.tolist() == [2**40] * 4 and batch.fine.tolist() == [0.1] * 4

def images(dtype):
    steps = [T.CenterCrop(8), T.Normalize((0.5,) * 3, (0.25,) * 3, dtype=dtype)]
    return next(iter(load("images", transforms=steps))).image
narrow = images("bfloat16")
assert narrow.dtype == jax.numpy.bfloat16
assert (narrow == images("float32").astype(narrow.dtype)).all()

batch = next(iter(load("images", ragged="list", fields=("image", "key"))))
assert [x.shape[-1] for x in batch.image] == [8, 9, 10, 11] and isinstance(batch.key[0], str)
assert isinstance(batch.image[0], jax.Array) and "torch" not in sys.modules
"""


def test_batches_are_jax_arrays_with_the_same_values(tmp_path):
    pytest.importorskip("jaxlib")
    random = np.random.default_rng(0)
    halves = np.where(np.arange(200) % 7, np.arange(200) / 2, np.nan)
    pixels = random.random((200, 4096), np.float32)
    swapped = np.arange(200, dtype=">u2")
    np.savez(tmp_path / "fits.npz", a=pixels, b=np.arange(200) - 9, c=halves, d=swapped)
    np.savez(tmp_path / "wide.npz", large=np.full(4, 2**40), fine=np.full(4, 0.1))
    (tmp_path / "images/a").mkdir(parents=True)
    for n in range(4):
        image = Image.fromarray(random.integers(0, 256, (8, 8 + n, 3), np.uint8))
        image.save(tmp_path / f"images/a/{n}.png")
    subprocess.run([sys.executable, "-c", _SCRIPT, str(tmp_path)], check=True, timeout=100)


def test_jax_chooses_the_device(tmp_path):
    with pytest.raises(UsageError, match=r"jax\.default_device"):
        Loader(tmp_path, 4, output="jax", device="cuda")
