"""What is opaque to the daemon, and what a trainer takes from it."""

import pickle
import sys

import pytest

from dataserver.datasets.catalog import open_dataset
from dataserver.sources.registry import Opener
from dataserver.usercode.columns import column_of
from dataserver_client import AccessError, DatasetSpec, UsageError
from dataserver_client import transforms as T
from dataserver_client.output import BatchBuilder
from dataserver_client.protocol.messages import Opened
from dataserver_client.protocol.serialization import pack, unpack
from dataserver_client.targets import find_target
from dataserver_client.usercode.from_torchvision import routes
from dataserver_client.usercode.nesting import ALONE, PathEntry, name_of


class Tripwire:
    """Unpickling one makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return type(self.path).mkdir, (self.path,)

    def __call__(self, value):
        return value


def test_reviving_runs_nothing_and_shows_python_at_any_depth(tmp_path):
    for fn in (Tripwire(tmp_path / "ran"), "this:s"):
        views = T.Views([T.Resize(4)], [T.Views([T.Python(fn)])])
        revived = T.from_dict(unpack(pack(T.to_dict(views))))
        assert revived == views and revived._runs_python
    assert not (tmp_path / "ran").exists() and "this" not in sys.modules
    assert not T.Views(["RandomHorizontalFlip"], [])._runs_python


def test_the_daemon_opens_a_dataset_without_loading_it(tmp_path):
    wire = Tripwire(tmp_path / "ran")
    spec = DatasetSpec(python=[wire, wire], collate_fn=wire, transforms=[wire])
    spec = pickle.loads(pickle.dumps(find_target(spec, None, {}).spec))
    assert open_dataset(spec, Opener()).length == 2
    assert not (tmp_path / "ran").exists()


def test_only_a_trusted_daemon_s_pickles_are_opened(tmp_path):
    place, column = column_of((PathEntry(ALONE, 0, "value"),), [Tripwire(tmp_path / "ran")])
    columns, opened = unpack(pack({name_of(place): column})), Opened(1, (), "")
    with pytest.raises(AccessError, match="holds a Tripwire"):
        BatchBuilder(opened, "numpy", False)(columns)
    assert not (tmp_path / "ran").exists()
    BatchBuilder(opened, "numpy", True)(columns)
    assert (tmp_path / "ran").exists()


def test_routes_name_every_step():
    assert routes([abs, round, T.Views([T.Resize(2)])]) == [
        {"name": "abs", "route": "python"},
        {"name": "round", "route": "python"},
        {
            "name": "Views",
            "route": "built-in",
            "views": [[{"name": "Resize", "route": "built-in"}]],
        },
    ]


def nested_views(depth):
    description = "RandomHorizontalFlip"
    for _ in range(depth):
        description = {"name": "Views", "views": [[description]]}
    return description


@pytest.mark.parametrize(
    "description",
    [
        {"name": "Python", "fn": "no colon"},
        {"name": "Python", "fn": 3},
        {"name": "Python", "fn": "a:b", "input": "image"},
        {"name": "Views", "views": []},
        {"name": "Views", "views": 3},
        {"name": "Views", "views": [[3]]},
        {"name": "_Fetch"},
        nested_views(330),
    ],
)
def test_wrong_descriptions_are_refused(description):
    with pytest.raises(UsageError):
        T.from_dict(description)
