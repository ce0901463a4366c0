import http.client
import json
import logging
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from dataserver.engine.loop import Loop
from dataserver.service import http as port_module
from dataserver.service.access_log import LogThrottle
from dataserver.service.logs import PlainFormatter
from dataserver_client.connection.control import ask
from dataserver_client.protocol.messages import Status
from support.daemon import COMMAND, Daemon, command, digests, eventually, is_running
from support.data import write_folder

pytestmark = pytest.mark.slow

ODD = 'a"\\\x1b[2J\nb'


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """A daemon that has served one epoch, with a bad record, under awkward names."""
    folder = write_folder(tmp_path_factory.mktemp("photos"), 5, classes=0, size=(16, 16))
    (folder / f"{ODD}.jpg").write_bytes(b"\xff\xd8\xff no picture")
    with Daemon(f"{ODD}={folder}", "--http=0", "--log-format=json") as daemon:
        digests(daemon.loader(ODD, batch_size=3, on_error="skip"))
        eventually(lambda: '"close"' in daemon.log)
        daemon.port = int(re.search(r"http://127.0.0.1:(\d+)", daemon.log)[1])
        yield daemon


def test_health_and_metrics(used):
    assert get(used.port, "/health") == (200, "ok\n")
    assert get(used.port, "/")[0] == 404
    text = get(used.port, "/metrics")[1]
    samples = {s.name: s for family in text_string_to_metric_families(text) for s in family.samples}
    assert samples["dataserver_batches_total"].value == used.status()["totals"]["batches"] >= 2
    assert samples["dataserver_bad_records_total"].value >= 1
    assert samples["dataserver_dataset_records"][1:3] == ({"dataset": 'a"\\\\x1b[2J\\nb'}, 6)
    manual = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    names = [name.removeprefix("dataserver_") for name in samples if name.startswith("dataserver")]
    assert [name for name in names if f"`{name}" not in manual] == []


def test_idle_connections_do_not_keep_a_health_check_out(used):
    idle = [socket.create_connection(("127.0.0.1", used.port), 20) for _ in range(40)]
    assert get(used.port, "/health")[0] == 200
    for connection in idle:
        connection.close()


@pytest.mark.parametrize(
    ("turning", "state", "failure", "reason"),
    [
        (False, "ready", None, "loop"),
        (True, "opening", None, "open"),
        (True, "ready", "x", "worker"),
    ],
)
def test_health_fails_unless_it_can_serve(monkeypatch, turning, state, failure, reason):
    loop = Loop()
    monkeypatch.setattr(port_module, "_ANSWER_S", 0.05)
    if turning:
        monkeypatch.setattr(loop, "post", lambda callback: callback())
    status = {"datasets": {"a": {"state": state}}, "workers": {"failure": failure}}
    with port_module.HttpServer("127.0.0.1", 0, loop) as port, port.serving(lambda: status):
        code, text = get(port.server_address[1], "/health")
    assert code == 503
    assert reason in text


def test_the_json_log_tells_of_clients_and_bad_records(used):
    assert "\x1b" not in used.log
    events = {entry.get("event"): entry for entry in map(json.loads, used.log.splitlines())}
    assert (events["open"]["pid"], events["open"]["dataset"]) == (os.getpid(), ODD)
    assert events["bad_record"]["key"] == f"{ODD}.jpg"
    assert events["close"]["batches"] >= 2


def test_the_plain_log_keeps_to_one_line_and_counts_a_flood(caplog):
    record = logging.makeLogRecord({"msg": "met %s", "args": (ODD,)})
    assert PlainFormatter().format(record).endswith('met a"\\\\x1b[2J\\nb')
    throttle = LogThrottle()
    assert sum(throttle.filter(record) for _ in range(1000)) == 60
    assert throttle.filter(logging.makeLogRecord({"msg": "another kind"}))
    throttle.flush()
    assert "left out 940 lines" in caplog.text
    assert throttle.filter(record)


def test_watch_goes_on_until_interrupted(used):
    arguments = [*COMMAND, "status", "--watch", "--json", "--server", used.endpoint]
    with subprocess.Popen(
        arguments,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as watcher:
        first, second = (json.loads(watcher.stdout.readline()) for _ in range(2))
        watcher.send_signal(signal.SIGINT)
        assert watcher.wait(20) == 0
    assert second["uptime_s"] > first["uptime_s"]


def test_detach_returns_once_it_serves_and_fails_as_the_daemon_does(numbers, short):
    log, endpoint = short / "logs/log", f"ipc://{short}/s"
    options = ["--detach", "--log-file", log, "--listen", endpoint]
    missing = command("serve", f"n={short}/nothing", *options)
    assert missing.returncode == 1
    assert f"{short}/nothing" in missing.stderr
    assert f"{short}/nothing" in log.read_text()
    assert command("serve", f"n={numbers}", "--memory=lots", *options).returncode == 2

    started = command("serve", f"n={numbers}", *options)
    assert started.returncode == 0
    pid = int(re.search(r"process (\d+)", started.stderr)[1])
    try:
        assert ask(endpoint, Status()).status["datasets"]["n"]["state"] == "ready"
        assert os.getsid(pid) == pid
        assert endpoint in started.stderr
        second = command("serve", f"n={numbers}", *options)
        assert second.returncode == 1
        assert "already listening" in second.stderr
    finally:
        os.kill(pid, signal.SIGTERM)
    eventually(lambda: not is_running(pid))
    assert log.read_text().endswith("stopped\n")


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_systemd_is_told_and_a_signal_leaves_nothing(numbers, short, ending):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(short / "notify"))
        systemd.settimeout(20)
        env = {"NOTIFY_SOCKET": str(short / "notify"), "WATCHDOG_USEC": "60000000"}
        with Daemon(
            f"n={numbers}",
            "--http=0",
            env={**env, "DATASERVER_RUNTIME_DIR": str(short)},
            preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
        ) as daemon:
            assert [systemd.recv(99), systemd.recv(99)] == [b"WATCHDOG=1", b"READY=1"]
            with daemon.loader("n", batch_size=2) as loader:
                next(iter(loader))
                workers = daemon.workers()
                daemon.process.send_signal(ending)
                assert daemon.process.wait(20) == 0
            assert systemd.recv(99) == b"STOPPING=1"
            assert not any(map(is_running, workers))
            assert os.listdir(daemon.folder) + os.listdir(short) == ["log", "notify"]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_the_unit_is_valid_and_hardened(tmp_path):
    text = (Path(__file__).parents[2] / "deploy/dataserver.service").read_text()
    unit = tmp_path / "dataserver.service"
    unit.write_text(text.replace("/opt/dataserver/bin/dataserver", sys.executable))
    for check in (
        ["verify", "--recursive-errors=no"],
        ["security", "--offline=1", "--threshold=25"],
    ):
        result = subprocess.run(["systemd-analyze", *check, unit], capture_output=True, timeout=60)
        assert result.returncode == 0, result


def test_version():
    assert re.fullmatch(r"dataserver .+, protocol 1\n", command("--version").stdout)


def test_the_embedded_daemon_imports_nothing_heavy():
    code = "import sys, dataserver.service.embedded; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    assert not {"pydantic", "typer", "prometheus_client", "http.server"} & set(modules)
