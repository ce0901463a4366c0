"""What can be checked of the CUDA side without a GPU."""

import sys
from types import SimpleNamespace

import pytest

from dataserver_client.device import kernels, open_device
from dataserver_client.errors import DeviceError

_CUPY_ADDS = ("-ftz=true", "--device-as-default-execution-space")


def _compiled(module, architecture):
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    program = nvrtc.createProgram(kernels.source(module), f"{module}.cu", [], [])
    try:
        nvrtc.compileProgram(
            program, [*kernels.NVRTC_OPTIONS, *_CUPY_ADDS, f"-arch={architecture}"]
        )
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    return nvrtc, program


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])
@pytest.mark.parametrize("module", kernels.MODULES)
def test_nvrtc_compiles_every_kernel(module, architecture):
    nvrtc, program = _compiled(module, architecture)
    assert b"fma." not in nvrtc.getPTX(program)
    assert "warning" not in nvrtc.getProgramLog(program)
    binary, names = nvrtc.getCUBIN(program), [x.name for x in kernels.KERNELS if x.module == module]
    assert names and all(b"\0%s\0" % name.encode() in binary for name in names)


def test_mixing_keeps_tiny_weights_though_cupy_flushes_them():
    nvrtc, program = _compiled("finishing", "sm_80")
    code = nvrtc.getPTX(program)
    assert b"mul.rn.f32" in code and b"add.rn.f32" in code


@pytest.fixture
def machine(monkeypatch):
    """Four GPUs, as far as choosing one goes. GPU n's context is 100 + n."""
    state = SimpleNamespace(context=0)

    class Failure(RuntimeError):
        pass

    runtime = SimpleNamespace(
        getDeviceCount=lambda: 4,
        getDevice=lambda: max(state.context - 100, 0),
        setDevice=lambda number: setattr(state, "context", 100 + number),
        CUDARuntimeError=Failure,
    )
    driver = SimpleNamespace(
        ctxGetCurrent=lambda: state.context,
        ctxSetCurrent=lambda context: setattr(state, "context", context),
        CUDADriverError=Failure,
    )
    state.runtime = runtime
    cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=runtime, driver=driver))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setattr("dataserver_client.device.cuda._chose_by_rank", False)
    return state


def test_which_gpu_is_meant(machine, monkeypatch):
    assert open_device("cuda", "cupy").name == "cuda:0"
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert open_device("cuda", "cupy").name == "cuda:2"
    machine.runtime.setDevice(0)
    assert open_device("cuda", "cupy").name == "cuda:0"
    cuda = SimpleNamespace(is_initialized=lambda: True, current_device=lambda: 3)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    assert open_device("cuda", "cupy").name == "cuda:3"
    assert open_device("cuda:1", "cupy").name == "cuda:1"


@pytest.mark.parametrize(
    "variables",
    [
        {"OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_LOCAL_RANK": "3", "SLURM_LOCALID": "0"},
        {"MPI_LOCALNRANKS": "4", "MPI_LOCALRANKID": "3"},
        {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "3"},
    ],
)
def test_a_launchers_local_rank_chooses_the_gpu(machine, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert open_device("cuda", "cupy").name == "cuda:3"
    machine.runtime.getDeviceCount = lambda: 1  # as with `srun --gpus-per-task=1`
    assert open_device("cuda", "cupy").name == "cuda:0"


def test_a_second_loader_follows_the_first_unless_the_script_chose_a_gpu(machine, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "2")
    cuda = SimpleNamespace(is_initialized=lambda: True, current_device=lambda: 0)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    assert open_device("cuda", "cupy").name == "cuda:0"
    for is_initialized in (False, True):  # the first loader initialises torch
        cuda.is_initialized = lambda answer=is_initialized: answer
        assert open_device("cuda", "cupy").name == "cuda:2"


@pytest.mark.parametrize("before", [0, 101, 102])
def test_the_callers_device_is_put_back(machine, before):
    machine.context, device = before, open_device("cuda:2", "cupy")
    for _ in range(2):
        with pytest.raises(DeviceError, match="cuda:2 failed: illegal"), device.selected():
            assert machine.context == 102
            raise machine.runtime.CUDARuntimeError("illegal address")
        assert machine.context == before


def test_a_missing_gpu_is_named(machine, monkeypatch):
    def no_driver():
        raise RuntimeError("cudaErrorNoDevice")

    with pytest.raises(DeviceError, match='"cuda:4" names GPU 4, but this process sees 4'):
        open_device("cuda:4", "cupy")
    monkeypatch.setenv("LOCAL_RANK", "7")
    with pytest.raises(DeviceError, match="LOCAL_RANK names GPU 7"):
        open_device("cuda", "cupy")
    with pytest.raises(DeviceError, match="cuda:N"):
        open_device("cuda:-1", "cupy")
    machine.runtime.getDeviceCount = no_driver
    with pytest.raises(DeviceError, match=r"no usable GPU \(cudaErrorNoDevice\)"):
        open_device("cuda", "cupy")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match=r"extra `cuda12`"):
        open_device("cuda", "cupy")


@pytest.mark.parametrize("remembers", [False, True])
@pytest.mark.parametrize("number", [0, 2])
def test_the_callers_next_kernel_finds_a_context(machine, number, remembers):
    """The runtime may or may not remember the device of a thread that has no context."""
    runtime, launched_on, chosen = machine.runtime, set(), [0]

    def set_device(number):
        machine.context, chosen[0] = 100 + number, number * remembers

    def launch():
        # As CuPy's _ensure_context, which acts once for each thread and GPU.
        if runtime.getDevice() not in launched_on:
            launched_on.add(runtime.getDevice())
            set_device(runtime.getDevice())
        assert machine.context, "CUDA_ERROR_INVALID_CONTEXT"

    runtime.setDevice = set_device
    runtime.getDevice = lambda: machine.context - 100 if machine.context else chosen[0]
    with open_device(f"cuda:{number}", "cupy").selected():
        launch()
    launch()
    assert runtime.getDevice() == number * remembers
