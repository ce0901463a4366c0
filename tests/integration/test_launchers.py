"""Tasks of mpirun and srun. This process plays the launcher, and sets the variables."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import pytest

from dataserver.engine import machine
from dataserver_client.launchers import find_launch
from dataserver_client.ranks import find_ranks, local_size
from support.daemon import eventually, is_running

pytestmark = pytest.mark.slow

CORES = sorted(os.sched_getaffinity(0))
TASK = """
import json, os, sys
os.sched_setaffinity(0, [int(sys.argv[1])])
import numpy as np
from dataserver_client import Loader
from dataserver_client.connection.control import ask
from dataserver_client.connection.embedded import job_endpoint
from dataserver_client.protocol.messages import Status

loader = None
for line in sys.stdin:
    variables, options = json.loads(line)
    os.environ.update(variables)
    loader = loader or Loader({"x": np.arange(24)}, 1, **options)
    seen = [int(batch.x[0]) for batch in loader]
    status = ask(job_endpoint(), Status()).status
    cores = [sorted(os.sched_getaffinity(pid)) for pid in status["workers"]["pids"]]
    found = {"seen": seen, "daemon": status["pid"], "workers": status["workers"]["limit"]}
    print(json.dumps({**found, "cores": cores}), flush=True)
"""


def open_mpi(job, size=2, local=2):
    sizes = {"OMPI_COMM_WORLD_SIZE": size, "OMPI_COMM_WORLD_LOCAL_SIZE": local}
    return {"PMIX_NAMESPACE": job, **sizes}


def hydra(job, size=2, local=2):
    return {"PMI_SIZE": size, "MPI_LOCALNRANKS": local}


def pmix(job, size=2, local=2):
    return {"PMIX_NAMESPACE": job}


def srun(job, size=2, local=2):
    sizes = {
        "SLURM_STEP_NUM_TASKS": size,
        "SLURM_STEP_TASKS_PER_NODE": f"{local}(x{size // local})",
    }
    return {"SLURM_JOB_ID": job, "SLURM_STEP_ID": 0, "SLURM_NODEID": 0, **sizes}


def text(variables):
    return {name: str(value) for name, value in variables.items()}


class Task:
    """It runs under a wrapper script, as many do."""

    def __init__(self, variables, core):
        self.process = subprocess.Popen(
            ["sh", "-c", '"$@"; exit', "-", sys.executable, "-c", TASK, str(core)],
            env={**os.environ, **text(variables)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def epoch(self, options=None, **variables):
        print(json.dumps([text(variables), options or {}]), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, self.process.stderr.read()
        return json.loads(line)

    def leave(self):
        self.process.stdin.close()
        assert self.process.wait(30) == 0


@pytest.fixture
def start():
    def kill(process):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    def start(variables, core=CORES[0]):
        task = Task(variables, core)
        stack.callback(kill, stack.enter_context(task.process))
        return task

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def job():
    return int.from_bytes(os.urandom(3))


def warnings_of(*tasks):
    """The pipes stay open until the daemon has ended too."""
    for task in tasks:
        task.leave()
    return "".join(task.process.stderr.read() for task in tasks)


@pytest.mark.parametrize("launcher", [open_mpi, hydra, pmix, srun])
def test_ranks_share_a_daemon_that_has_all_the_cores(start, job, launcher):
    tasks = [start(launcher(job)) for _ in range(2)]
    first, second = (task.epoch(RANK=n, WORLD_SIZE=2) for n, task in enumerate(tasks))
    assert sorted(first["seen"] + second["seen"]) == list(range(24))
    assert first["daemon"] == second["daemon"]
    assert first["cores"][0] == CORES and first["workers"] == machine.cores()
    assert warnings_of(*tasks) == ""


@pytest.mark.parametrize("launcher", [open_mpi, hydra, pmix, srun])
def test_ranks_on_other_hosts_are_not_missed(start, job, launcher):
    task = start(launcher(job, 2, 1))
    assert len(task.epoch(RANK=1, WORLD_SIZE=2)["seen"]) == 12
    assert warnings_of(task) == ""


def test_a_rank_that_reads_alone_is_still_warned(start, job):
    task = start(srun(job))
    task.epoch(RANK=1, WORLD_SIZE=2)
    assert "only rank 1 of 2" in warnings_of(task)


def test_the_daemon_waits_for_a_rank_that_begins_after_another_has_ended(start, job):
    early, late = start(srun(job)), start(srun(job))
    daemon = early.epoch(RANK=0, WORLD_SIZE=2)["daemon"]
    early.leave()
    time.sleep(0.5)
    assert late.epoch(RANK=1, WORLD_SIZE=2)["daemon"] == daemon
    assert warnings_of(early, late) == ""


def test_a_daemon_that_is_killed_with_its_task_is_replaced(start, job):
    first, second = start(srun(job)), start(srun(job))
    daemon = first.epoch(RANK=0, WORLD_SIZE=2)["daemon"]
    seen = second.epoch(RANK=1, WORLD_SIZE=2)["seen"]
    first.leave()
    os.kill(daemon, signal.SIGKILL)
    eventually(lambda: not is_running(daemon))
    assert second.epoch()["seen"] == seen
    assert "only rank" not in warnings_of(second)


@pytest.mark.parametrize("options", [{}, {"queue": "q"}])
def test_independent_tasks_each_read_everything(start, job, options):
    tasks = [start(srun(job) | {"SLURM_PROCID": n}) for n in range(2)]
    found = [task.epoch({**options, "seed": n}) for n, task in enumerate(tasks)]
    assert [each["seen"] for each in found] == [list(range(24))] * 2


def test_tasks_may_be_ranks_of_separate_jobs_with_other_seeds(start, job):
    for n, task in enumerate([start(srun(job, 4)), start(srun(job, 4))]):
        assert len(task.epoch({"seed": n}, RANK=n, WORLD_SIZE=2)["seen"]) == 12


def test_other_launches_have_other_daemons(start, job):
    launches = [srun(job), srun(job) | {"SLURM_STEP_ID": 1}, srun(job) | open_mpi(job)]
    assert len({start(variables).epoch()["daemon"] for variables in launches}) == 3


@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
class TestCores:
    @pytest.mark.parametrize(
        "variables", [{}, {"SLURM_JOB_ID": 1, "SLURM_NTASKS": 4}, srun(1, 1, 1)]
    )
    def test_a_lone_process_keeps_its_taskset(self, start, variables):
        found = start(variables).epoch()
        assert (found["cores"], found["workers"]) == ([CORES[:1]], 1)

    def test_slurms_binding_of_the_step_is_kept(self, start, job):
        masks = {"SLURM_CPU_BIND_LIST": f"{1 << CORES[0]:#x},{1 << CORES[0]:#x}"}
        assert start(srun(job) | masks).epoch()["cores"] == [CORES[:1]]

    def test_each_rank_of_torchrun_brings_its_cores(self, start, job):
        shared = {"TORCHELASTIC_RUN_ID": job, "MASTER_PORT": 1, "LOCAL_RANK": 0}
        assert start(shared, CORES[0]).epoch()["cores"] == [CORES[:1]]
        found = start(shared, CORES[1]).epoch()
        assert found["cores"][0] == CORES[:2] and found["workers"] == min(machine.cores(), 2)


def test_slurms_lists(monkeypatch):
    variables = {"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_CPU_BIND_LIST": "0x03,0x30*2"}
    for name, value in text(srun(1, 11, 11) | variables).items():
        monkeypatch.setenv(name, value)
    assert (local_size(11), local_size(2), find_ranks(None, None)) == (4, 1, (0, 1))
    assert find_launch().cores() == {0, 1, 4, 5}
    monkeypatch.setenv("SLURM_NODEID", "2")
    assert local_size(11) == 3


def test_a_loader_that_outlives_its_job_says_that_it_reads_only_a_part(start):
    task = start({"RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 1})
    assert task.epoch()["seen"] == task.epoch(WORLD_SIZE=1)["seen"]
    assert "began as rank 0 of 2" in warnings_of(task)
