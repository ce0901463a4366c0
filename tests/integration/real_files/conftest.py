import json
import os
import shutil
import stat
import subprocess

import pytest

from support.daemon import COMMAND, Daemon
from support.data import checksums

FOLDERS = ("caffe-oracle", "hdf5", "images", "leveldb", "lists", "lmdb", "ptycho")


def allow_writing(folder, allowed):
    for path in [folder, *folder.rglob("*")]:
        mode = path.stat().st_mode
        path.chmod(mode | stat.S_IWUSR if allowed else mode & ~0o222)


def obeying_permissions():
    """A prefix that takes from root its right to write to read-only folders, where that works."""
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    if os.getuid() or not shutil.which("setpriv"):
        return []
    return [] if subprocess.run([*prefix, "true"], timeout=20).returncode else prefix


@pytest.fixture(scope="package")
def data(real_data, tmp_path_factory):
    """A read-only copy. The same files must be there afterwards, with the same bytes and times."""
    copy = tmp_path_factory.mktemp("real")
    for name in FOLDERS:
        shutil.copytree(real_data / name, copy / name, copy_function=shutil.copyfile)
    allow_writing(copy, False)
    before = checksums(copy)
    yield copy
    after = checksums(copy)
    allow_writing(copy, True)
    assert after == before


@pytest.fixture(scope="package")
def served(data, tmp_path_factory):
    """Every database and array file, named by its path, and the lists whose files are there."""
    paths = [file.parent for name in ("data.mdb", "CURRENT") for file in data.rglob(name)]
    paths += [*data.rglob("*.h5"), *data.rglob("*.npy"), *data.glob("ptycho/*"), data / "images"]
    tables = {path.relative_to(data).as_posix(): {"path": path} for path in paths}
    caffe = tmp_path_factory.mktemp("caffe")
    (caffe / "src/caffe/test").mkdir(parents=True)
    (caffe / "src/caffe/test/test_data").symlink_to(data / "hdf5/caffe")
    roots = {"cats-cars-test_files.txt": data / "images/cats-cars"}
    roots |= {file.name: caffe for file in data.glob("lists/caffe-*")}
    for name, root in roots.items():
        tables[f"lists/{name}"] = {"path": data / "lists" / name, "root": root}
    return tables


@pytest.fixture(scope="package")
def daemon(served, tmp_path_factory):
    config = tmp_path_factory.mktemp("config") / "real.toml"
    config.write_text(
        "".join(
            f"[datasets.{json.dumps(name)}]\n"
            + "".join(f"{key} = {json.dumps(os.fspath(path))}\n" for key, path in table.items())
            for name, table in served.items()
        )
    )
    with Daemon(config, "--workers=2", command=[*obeying_permissions(), *COMMAND]) as daemon:
        yield daemon
