"""install(), with the real timm, Accelerate and Trainer. The cases are in frameworks_job.py."""

from pathlib import Path

import pytest

from support.data import write_folder
from support.launching import torchrun
from support.scripts import run_script

pytestmark = pytest.mark.timeout(600)

JOB = Path(__file__).with_name("frameworks_job.py")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write_folder(tmp_path / "pictures", 16, classes=16)
    return tmp_path


def test_one_process_that_installs_before_its_imports(folder):
    output = run_script(folder, JOB.read_text(), "before", timeout=500, OMP_NUM_THREADS="1")
    assert output.count("PASSED") == JOB.read_text().count("@case")


def test_two_ranks_that_install_after_their_imports(folder):
    output = torchrun(folder, 2, JOB, "after", timeout=500)
    assert output.count("PASSED") == 2 * JOB.read_text().count("@case")


def test_a_library_that_cannot_be_handled_is_named_and_left_alone(tmp_path):
    for package, version in (("accelerate", "2.0.1"), ("transformers", "5.0.0")):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text(f"__version__ = {version!r}")
    (tmp_path / "transformers" / "trainer.py").write_text("")
    script = """
    import warnings
    from dataserver_client.torch import install

    warnings.showwarning = lambda message, *where: print(message)
    import accelerate
    install()
    install()
    import transformers.trainer
    """
    too_new, changed = run_script(tmp_path, script).splitlines()
    assert (
        "cannot handle accelerate 2.0.1, as it supports only the versions from 1.0 up to 1.x"
        in too_new
    )
    assert "cannot handle transformers 5.0.0, as a part that it relies on has changed" in changed
