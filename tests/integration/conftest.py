from types import SimpleNamespace

import numpy as np
import pytest

from support.daemon import Daemon
from support.data import datum, picture, write_datums, write_folder, write_values


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    pixels = np.random.default_rng(0).integers(0, 256, (103, 3, 40, 48), np.uint8)
    values = [datum(picture(n, 64, 48).transpose(2, 0, 1), n, "jpeg") for n in range(40)]
    for bad in (0, 17, 18):
        values[bad] = values[bad][: len(values[bad]) // 2]
    return SimpleNamespace(
        pixels=pixels,
        raw=write_datums(folder / "raw", pixels, range(103)),
        photos=write_folder(folder / "photos", 50, classes=3),
        large=write_folder(folder / "large", 48, size=(320, 240)),
        flawed=write_values(folder / "flawed", values),
    )


@pytest.fixture(scope="package")
def served(data):
    return [f"{name}={getattr(data, name)}" for name in ("raw", "photos", "large", "flawed")]


@pytest.fixture(scope="package")
def daemon(served):
    with Daemon(*served, "--workers=2", tcp=True) as daemon:
        yield daemon
