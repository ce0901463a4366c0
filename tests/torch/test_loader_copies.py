"""What torch holds for a trainer is in the Loader's workers too."""

import pytest
from torch.utils.data import TensorDataset

import torch
from dataserver_client import Loader
from support.scripts import run_script


@pytest.fixture(scope="module", autouse=True)
def running_daemon():
    with Loader([0], workers=1, timeout=60) as loader:
        len(loader)
        yield


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16])
def test_a_shared_tensor_stays_shared(dtype):
    cache = torch.zeros(6, dtype=dtype).share_memory_()
    with Loader(TensorDataset(cache[2:]), 4, output="torch", timeout=100) as loader:
        cache[3] = 7
        assert next(iter(loader))[0].tolist() == [0, 7, 0, 0]


def test_workers_know_the_default_dtype_and_rank_but_join_no_collective(tmp_path):
    script = """
    import torch, torch.distributed as dist
    from dataserver_client import Loader, UsageError, transforms as T

    def sample(index):
        return str(torch.ones(1).dtype), dist.is_initialized() and dist.get_world_size()

    early = Loader([0], transforms=T.Python(sample, "sample"), timeout=100)
    torch.set_default_dtype(torch.float64)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for loader in (early, Loader([0], transforms=T.Python(sample, "sample"), timeout=100)):
        (dtype,), (size,) = next(iter(loader))
        print(dtype, size)
    try:
        list(Loader([0], collate_fn=lambda samples: dist.barrier(), timeout=100))
    except UsageError as error:
        print(error)
    dist.destroy_process_group()
    """
    early, late, refusal = run_script(tmp_path, script).splitlines()
    assert (early, late) == ("torch.float32 1", "torch.float64 1")
    assert "cannot take part in torch.distributed's calls" in refusal
