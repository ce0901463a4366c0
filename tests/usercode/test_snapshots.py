"""A loader's Python runs with the trainer's modules and settings as they were when it was made."""

import dataclasses
import importlib
import io
import os
import pickle
import sqlite3
import sys

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from dataserver_client import BadRecordError, DatasetSpec, Loader, UsageError
from dataserver_client import transforms as T
from support.data import picture
from support.scripts import run_script

pytestmark = pytest.mark.slow


def dataset(expression, preamble=""):
    return f"""
{preamble}
class Data:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return {expression}
"""


def first(data, **arguments):
    with Loader(data, 1, collate_fn=list, records=[0], timeout=60, **arguments) as loader:
        return next(iter(loader))[0]


SETTINGS = """
import enum, functools, types

SIZE = 1
GONE = 1
TABLE = {"size": 1}
UNSET = object()

class Attributes(dict):
    __getattr__ = dict.__getitem__

class Options:
    size = 1

    @staticmethod
    def get():
        return 1

class Mode(enum.Enum):
    A = 1
    B = 2

MODE = Mode.A
loose = Attributes(size=1)
loose.note = None

def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments)
    return wrapper

@logged
def by_default(table=TABLE, other=UNSET):
    return table["size"] if other is UNSET else None

def read():
    return 1

@functools.cache
def current():
    return types.SimpleNamespace(size=1)

def counter():
    count = 1
    def step(by=0):
        nonlocal count
        count += by
        return count
    return step

step = counter()
"""


def test_what_the_trainer_has_set_in_its_modules_arrives(project, monkeypatch):
    seen = (
        "[settings.SIZE, TABLE['size'], Options.size, Options.get(), settings.by_default(), "
        "settings.read(), settings.step(), settings.loose.size, settings.MODE.value, "
        "settings.current().size, "
        "getattr(settings, 'GONE', 2), getattr(settings, 'NEW'.lower()), int(os.environ['FOLD'])]"
    )
    imports = "import os\nfrom app import settings\nfrom .settings import TABLE, Options"
    data = project(app_in_data=dataset(seen, imports), app_in_settings=SETTINGS, app_in_init="")
    settings = data.settings
    settings.SIZE = settings.TABLE["size"] = settings.Options.size = settings.loose["size"] = 2
    settings.Options.get = staticmethod(lambda: 2)
    settings.read, settings.MODE, settings.new = lambda: 2, settings.Mode.B, 2
    settings.step(1)
    settings.current().size = 2
    del settings.GONE
    monkeypatch.setenv("FOLD", "2")
    assert first(data.Data()) == [2] * 13


def test_later_changes_reach_neither_it_nor_another_loader(project, monkeypatch):
    preamble = "import os, numpy\nSIZE = 1\nROWS = numpy.ones(1 << 16, int)"
    data = project(data=dataset("[SIZE, int(ROWS[-1]), int(os.environ['FOLD'])]", preamble))
    loaders = []
    for value in (1, 2, 3):
        data.SIZE = data.ROWS[-1] = value
        monkeypatch.setenv("FOLD", str(value))
        loaders.append(Loader(data.Data(), 4, timeout=60))
    loaders[1] = pickle.loads(pickle.dumps(loaders[1]))
    assert [np.unique(list(loader)).tolist() for loader in loaders] == [[1], [2], [3]]
    for loader in loaders:
        loader.close()


def test_transforms_collate_fns_and_named_python_have_the_snapshot_too(project, batches, folder):
    data = project(data="SIZE = 1\ndef size(*_): return SIZE\ndef build(): return [SIZE]")
    step = T.Python(data.size, "sample")
    data.SIZE = 2
    assert batches(folder, transforms=[step])[0].tolist() == [2] * 4
    assert batches([0], collate_fn=data.size) == [2]
    assert batches(DatasetSpec(python="data:build"))[0].tolist() == [2]


def test_an_object_held_by_a_module_and_by_the_dataset_is_one_object(project):
    data = project(data=dataset("self.table is TABLE", "TABLE = {}"))
    held = data.Data()
    held.table = data.TABLE
    assert first(held) is True


LAYERED = """
import dataclasses, functools, typing

Item = typing.TypeVar("Item")

@dataclasses.dataclass
class Base(typing.Generic[Item]):
    offset: int = {0}

    class Inner:
        value = {0}

    @property
    def size(self):
        return cached() + self.offset + self.Inner.value

@functools.cache
def cached():
    return {0}

class Data(Base):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return super().size + SIZE + {0}

SIZE = {0}
"""


@pytest.mark.parametrize("bytecode", [False, True])
@pytest.mark.parametrize("edited", [LAYERED.format(100), "half a line(", None], ids=range(3))
def test_the_code_is_that_which_the_trainer_has_loaded(project, tmp_path, edited, bytecode):
    sys.dont_write_bytecode = not bytecode
    data = project(data=LAYERED.format(1))
    if edited:
        project(data=edited, load=False)
    else:
        (tmp_path / "data.py").unlink()
    assert first(data.Data()) == 5


