"""Checks the deployment files with their own tools."""

import subprocess
import sysconfig
from pathlib import Path

import pytest

from support.deployed import ROOT


def check(tool, *arguments):
    program = Path(sysconfig.get_path("scripts"), tool)
    if not program.exists():
        pytest.skip(f"{tool} is not installed; `make test-container` installs it")
    return subprocess.run([program, *arguments], capture_output=True, text=True, timeout=60)


def test_hadolint_has_nothing_to_say():
    done = check("hadolint", "--failure-threshold=style", ROOT / "Dockerfile")
    assert done.returncode == 0, done.stdout


def test_the_manifest_fits_the_schema_which_notices_a_misspelling(tmp_path):
    manifest = ROOT / "deploy/kubernetes.yaml"
    done = check("kubernetes-validate", "--strict", manifest)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("passed for resource") == 3
    misspelt = tmp_path / "misspelt.yaml"
    misspelt.write_text(manifest.read_text().replace("livenessProbe", "livelinessProbe"))
    assert check("kubernetes-validate", "--strict", misspelt).returncode != 0
