"""Plants faults in a real daemon and its workers. Files in the folder FAULTS switch them on.

A worker that decodes record N of a folder crashes or hangs while `crash-N` or `hang-N` exists, and
once for `crash-N-once` or `hang-N-once`. Reading the database NAME fails while `fail-NAME` exists,
fails once for `fail-NAME-once`, and stalls while `stall-NAME` exists. A worker cannot map the
daemon's memory while `no-maps` exists, and has no descriptor to spare while `no-descriptors` does.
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


def plant_in_handover():
    from dataserver.engine.worker.channel import Channel
    from dataserver_client.common import shm

    map_shared, receive = shm.map_shared, Channel.receive

    def faulty_map(descriptor, size, **options):
        return map_shared(descriptor, 1 << 60 if size > 1 and is_on("no-maps") else size, **options)

    def faulty_receive(self):
        if (SWITCHES / "no-descriptors").exists():
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        return receive(self)

    shm.map_shared, Channel.receive = faulty_map, faulty_receive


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
    plant_in_handover()
    plant_in_decoder()
else:
    plant_in_source()
