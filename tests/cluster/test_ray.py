"""The launcher on a real Ray cluster of two nodes."""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from dataserver.ray import Daemons
from dataserver_client import AccessError, Loader, UnavailableError, UsageError
from dataserver_client.connection.control import ask
from dataserver_client.protocol.messages import Status
from support.daemon import command, digest, digests, eventually, is_running
from support.deployed import RECIPE
from support.network import needs_isolation, run, unrouted_packets

pytestmark = needs_isolation

HEAD, OTHER = "10.78.0.1", "10.78.0.2"


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory(prefix="ray-") as home:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # Even so, Ray asks the clouds' metadata addresses where it is, unless this file exists.
        patch.setenv("HOME", home)
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        # Without this, it finds its own address by asking for a route to a public DNS server.
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_TMPDIR", home)
        patch.setenv("DATASERVER_KEY", f"{home}/daemon.key_secret")
        ray = pytest.importorskip("ray")
        from ray.cluster_utils import Cluster

        strays = unrouted_packets()
        for address in (HEAD, OTHER):
            run("ip", "address", "add", f"{address}/32", "dev", "lo")
        small = {"num_cpus": 0, "num_gpus": 0, "object_store_memory": 80 << 20}
        cluster = Cluster()
        try:
            cluster.add_node(node_ip_address=HEAD, include_dashboard=False, **small)
            cluster.add_node(node_ip_address=OTHER, resources={"storage": 1}, **small)
            ray.init(address=cluster.address, _node_ip_address=HEAD)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
        assert unrouted_packets() == strays, "Ray tried to reach something outside"


def status(endpoint):
    return ask(endpoint, Status(), 30).status


def processes(endpoints):
    return [pid for s in map(status, endpoints) for pid in (s["pid"], *s["workers"]["pids"])]


def parent(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


def daemons_alive():
    found = []
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            found += [file.parent.name] * (b"\0dataserver\0serve\0" in file.read_bytes())
        except OSError:
            continue
    return found


def test_each_node_serves_the_same_bytes_and_close_leaves_nothing(cluster, served, expected):
    with Daemons(served, "--workers=1", "--insecure") as daemons:
        assert daemons.endpoints == [f"tcp://{HEAD}:5555", f"tcp://{OTHER}:5555"]
        for server in (daemons.endpoints, *daemons.endpoints):
            assert digests(Loader("photos", server=server, **RECIPE)) == expected
        pids = processes(daemons.endpoints)
    assert not any(map(is_running, pids))
    assert not list(Path(os.environ["DATASERVER_RUNTIME_DIR"]).glob("ray-*"))


def test_ray_restarts_a_killed_daemon_or_actor_and_the_epoch_goes_on(cluster, served, expected):
    with Daemons(served, "--workers=1", "--insecure", port=5600, resource="storage") as daemons:
        assert daemons.endpoints == [f"tcp://{OTHER}:5600"]
        with Loader("photos", server=daemons.endpoints, timeout=60, **RECIPE) as loader:
            batches = map(digest, loader)
            seen = list(itertools.islice(batches, 10))
            for victim in (lambda pid: pid, parent):
                old = processes(daemons.endpoints)
                os.kill(victim(old[0]), signal.SIGKILL)
                eventually(lambda old=old: not any(map(is_running, old)))
                seen += itertools.islice(batches, 20)
            assert [*seen, *batches] == expected
    assert not daemons_alive()


def test_the_network_needs_keys_or_insecure(cluster, served):
    with pytest.raises(UnavailableError, match="--insecure"):
        Daemons(served)
    eventually(lambda: not daemons_alive())


def test_only_allowed_keys_are_served(cluster, served, expected, tmp_path, monkeypatch):
    alice = command("keys", tmp_path / "alice").stdout.strip()
    command("keys", tmp_path / "bob")
    with Daemons(served, "--workers=1", f"--allow=alice={alice}") as daemons:
        monkeypatch.setenv("DATASERVER_KEY", str(tmp_path / "alice"))
        for endpoint in daemons.endpoints:
            assert digests(Loader("photos", server=endpoint, **RECIPE)) == expected
        monkeypatch.setenv("DATASERVER_KEY", str(tmp_path / "bob"))
        with pytest.raises(AccessError):
            digests(Loader("photos", server=daemons.endpoints, **RECIPE))


def test_a_dataset_that_cannot_be_opened_is_named(cluster, served, tmp_path):
    with pytest.raises(UnavailableError, match=f"tcp://{OTHER}:5555 did not start: .*absent"):
        Daemons(served, f"more={tmp_path}/absent", "--insecure", resource="storage")
    eventually(lambda: not daemons_alive())


def test_mistakes_are_refused(cluster, served):
    with pytest.raises(UsageError, match="leave out --detach"):
        Daemons(served, "--detach")
    with pytest.raises(UnavailableError, match="raise `timeout`"):
        Daemons(served, "--insecure", timeout=0.01)
    eventually(lambda: not daemons_alive())
    with pytest.raises(UsageError, match="no live Ray node has the resource 'tape'"):
        Daemons(served, resource="tape")


_DRIVER = f"""
import os, sys, ray
from dataserver.ray import Daemons

ray.init(address=sys.argv[1], _node_ip_address="{HEAD}")
daemons = Daemons(sys.argv[2], "--insecure", resource="storage")
os._exit(42)
"""


def test_the_daemons_end_with_a_driver_that_dies(cluster, served):
    driver = subprocess.run([sys.executable, "-c", _DRIVER, cluster.address, served], timeout=90)
    assert driver.returncode == 42
    eventually(lambda: not daemons_alive(), 30)


def test_the_daemons_end_with_their_object(cluster, served):
    daemons = Daemons(served, "--insecure", resource="storage")
    assert daemons_alive()
    del daemons
    eventually(lambda: not daemons_alive(), 30)
