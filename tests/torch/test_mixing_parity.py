"""MixUp and CutMix give torchvision's bytes for equal parameters, and draw as it does."""

import numpy as np
import pytest
from torchvision.transforms import v2

import torch
from dataserver.ops.mixing import BatchMixing
from dataserver_client import Loader
from dataserver_client import transforms as T
from support.data import write_folder


def draw(step, position, first=0):
    return BatchMixing((step,), first, "default", None, True).draw(0, position, 24, 20)[0]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["MixUp", "CutMix"])
@pytest.mark.parametrize("route", [{}, {"device": "emulated", "decode": "gpu"}])
def test_the_bytes_are_torchvisions(tmp_path, name, dtype, route):
    folder, step = write_folder(tmp_path, 17, classes=4), getattr(T, name)()
    steps = [T.RandomResizedCrop((20, 24)), T.Normalize(0.4, 0.3, dtype=dtype)]
    plain, ours = (
        Loader(folder, 4, shuffle=True, transforms=x, output="torch", **route)
        for x in (steps, [*steps, step])
    )
    with plain, ours:
        for number, (before, found) in enumerate(zip(plain, ours, strict=True)):
            mix, theirs = draw(step, 4 * number, len(steps)), getattr(v2, name)(num_classes=4)
            params = {"lam": mix.weight, "lam_adjusted": mix.weight, "box": mix.box}
            theirs.make_params = lambda inputs, params=params: params
            for one, other in zip(found, theirs(*before), strict=True):
                assert one.dtype == other.dtype and torch.equal(one, other)


def test_boxes_are_drawn_as_torchvision_draws_them():
    torch.manual_seed(0)
    step, image = v2.CutMix(alpha=0.7), torch.zeros(1, 3, 20, 24)
    theirs = [step.make_params([image]) for _ in range(3000)]
    theirs = np.array([[*x["box"], x["lam_adjusted"]] for x in theirs])
    ours = np.array([[*x.box, x.weight] for x in (draw(T.CutMix(0.7), n) for n in range(3000))])
    assert (abs(ours.mean(axis=0) - theirs.mean(axis=0)) < 0.09 * theirs.std(axis=0)).all()
    np.testing.assert_allclose(ours.std(axis=0), theirs.std(axis=0), 0.07)


def test_tensors_are_padded(tmp_path):
    samples = [(torch.full((n, 2), 1.5, dtype=torch.bfloat16), n) for n in (1, 0, 3)]
    with Loader(samples, 3, ragged="pad", pad_value=-2, output="torch") as loader:
        ((values, _, sizes),) = loader
    rows = [row for row, _ in samples]
    assert torch.equal(values, torch.nn.utils.rnn.pad_sequence(rows, True, -2))
    assert sizes.tolist() == [[1, 2], [0, 2], [3, 2]]
