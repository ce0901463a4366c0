import os
import subprocess
import sys

import pytest

from dataserver.native import extension


def mode_under(choice, prelude=""):
    script = prelude + "from dataserver.native import MODE; print(MODE)"
    environment = os.environ | {"DATASERVER_NATIVE": choice}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=environment, text=True, timeout=60).strip()


def test_the_extension_can_be_switched_off():
    assert mode_under("0") == "python"


@pytest.mark.skipif(not extension.compiled, reason="the extension is not in use")
def test_vector_code_can_be_switched_off():
    assert mode_under("plain") == "plain"


def test_a_missing_extension_means_python():
    assert (
        mode_under("", "import sys; sys.modules['dataserver.native._native'] = None;") == "python"
    )
