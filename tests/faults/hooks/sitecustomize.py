"""Plants faults in a real daemon and its workers. Files in the folder FAULTS switch them on.

A worker that decodes record N of a folder crashes or hangs while `crash-N` or `hang-N` exists, and
once for `crash-N-once` or `hang-N-once`. Reading the database NAME fails while `fail-NAME` exists,
fails once for `fail-NAME-once`, and stalls while `stall-NAME` exists.
"""

import ctypes
import errno
import os
import resource
import sys
import time
from pathlib import Path

SWITCHES = Path(os.environ["FAULTS"])


def is_on(name):
    try:
        (SWITCHES / f"{name}-once").unlink()
    except FileNotFoundError:
        return (SWITCHES / name).exists()
    return True


def plant_in_decoder():
    from dataserver.datasets.image_files import FilesDecoder

    decode = FilesDecoder.__call__

    def faulty(self, records, reads):
        for record in records:
            if is_on(f"crash-{record}"):
                ctypes.string_at(0)
            if is_on(f"hang-{record}"):
                time.sleep(600)
        return decode(self, records, reads)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    FilesDecoder.__call__ = faulty


def plant_in_source():
    from dataserver.sources.lmdb import LmdbSource

    read = LmdbSource.read

    def faulty(self, entries, into, starts):
        while is_on(f"stall-{self.path.name}"):
            time.sleep(0.02)
        if is_on(f"fail-{self.path.name}"):
            into[starts] = 0xEE
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        read(self, entries, into, starts)

    LmdbSource.read = faulty


if "dataserver.engine.worker" in sys.orig_argv:
    if is_on("no-workers"):
        os._exit(3)
    plant_in_decoder()
else:
    plant_in_source()