def test_a_reloaded_module_runs_its_new_code(project):
    data = project(data=dataset("1"))
    with Loader(data.Data(), 4, timeout=60) as before:
        assert next(iter(before)).tolist() == [1] * 4
        project(data=dataset("200"), load=False)
        assert first(importlib.reload(data).Data()) == 200
        assert next(iter(before)).tolist() == [1] * 4


def test_a_module_that_only_a_worker_imports_must_not_have_changed(project):
    swallowing = """
def late():
    try:
        return __import__("helper").SIZE
    except:
        return -1
"""
    data = project(data=dataset("late()", swallowing), helper="from data import BASE as SIZE")
    data.BASE = 2
    assert first(data.Data()) == 2
    with Loader(data.Data(), on_error="skip", timeout=60) as loader:
        project(helper="SIZE = 3", load=False)
        with pytest.raises(UsageError, match=r"helper\.py has changed.*Import helper before"):
            list(loader)
    assert "helper" not in sys.modules


def test_a_module_that_an_import_statement_names_is_copied(project):
    late = "def late():\n    import tools.helper\n    return tools.helper.SIZE"
    sources = {"tools_in_init": "", "tools_in_helper": "from inner import SIZE"}
    data = project(data=dataset("late()", late), inner="from data import BASE as SIZE", **sources)
    data.BASE = 2
    with Loader(data.Data(), 4, timeout=60) as loader:
        project(tools_in_helper="SIZE = 3", inner="SIZE = 3", load=False)
        assert next(iter(loader)).tolist() == [2] * 4
    assert "tools" not in sys.modules


def test_what_modules_do_as_they_are_imported_is_done_once(project):
    registry = """
    KINDS = {}
    def register(kind):
        assert kind.__name__ not in KINDS
        KINDS[kind.__name__] = kind
        return kind
    """
    plugin = "from registry import register\n@register\nclass Two:\n    value = 2"
    data = project(
        data=dataset("KINDS['Two'].value", "from registry import KINDS"),
        registry=registry,
        plugin=plugin,
    )
    importlib.import_module("plugin")
    assert first(data.Data()) == 2


ORDINARY = """
import logging, os, sqlite3, threading
from random import random
from lmdb import Environment
import numpy

log = logging.getLogger(__name__)
lock = threading.Lock()
weights = numpy.zeros(1 << 20)
counting = (n for n in range(3))
database = sqlite3.connect(":memory:")
descriptor = os.open(__file__, os.O_RDONLY)
options = {"size": 1, "database": sqlite3.connect(":memory:")}
connection = None

def ask(database):
    with lock:
        log.debug("asking", Environment.begin)
        return database.execute("select 2").fetchone()[0]

def connected():
    global connection
    if connection is None:
        connection = sqlite3.connect(":memory:")
    return connection
"""


def test_an_ordinary_module_works_with_what_cannot_be_copied(project, caplog, batches):
    seen = (
        "[ask(database), ask(connected()), ask(options['database']), options['size'], "
        "os.pread(descriptor, 8, 0).count(10), random()]"
    )
    data = project(data=dataset(seen, ORDINARY))
    data.connected()
    data.options["size"] = 2
    (rows,) = batches(data.Data())
    assert rows[:, :5].tolist() == [[2] * 5] * 4
    assert np.array_equal(batches(data.Data(), shuffle=True)[0][:, 5], rows[:, 5])
    data.random()
    assert np.array_equal(batches(data.Data())[0], rows)
    assert "data.database cannot be copied" in caplog.text
    assert "counting" not in caplog.text and "weights" not in caplog.text
    os.close(data.descriptor)


def test_a_global_that_was_not_copied_is_refused_when_it_is_used(project):
    data = project(data=dataset("ask(database)", ORDINARY), other=dataset("1", "import data"))
    data.database = sqlite3.connect(":memory:")
    with pytest.raises(UsageError, match=r"data\.database cannot be copied.*torch\.DataLoader"):
        first(data.Data(), on_error="skip")
    assert first(importlib.import_module("other").Data()) == 1
    with pytest.raises(UsageError, match=r"data\.weights was not copied.*large"):
        first(lambda: [len(vars(__import__("DATA".lower()))["WEIGHTS".lower()])])
    os.close(data.descriptor)


class Opening(list):
    def __getitem__(self, index):
        return Image.open(io.BytesIO(super().__getitem__(index)))


def test_pillows_settings_hold_for_the_users_code_alone(batches, monkeypatch, tmp_path):
    Image.fromarray(picture(0, 64, 64)).save(whole := io.BytesIO(), "PNG")
    cut = whole.getvalue()[:-200]
    (tmp_path / "cut.png").write_bytes(cut)
    with pytest.raises(BadRecordError, match="truncated"):
        batches(Opening([cut]))
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert batches(Opening([cut]))[0].shape == (1, 3, 64, 64)
    with pytest.raises(BadRecordError, match="truncated"):
        batches(tmp_path, transforms=[lambda image: image])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(BadRecordError, match="DecompressionBombError"):
        batches(Opening([cut]))


