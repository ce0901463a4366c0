import pickle
from pathlib import Path

import numpy as np
import pytest

from dataserver_client import DatasetSpec, UsageError


def test_parts_become_specs_and_are_anchored():
    spec = DatasetSpec(sources=["a", {"zip": {"x": Path("b"), "y": {"path": "/c", "root": "d"}}}])
    first, second = pickle.loads(pickle.dumps(spec._anchored("/base"))).sources
    assert first == DatasetSpec("/base/a")
    assert second.zip == {"x": DatasetSpec("/base/b"), "y": DatasetSpec("/c", root="/base/d")}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"fields": ["x"]}, "`select` names"),
        ({"path": ["a", "s3://b/c"]}, "give them as `sources`"),
        ({"path": "a", "sources": ["b"]}, "path and sources both"),
        ({"exif_orientation": "false"}, "true or false"),
        ({"axis": True}, "axis must be a whole number"),
        ({"size": "256"}, "size must be a whole number"),
        ({"kinds": {"x": "masks"}}, "did you mean 'mask'"),
        ({"channels": "last"}, "only to arrays that `kinds`"),
        ({"sources": "a"}, "must be a list"),
        ({"sources": ["a", {"pth": "b"}]}, r"in sources\[1\]: .* did you mean 'path'"),
        ({"sources": ["a"], "mix": "weighted"}, "needs weights"),
        ({"sources": ["a"], "weights": [1, 2]}, "2 weights for 1 sources"),
        ({"sources": ["a"], "weights": [float("nan")]}, "at least 0"),
        ({"sources": ["a"], "weights": [0]}, "all 0"),
        ({"sources": ["a"], "weights": [1], "mix": "ready"}, "weights apply only"),
        ({"path": "a", "mix": "ready"}, "only to a dataset with `sources`"),
        ({"zip": {"x": 3}}, r"zip\.x must be a path"),
        ({"arrays": {}}, "at least one field"),
        ({"arrays": {"x": [np.zeros(1), np.zeros((2, 2))]}}, "equally many axes"),
        ({"arrays": {"x": [1, [2, 3]]}}, "single numbers with arrays"),
        ({"arrays": {"x": [["a"], ["b", "c"]]}}, "not arrays of numbers"),
        ({"arrays": {"x": [None]}}, "Python objects"),
        ({"arrays": {"x": ["a", 1]}}, "mixes text"),
    ],
)
def test_wrong_values(settings, reason):
    with pytest.raises(UsageError, match=reason):
        DatasetSpec(**settings)
