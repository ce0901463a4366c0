"""`dataserver check-gpu`, on the emulated device and on the simulated one."""

import subprocess

import numpy as np
import pytest
from typer.testing import CliRunner

from dataserver.cli import app
from dataserver.cli.gpu import checks, rates, samples
from dataserver_client.device import decode_work, ring
from support.daemon import COMMAND
from support.data import image_file, picture, write_folder
from support.routes import needs_compiler
from support.simulated_device import SimulatedDevice

pytestmark = [needs_compiler, pytest.mark.slow]


def check_gpu(*arguments):
    command = [*COMMAND, "check-gpu", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=110)


def test_the_emulated_device_gets_its_bytes_checked_and_no_rate():
    done = check_gpu("--device", "emulated")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("the same bytes") == 2 * len(checks._RECIPES) + len(checks._MIXING)
    assert "not a GPU's" in done.stdout and "target" not in done.stdout


def test_without_a_card_it_fails_and_names_the_way_out(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = check_gpu()
    assert done.returncode == 1 and "--device emulated" in done.stderr and not done.stdout


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Runs the command on the simulated device, with little work."""
    device = SimulatedDevice()
    monkeypatch.setattr("dataserver_client.device.open_device", lambda name, output: device)
    for module, name, value in [
        (checks, "_ORDER_BATCHES", 12),
        (checks, "_RECIPES", dict(list(checks._RECIPES.items())[-1:])),
        (checks, "_MIXING", {}),
        (rates, "BATCH", 2),
        (rates, "_WARM_UP", 1),
        (rates, "_optional", lambda module, measure: "not measured"),
        (samples, "MANY", 12),
    ]:
        monkeypatch.setattr(module, name, value)
    folder = write_folder(tmp_path / "photos", 4)
    yield (
        device,
        lambda data=folder: CliRunner().invoke(app, ["check-gpu", str(data), "--seconds=0.01"]),
    )
    device.shut_down()


def test_a_card_gets_its_streams_checked_and_its_rates_measured(card):
    device, run = card
    result = run()
    assert result.exit_code == 0 and not device.faults, result.output
    assert "stream lags: all correct" in result.output and result.output.count("(target: ") == 6


def test_a_missing_wait_between_streams_fails_the_check(card, monkeypatch):
    device, run = card
    device.caller_lag_s, start = 0.2, ring.Transfer.start
    with device.selected():
        never = device.new_event()
    monkeypatch.setattr(
        ring.Transfer, "start", lambda self, copies, after, keep: start(self, copies, never, keep)
    )
    monkeypatch.setattr(checks, "same_bytes", lambda *arguments, **options: True)
    result = run()
    assert result.exit_code == 1 and "WRONG" in result.output and "target" not in result.output


def test_wrong_pixels_fail_the_check(card, monkeypatch):
    monkeypatch.setattr(decode_work, "check_device", lambda *arguments: None)
    monkeypatch.setattr(checks.kernels, "DECODE", checks.kernels.DECODE[::2])
    result = card[1]()
    assert result.exit_code == 1 and "DIFFERENT BYTES" in result.output


def test_data_that_the_kernels_never_see_proves_nothing(card, tmp_path):
    (tmp_path / "png").mkdir()
    (tmp_path / "png/a.png").write_bytes(image_file(np.asarray(picture(0, 60, 60)), "png"))
    result = card[1](tmp_path / "png")
    assert result.exit_code == 1 and "decoded none of its records (not a JPEG" in result.output
