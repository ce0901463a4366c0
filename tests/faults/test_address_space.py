"""Jobs under `ulimit -v`."""

import json

import numpy as np
import pytest

from dataserver_client import Loader
from dataserver_client import transforms as T
from support.daemon import digests
from support.data import write_folder
from support.faults import trainer

LIMIT = 1 << 30
PRELUDE = f"""
import json, resource
import numpy as np
from dataserver_client import DatasetSpec, LimitError, transforms as T
from dataserver_client.connection.control import ask
from dataserver_client.connection.embedded import job_endpoint
from dataserver_client.protocol.messages import Status

resource.setrlimit(resource.RLIMIT_AS, ({LIMIT}, {LIMIT}))
"""


def run_limited(source, *arguments):
    # A BLAS maps memory for each core, which would make the limit depend on the machine.
    with trainer(PRELUDE + source, *arguments, OPENBLAS_NUM_THREADS="1") as process:
        return json.loads(process.communicate(timeout=100)[0])


@pytest.mark.parametrize(
    ("options", "cache"),
    [({}, "pixels"), ({"pixel_cache": 0}, "marks"), ({"memory": "1TB"}, "pixels")],
)
def test_several_caches_work_and_change_no_byte(tmp_path, options, cache):
    folders = [write_folder(tmp_path / str(n), 40, size=(200 + n, 160)) for n in range(3)]
    source = f"""
crop = T.RandomResizedCrop(32)
loaders = [Loader(path, 8, transforms=crop, workers=2, **{options}) for path in sys.argv[1:]]
found = [[digest(batch) for _ in range(4) for batch in loader] for loader in loaders]
print(json.dumps([found, ask(job_endpoint(), Status()).status]))
"""
    found, status = run_limited(source, *folders)
    crop = T.RandomResizedCrop(32)
    assert found == [digests(Loader(path, 8, transforms=crop), 4) for path in folders]
    assert status["caches"][cache]["records"] > 100 and status["caches"][cache]["hits"] > 100
    assert status["memory"]["budget"] < LIMIT // 2 and not status["workers"]["replaced"]


def test_a_batch_that_cannot_be_mapped_names_the_limit(tmp_path):
    source = """
try:
    next(iter(Loader(sys.argv[1], 512, transforms=T.Resize((1000, 1000)), records=[0] * 512)))
except LimitError as error:
    print(json.dumps(str(error)))
"""
    assert "`ulimit -v` leaves" in run_limited(source, write_folder(tmp_path, 1))


def test_so_does_a_trainer_that_has_no_room(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros((64, 1 << 19), np.uint8))
    source = """
from dataserver.engine.machine import address_space_left

loader = Loader(sys.argv[1], 64)
len(loader)
model = np.empty(address_space_left() - (16 << 20), np.uint8)
try:
    next(iter(loader))
except LimitError as error:
    print(json.dumps(str(error)))
"""
    assert "this process cannot map" in run_limited(source, tmp_path / "x.npy")


def test_many_sources_fit(tmp_path):
    for number in range(60):
        np.save(tmp_path / f"{number}.npy", np.full((8, 3000), number))
    source = """
loader = Loader(DatasetSpec(sources=sys.argv[1:]), 16, shuffle=True)
print(sum(int(batch[0][:, 0].sum()) for batch in loader))
"""
    assert run_limited(source, *tmp_path.glob("*.npy")) == 8 * sum(range(60))
