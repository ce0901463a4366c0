"""Test hosts: network namespaces on a bridge, all inside that of `isolated.sh`."""

import os
import socket
import subprocess
from pathlib import Path

import pytest

needs_isolation = pytest.mark.skipif(
    os.environ.get("DATASERVER_TEST_ISOLATED") != "1",
    reason="needs namespaces: run it through tests/support/isolated.sh, as make does",
)


def run(*command):
    subprocess.run(command, check=True, timeout=20)


def unrouted_packets():
    """How often anything here has tried to reach an IPv4 address beyond the test's network."""
    names, values = Path("/proc/net/snmp").read_text().splitlines()[:2]
    return int(values.split()[names.split().index("OutNoRoutes")])


class Host:
    """`prefix` runs a command on it."""

    def __init__(self, number):
        self.address = f"10.77.0.{number}"
        self._port = f"port{number}"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; read line"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline()
        pid = str(self._holder.pid)
        self.prefix = ["nsenter", "--net", "--target", pid]
        run("ip", "link", "add", self._port, "type", "veth", "peer", "name", "eth0", "netns", pid)
        run("ip", "link", "set", self._port, "master", "switch", "up")
        run(*self.prefix, "ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            run(*self.prefix, "ip", "link", "set", device, "up")

    def cut(self):
        """Packets vanish in both directions, and neither end is told."""
        run("ip", "link", "set", self._port, "nomaster")

    def restore(self):
        run("ip", "link", "set", self._port, "master", "switch")

    def close(self):
        run("ip", "link", "delete", self._port)
        self._holder.communicate(timeout=20)


class Network:
    """The test's own process is on it too, at `address`."""

    address = "10.77.0.1"

    def __init__(self):
        assert "eth0" not in dict(socket.if_nameindex()).values(), "this is a real network"
        self._hosts = []
        # Unless it is given one, a bridge takes a port's hardware address, and a cut changes it.
        run("ip", "link", "add", "switch", "address", "02:00:00:00:00:01", "up", "type", "bridge")
        run("ip", "address", "add", f"{self.address}/24", "dev", "switch")

    def host(self):
        self._hosts.append(Host(len(self._hosts) + 2))
        return self._hosts[-1]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for host in self._hosts:
            host.close()
        run("ip", "link", "delete", "switch")
