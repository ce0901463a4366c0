"""Where the compiler puts each op, and what it caches and fuses."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataserver.datasets.prototxt.layer import Transformer
from dataserver.ops.base import Draws, Op, run_steps
from dataserver.ops.compiler import CompiledOps, fuse, ops_for
from dataserver.ops.geometry import Geometry
from dataserver.ops.rows import RowBatch
from dataserver_client import transforms as T
from dataserver_client.common.normalize import NormalizeTable
from dataserver_client.common.schema import Field
from dataserver_client.transforms.mixing import mixers_in
from support.transforming import transformed

IMAGE = Field("image", "image", "uint8", (8, 8, 3))
MASK = Field("mask", "mask", "uint8", (8, 8, 1))
TABLE = NormalizeTable(bytes(3 * 256 * 2), "float16")


def test_every_public_transform_has_an_op_or_mixes_whole_batches():
    without = {getattr(T, name) for name in T.__all__} - Op._by_transform.keys()
    assert without == {T.MixUp, T.CutMix} and all(mixers_in([kind()]) for kind in without)


def test_the_usual_recipe_is_split_between_cache_host_and_device():
    steps = [T.Resize(8), T.RandomCrop(4), T.CenterCrop(2), T.Normalize()]
    found = CompiledOps(steps, [IMAGE], on_device=True).placements()
    assert [(each.name, each.place, each.cacheable) for each in found] == [
        ("Resize", "host", True),
        ("RandomCrop", "host", False),
        ("CenterCrop", "host", False),
        ("Normalize", "device", False),
    ]


@pytest.mark.parametrize(
    ("before", "after", "settings", "reason"),
    [
        ([], [], {"on_device": False}, "the loader has no device"),
        ([], [T.RandomHorizontalFlip()], {}, "a later transform runs on the host"),
        ([T.Python("builtins:abs")], [], {}, "comes from Python, and is not known"),
        ([T.Views([])], [], {}, "comes from Views, and is not known"),
        ([], [], {"leading": [Transformer("image")]}, "from the dataset's own transform"),
        ([T.Normalize()], [], {}, "not given images of uint8"),
        ([TABLE], [], {}, "not given images of uint8"),
        ([], [], {"schema": [IMAGE, Field("depth", "image", "uint16")]}, "images of uint8"),
        ([], [], {"schema": [MASK]}, "not given images of uint8"),
    ],
)
def test_a_normalize_that_stays_on_the_host_says_why(before, after, settings, reason):
    settings = {"schema": [IMAGE], "on_device": True, **settings}
    ops = CompiledOps([*before, T.Normalize(), *after], **settings)
    assert not ops.device
    assert reason in ops.placements()[len(before)].reason
    assert not any(each.cacheable for each in ops.placements())


@pytest.mark.parametrize("last", [T.Normalize(dtype="float16"), TABLE])
def test_the_schema_follows_the_ops(last):
    ops, label = CompiledOps([T.Resize(4), last], [IMAGE]), Field("label", "array", "int64", ())
    assert list(map(ops.output_field, [IMAGE, MASK, label])) == [
        Field("image", "image", "float16"),
        Field("mask", "mask", "uint8"),
        label,
    ]


def test_geometric_neighbours_fuse_across_the_cache_only_for_a_single_image():
    steps = [T.Resize(8), T.RandomCrop(4), T.RandomHorizontalFlip(), T.Normalize()]
    single, paired = (CompiledOps(steps, x).host_steps() for x in ([IMAGE], [IMAGE, MASK]))
    assert [len(single.cached), len(single.uncached), len(single.whole)] == [1, 2, 2]
    assert paired.whole == paired.cached + paired.uncached


def test_an_op_that_claims_to_be_cacheable_cannot_draw():
    (op,) = ops_for([T.RandomHorizontalFlip()])
    op.is_random = False
    rows = RowBatch({"image": np.zeros((1, 2, 2, 3), np.uint8)}, {"image": "image"}, np.arange(1))
    with pytest.raises(AssertionError, match="must set is_random"):
        run_steps(fuse([op]), rows, Draws(rows.records, 0))


MOVES = [
    T.Resize((40, 56)),
    T.RandomResizedCrop(48, scale=(0.5, 1)),
    T.RandomCrop(32, padding=3, pad_if_needed=True, mask_fill=-1),
    T.RandomHorizontalFlip(),
    T.RandomVerticalFlip(),
]


@given(st.lists(st.sampled_from(MOVES), min_size=1, max_size=4))
def test_masks_follow_the_matrix(steps):
    draws, geometry = Draws(np.arange(4), 0), Geometry(np.tile([50, 44], (4, 1)))
    for op in ops_for(steps):
        op.apply(op.sample_params(draws.of(op), geometry.sizes), geometry)
    centres = np.stack(np.meshgrid(np.arange(50), np.arange(44)), axis=2) + 0.5
    (masks,) = transformed(steps, mask=[centres] * 4)
    resizes = sum(bool(stage.interpolation) for stage in geometry.stages)
    for mask, matrix in zip(masks, geometry.matrix(), strict=True):
        y, x = np.nonzero(mask[..., 0] >= 0)
        sources = np.linalg.solve(matrix, [x + 0.5, y + 0.5, np.ones(len(x))])[:2].T
        # Each resize takes the nearest pixel of the stage before it.
        assert np.abs(mask[y, x] - sources).max() <= 0.7 * resizes + 1e-9
