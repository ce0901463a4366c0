"""Finds this process's place in a job, and names the job for a daemon that serves many."""

import hashlib
import os
import socket
import sys
from typing import NamedTuple

from dataserver_client.errors import UsageError
from dataserver_client.launchers import Launch, find_launch, whole_variable

_LOOPBACK = ("", "localhost", "127.0.0.1", "::1")
_FIRST_IMPORTER = os.getpid()  # a forked child inherits it, and so joins its parent's job


class Ranks(NamedTuple):
    rank: int
    world_size: int


def _launched() -> Ranks | None:
    """The variables of Slurm and MPI are not looked at, since their tasks may be independent."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Ranks(distributed.get_rank(), distributed.get_world_size())
    rank, world_size = whole_variable("RANK"), whole_variable("WORLD_SIZE")
    return None if rank is None or world_size is None else Ranks(rank, world_size)


def find_ranks(rank: int | None, world_size: int | None) -> Ranks:
    """Take the ranks from the arguments, torch.distributed or torchrun, or else return 0 of 1."""
    launched = _launched()
    if world_size is None:
        world_size = launched.world_size if launched else 1
    if rank is None:
        if world_size > 1 and not launched:
            raise UsageError(
                f"world_size is {world_size}, but no rank is known. Pass rank=, or call "
                "torch.distributed.init_process_group first"
            )
        if launched and world_size not in (1, launched.world_size):
            raise UsageError(
                f"world_size is {world_size}, but the job has {launched.world_size} ranks. Pass "
                "rank= too, or leave world_size out"
            )
        rank = launched.rank if launched and world_size > 1 else 0
    if rank >= world_size:
        raise UsageError(
            f"rank must be less than world_size, but rank is {rank} and world_size is {world_size}"
        )
    return Ranks(rank, world_size)


def local_size(world_size: int) -> int:
    """How many of the ranks must run on this host, as far as can be told."""
    known = whole_variable("LOCAL_WORLD_SIZE")
    if known is not None:
        return min(known, world_size)
    if launch := find_launch():
        # If its tasks are not the ranks, nothing says where those run.
        return min(launch.local_size or 1, world_size) if _are_ranks(launch, world_size) else 1
    on_this_host = os.environ.get("MASTER_ADDR", "localhost") in ("localhost", "127.0.0.1", "::1")
    return world_size if on_this_host else 1


def program_name() -> str:
    """A name shared by a process and its children, and by the ranks of one torch launch."""
    if "MASTER_PORT" in os.environ and "LOCAL_RANK" in os.environ:
        names = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")
        return ":".join(os.environ.get(name, "") for name in names)
    return str(_spawning_process() or _FIRST_IMPORTER)


def job_name() -> str:
    """A name that all ranks of one launch share, on any host. A later launch may reuse it."""
    return hashlib.sha256(ascii(_job_identity()).encode()).hexdigest()[:16]


def _job_identity() -> tuple[object, ...]:
    variable = os.environ.get
    if port := variable("MASTER_PORT"):
        address = variable("MASTER_ADDR", "")
        host = socket.gethostname() if address in _LOOPBACK else address
        return host, port, variable("TORCHELASTIC_RUN_ID")
    if namespace := variable("PMIX_NAMESPACE") or variable("OMPI_MCA_ess_base_jobid"):
        return (namespace,)
    if variable("SLURM_STEP_ID") and variable("SLURM_STEP_NUM_TASKS", "1") != "1":
        return variable("SLURM_JOB_ID"), variable("SLURM_STEP_ID")
    return socket.gethostname(), _spawning_process() or _FIRST_IMPORTER


def group_in_launch(world_size: int) -> str:
    """Tells apart the separate jobs that the tasks of one mpirun or srun may form."""
    launch = find_launch()
    return "" if launch is None or _are_ranks(launch, world_size) else program_name()


def _are_ranks(launch: Launch, world_size: int) -> bool:
    return launch.size in (None, world_size) and not _spawning_process()


def _spawning_process() -> int | None:
    processes = sys.modules.get("multiprocessing")
    parent = processes.parent_process() if processes else None
    return parent.pid if parent else None


def local_rank() -> int | None:
    return whole_variable("LOCAL_RANK")
