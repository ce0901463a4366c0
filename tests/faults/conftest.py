from types import SimpleNamespace

import numpy as np
import pytest

from support.daemon import digests
from support.data import write_datums, write_folder
from support.faults import PHOTOS, RAW, FaultyDaemon


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    pixels = np.random.default_rng(0).integers(0, 256, (96, 3, 64, 64), np.uint8)
    raw = write_datums(folder / "raw", pixels, range(96))
    photos = write_folder(folder / "photos", 96)
    served = [f"raw={raw}", f"photos={photos}", "--pixel-cache=0"]
    return SimpleNamespace(pixels=pixels, raw=raw, photos=photos, served=served)


@pytest.fixture(scope="session")
def faulty(stock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("switches")
    with FaultyDaemon(folder, *stock.served, "--workers=2", tcp=True) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def unbroken(faulty):
    """Two epochs of each dataset, before any fault."""
    return SimpleNamespace(
        raw=digests(faulty.loader("raw", **RAW), 2),
        photos=digests(faulty.loader("photos", **PHOTOS), 2),
    )
