"""Boxes that torchvision's own functions move end up where a Geometry's matrix says."""

import numpy as np
from torchvision import tv_tensors
from torchvision.transforms import v2

import torch
from dataserver.ops.base import Draws, run_steps
from dataserver.ops.compiler import fuse, ops_for
from dataserver.ops.coordinates import values_of
from dataserver.ops.geometry import Geometry
from dataserver.ops.rows import RowBatch
from dataserver.usercode.columns import column_of
from dataserver_client.usercode.from_torchvision import transform_list


def test_boxes_follow_the_matrix():
    steps = [v2.RandomResizedCrop(48, (0.8, 1)), v2.RandomHorizontalFlip(), v2.RandomCrop(44, 2)]
    ops, draws = ops_for(transform_list(steps)), Draws(np.arange(16), 0)
    box = torch.tensor([[20.0, 18.0, 30.0, 26.0]])
    boxes = [tv_tensors.BoundingBoxes(box, format="XYXY", canvas_size=(44, 50))] * 16
    columns = {"image": np.zeros((16, 44, 50, 3), np.uint8), "boxes": column_of((), boxes)[1]}
    rows = RowBatch(columns, {"image": "image", "boxes": "array"}, draws.positions)
    run_steps(fuse(ops), rows, draws)

    geometry = Geometry(np.tile([50, 44], (16, 1)))
    for op in ops:
        op.apply(op.sample_params(draws.of(op), geometry.sizes), geometry)
    corners = (geometry.matrix() @ [[20, 30], [18, 26], [1, 1]])[:, :2]
    expected = np.hstack([corners.min(axis=2), corners.max(axis=2)])
    np.testing.assert_allclose(np.vstack(values_of(rows.columns["boxes"])), expected, atol=1e-4)
