"""What the tests of faults share: recipes, a daemon with planted faults, and trainer processes."""

import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

from dataserver_client import transforms as T
from support.daemon import Daemon, digest, is_running

PHOTOS = {"batch_size": 8, "shuffle": True, "transforms": T.RandomResizedCrop(48)}
RAW = {"batch_size": 8, "shuffle": True, "color": "bgr"}

_HOOKS = Path(__file__).parents[1] / "faults" / "hooks"
_PRELUDE = """
import os, sys, time
from dataserver_client import Loader
from support.daemon import digest
from support.faults import PHOTOS, RAW
"""


def _search_path(*folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))


class FaultyDaemon(Daemon):
    """Its faults are those of faults/hooks/sitecustomize.py. `config` is TOML text."""

    def __init__(self, folder, *arguments, config="", **options):
        self.switches = folder
        (folder / "config.toml").write_text(config)
        env = {"FAULTS": str(folder), "PYTHONPATH": _search_path(_HOOKS)}
        super().__init__(folder / "config.toml", *arguments, env=env, **options)

    @contextlib.contextmanager
    def fault(self, name):
        (switch := self.switches / name).touch()
        try:
            yield switch
        finally:
            switch.unlink(missing_ok=True)


@contextlib.contextmanager
def trainer(source, *arguments, **environment):
    """A process that runs `source`, in a session of its own, which is killed afterwards."""
    process = subprocess.Popen(
        [sys.executable, "-uc", _PRELUDE + textwrap.dedent(source), *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": _search_path(Path(__file__).parents[1]), **environment},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, 9)


def children(pid):
    found = []
    for task in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, task.read_text().split())
    return list(filter(is_running, found))


def disturbed(loader, events, epochs=2):
    """The digests of a run in which `events[n]()` happens after batch n.

    They are taken at the end, so a batch that was overwritten while held shows too.
    """
    batches = []
    with loader:
        for _ in range(epochs):
            for batch in loader:
                batches.append(batch)
                events.get(len(batches), lambda: None)()
    return list(map(digest, batches))
