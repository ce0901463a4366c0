"""Whole scans: on several processes, in the example, and as a picture."""

import bz2
import io
import runpy
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import PIL.Image
import pytest

from dataserver.cli.plan_picture import draw_plan
from dataserver_client import UsageError, plan_batches
from support.arrays import assert_same, write_hdf5
from support.daemon import Daemon
from support.reading import load

pytestmark = pytest.mark.slow

EXAMPLE = runpy.run_path(Path(__file__).parents[3] / "examples" / "ptychography.py")
STAR = "ptycho/siemens-star-small.npz.bz2"
RANK = """
import sys
import numpy as np
from dataserver_client import Clustered, Loader

server, by, rank, world_size, out = sys.argv[1:]
ranks = {"rank": int(rank), "world_size": int(world_size)}
with Loader("scan", server=server, batches=Clustered(by, 5), **ranks) as loader:
    data, positions = map(np.concatenate, zip(*loader))
    np.savez(out, data=data, positions=positions, order=loader.plan.order)
"""


def check_on_processes(path, by, data, positions, folder, world_sizes=(1, 2, 4)):
    with Daemon(f"scan={path}") as daemon:
        for world_size in world_sizes:
            outs = [folder / f"{rank}-of-{world_size}.npz" for rank in range(world_size)]
            command = [sys.executable, "-c", RANK, daemon.endpoint, by]
            ranks = [
                subprocess.Popen([*command, str(rank), str(world_size), out])
                for rank, out in enumerate(outs)
            ]
            assert [rank.wait(60) for rank in ranks] == [0] * world_size
            parts = [dict(np.load(out)) for out in outs]
            joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
            back = np.argsort(joined["order"])
            assert_same(joined["order"][back], np.arange(len(data)))
            assert_same(joined["data"][back], data)
            assert_same(joined["positions"][back], positions)


def test_processes_give_the_file_back(cxi, scan, tmp_path):
    check_on_processes(cxi, "position", scan["data"], scan["position"], tmp_path, [2])


def test_the_near_field_scan(real_data, tmp_path):
    path = real_data / "ptycho/PETRAIII_P25_Near_Field_Ptycho.cxi"
    with h5py.File(path) as file:
        arrays = [file[f"entry_1/data_1/{name}"][()] for name in ("data", "translation")]
    check_on_processes(path, "position", *arrays, tmp_path)


def test_the_siemens_star(real_data, tmp_path):
    stored = np.load(io.BytesIO(bz2.decompress((real_data / STAR).read_bytes())))
    check_on_processes(real_data / STAR, "scan", stored["data"][0], stored["scan"][0], tmp_path)


def errors_of(path, epochs):
    _, by_record, history = EXAMPLE["reconstruct"](path, epochs, 8, EXAMPLE["array_library"]())
    assert (np.diff(history) < 0).all()
    return by_record, history


def test_the_example_on_a_simulated_scan(tmp_path):
    y, x = np.mgrid[-40:40, -40:40]
    star = np.exp(0.5j * np.sign(np.sin(8 * np.arctan2(y, x))))
    radius = (y**2 + x**2)[24:56, 24:56]
    probe = np.exp(-radius / 80 + 0.05j * radius).astype(np.complex64)
    scan = np.random.default_rng(0).integers(0, 48, (100, 2))
    waves = [probe * star[top : top + 32, left : left + 32] for top, left in scan]
    data = (abs(np.fft.fft2(waves, norm="ortho")) ** 2).astype(np.float32)
    np.savez(tmp_path / "scan.npz", data=data, scan=scan.astype(np.float32), probe=probe)
    _, history = errors_of(tmp_path / "scan.npz", 8)
    assert history[-1] < history[0] / 10
    data[37] = np.roll(data[37], 16, axis=0)
    np.savez(tmp_path / "odd.npz", data=data, scan=scan.astype(np.float32), probe=probe)
    assert int(errors_of(tmp_path / "odd.npz", 2)[0].argmax()) == 37


def test_the_example_on_the_siemens_star(real_data):
    _, history = errors_of(real_data / STAR, 3)
    assert history[-1] < 0.8 * history[0]


def test_the_picture_has_a_colour_for_each_batch(scan, tmp_path):
    draw_plan(scan["position"], plan_batches(scan["position"], 2, 3), tmp_path / "plan.png")
    with PIL.Image.open(tmp_path / "plan.png") as picture:
        colours = picture.getcolors(1 << 20)
    assert sum(pixels > 1000 and len(set(rgb)) > 1 for pixels, rgb in colours) == 6
    for odd in ([], [1.0], np.arange(9), np.zeros((5, 3))):
        draw_plan(odd, plan_batches(odd, 4, 5), tmp_path / "odd.png")
    with pytest.raises(UsageError, match="cannot write"):
        draw_plan([1], plan_batches([1]), tmp_path / "missing" / "plan.png")


def test_a_list_of_files_needs_no_working_folder(scan, tmp_path, monkeypatch):
    write_hdf5(tmp_path / "part.h5", scan)
    (tmp_path / "list.txt").write_text("part.h5\n")
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    assert_same(load(tmp_path / "list.txt")["data"], scan["data"])
