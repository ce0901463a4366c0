import sys
from types import SimpleNamespace

import pytest

from dataserver_client.errors import UsageError
from dataserver_client.ranks import find_ranks, local_rank, local_size

TORCHRUN = {"RANK": "2", "WORLD_SIZE": "4"}


@pytest.fixture
def launch(monkeypatch):
    for name in "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delitem(sys.modules, "torch.distributed", raising=False)
    return lambda variables: [monkeypatch.setenv(*pair) for pair in variables.items()]


@pytest.mark.parametrize(
    ("variables", "arguments", "expected"),
    [
        ({}, (None, None), (0, 1)),
        ({}, (1, 2), (1, 2)),
        ({"SLURM_PROCID": "2", "SLURM_NTASKS": "4"}, (None, None), (0, 1)),
        ({"RANK": "-1", "WORLD_SIZE": "4"}, (None, None), (0, 1)),
        (TORCHRUN, (None, None), (2, 4)),
        (TORCHRUN, (None, 4), (2, 4)),
        (TORCHRUN, (3, None), (3, 4)),
        (TORCHRUN, (0, 2), (0, 2)),
        (TORCHRUN, (None, 1), (0, 1)),
    ],
)
def test_arguments_come_before_the_launcher(launch, variables, arguments, expected):
    launch(variables)
    assert find_ranks(*arguments) == expected


@pytest.mark.parametrize(
    ("variables", "arguments"),
    [({}, (None, 2)), ({}, (1, None)), ({}, (2, 2)), (TORCHRUN, (None, 8))],
)
def test_a_guess_that_could_lose_records_is_refused(launch, variables, arguments):
    launch(variables)
    with pytest.raises(UsageError, match="world_size"):
        find_ranks(*arguments)


@pytest.mark.parametrize(("initialized", "expected"), [(True, (1, 3)), (False, (2, 4))])
def test_a_process_group_comes_before_the_variables(launch, monkeypatch, initialized, expected):
    launch(TORCHRUN)
    distributed = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: initialized,
        get_rank=lambda: 1,
        get_world_size=lambda: 3,
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", distributed)
    assert find_ranks(None, None) == expected


def test_the_ranks_on_this_host(launch):
    assert (local_size(8), local_rank()) == (8, None)
    launch({"MASTER_ADDR": "node0"})
    assert local_size(8) == 1
    launch({"LOCAL_WORLD_SIZE": "4", "LOCAL_RANK": "3"})
    assert (local_size(8), local_size(1), local_rank()) == (4, 1, 3)
