import pytest

from dataserver_client import Loader
from support.scans import make_scan, write_cxi
from support.simulated_device import SimulatedDevice


@pytest.fixture(scope="package", autouse=True)
def one_embedded_daemon():
    with Loader({"x": [0]}, workers=1) as keeps_it:
        len(keeps_it)
        yield


@pytest.fixture(scope="session")
def scan():
    return make_scan()


@pytest.fixture(scope="session")
def cxi(scan, tmp_path_factory):
    path = tmp_path_factory.mktemp("scan") / "scan.cxi"
    return write_cxi(path, scan, chunks=(10, 12, 24), compression="gzip")


@pytest.fixture
def gpus(monkeypatch):
    """Simulated devices with late streams, as "cuda:0" and "cuda:1"."""
    devices = [SimulatedDevice(copy_lag_s=0.002, caller_lag_s=0.002) for _ in range(2)]
    monkeypatch.setattr(
        "dataserver_client.device.open_device", lambda name, output: devices[int(name[-1])]
    )
    yield devices
    leaks = [device.leaks() for device in devices]
    for device in devices:
        device.shut_down()
        assert not device.faults
    assert not any(leaks)
