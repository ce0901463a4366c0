import pytest

from dataserver.native import extension


def switch_to(name, monkeypatch):
    compiled = extension.compiled
    if name == "python":
        monkeypatch.setattr(extension, "compiled", None)
        yield name
        return
    if not compiled:
        pytest.skip("the extension is not built, or is switched off")
    try:
        if compiled.use_avx2(name == "avx2") != (name == "avx2"):
            pytest.skip("this CPU has no AVX2")
        yield name
    finally:
        compiled.use_avx2(extension.MODE == "avx2")


@pytest.fixture(params=["avx2", "plain", "python"])
def any_mode(request, monkeypatch):
    """Runs the test on each implementation. All face the same reference, so all are equal."""
    yield from switch_to(request.param, monkeypatch)


@pytest.fixture(params=["avx2", "plain"])
def c_mode(request, monkeypatch):
    yield from switch_to(request.param, monkeypatch)