def test_a_reader_registered_with_pillow_is_registered_in_workers(tmp_path):
    script = """
    import io
    from PIL import Image, ImageFile
    from dataserver_client import Loader

    class Tiny(ImageFile.ImageFile):
        format = "TINY"

        def _open(self):
            self._size, self._mode = (2, 1), "L"
            self.tile = [ImageFile._Tile("raw", (0, 0, 2, 1), 4, "L")]

    Image.register_open("TINY", Tiny, lambda head: head.startswith(b"tiny"))
    opening = lambda: [Image.open(io.BytesIO(b"tiny\\x07\\x09"))]
    print(*next(iter(Loader(opening, timeout=60))).flat)
    """
    assert run_script(tmp_path, script).split() == ["7", "9"]


def test_a_patched_library_is_named(project, monkeypatch, caplog):
    data = project(data=dataset("ImageOps.mirror and 1", "from PIL import ImageOps"))
    monkeypatch.setattr(ImageOps, "mirror", lambda image: image)
    Loader(data.Data()).close()
    assert "PIL.ImageOps.mirror has been replaced" in caplog.text


def test_processes_that_share_a_daemon_have_their_own_modules_and_rank(tmp_path):
    script = """
    import multiprocessing, os, sys
    from dataserver_client import Loader

    def trial(number, barrier):
        os.environ["RANK"] = str(number)
        sys.path.insert(0, f"trial{number}")
        import data

        with Loader(data.Data(), 4, workers=1, timeout=60) as loader:
            os.write(1, f"{next(iter(loader))[0]} ".encode())
            barrier.wait(60)

    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(2)
    for number in (1, 2):
        fork.Process(target=trial, args=(number, barrier)).start()
    """
    for number in (1, 2):
        (tmp_path / f"trial{number}").mkdir()
        source = dataset(f"{number}0 + int(os.environ['RANK'])", "import os")
        (tmp_path / f"trial{number}/data.py").write_text(source)
    assert sorted(run_script(tmp_path, script).split()) == ["11", "22"]


FUNCTOOLS = """
import functools

@functools.{}
def section(name, *, level=0):
    return {{"size": 1}}

@functools.singledispatch
def size_of(value):
    return 1
"""


@pytest.mark.parametrize("cache", ["cache", "lru_cache(8)"])
def test_cached_results_and_registered_implementations_arrive(project, cache):
    calls = "section('a')", "section(1.5, level=2)", "section((1, 2))"
    seen = f"[x['size'] for x in ({', '.join(calls)}, section('b'))] + [size_of(0), size_of('')]"
    data = project(data=dataset(seen, FUNCTOOLS.format(cache)))
    for call in calls:
        eval(call, vars(data))["size"] = 2
    data.size_of.register(int, lambda value: 2)
    assert first(data.Data()) == [2, 2, 2, 1, 2, 1]


def test_a_global_of_the_script_is_refused_by_name(tmp_path):
    (tmp_path / "data.py").write_text(dataset("getattr(__main__, 'size', 1)", "import __main__"))
    script = """
    import data
    from dataserver_client import Loader, UsageError

    size = 2
    try:
        print(list(Loader(data.Data(), on_error="skip", timeout=60)))
    except UsageError as error:
        print(error)
    """
    assert "has no __main__.size" in run_script(tmp_path, script)


def test_the_standard_library_is_not_taken_for_a_patch(project, caplog):
    source = dataset("int(isinstance({}, Mapping))", "from collections.abc import Mapping")
    assert first(project(data=source).Data()) == 1
    assert "has been replaced" not in caplog.text


def test_a_dataset_keeps_its_helper_when_another_module_takes_that_name(project):
    datasets = []
    for size in (1, 20):
        data = project(
            data=dataset("helper.size()", "import helper"), helper=f"size = lambda: {size}"
        )
        datasets.append(data.Data())
        if size == 1:
            del sys.modules["data"], sys.modules["helper"]
    assert list(map(first, datasets)) == [1, 20]


@pytest.mark.parametrize(
    "opening",
    ["open(PATH, 'w')", "pathlib.Path(PATH).open('w')", "logging.FileHandler(PATH, 'w').stream"],
)
def test_a_worker_s_import_does_not_empty_the_trainers_log(project, tmp_path, opening):
    path = tmp_path / "train.log"
    preamble = f"import logging, pathlib\nPATH = {str(path)!r}\nlog = {opening}"
    data = project(data=dataset("1", preamble))
    with data.log:
        print("step 1", file=data.log, flush=True)
        assert first(data.Data()) == 1
    assert path.read_text() == "step 1\n"


def test_a_transform_that_changed_after_it_was_copied_is_named(caplog):
    class Options:
        pass

    @dataclasses.dataclass
    class Scale:
        factor: int
        options: Options = dataclasses.field(default_factory=Options)

        def __call__(self, sample):
            return sample * self.factor

    step = T.Python(scale := Scale(1), "sample")
    assert scale(1) == 1
    Loader([1], transforms=[step]).close()
    assert "has changed" not in caplog.text
    scale.factor = 2
    Loader([1], transforms=[step]).close()
    assert "Scale, or a global that it names, has changed since T.Python" in caplog.text
