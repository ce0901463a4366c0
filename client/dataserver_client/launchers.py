"""Recognises the tasks that one mpirun or srun started, which need not be ranks of one job."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch and interactive steps from here
_MOST_ANCESTORS = 64
# Each key is the variable that identifies a launcher. Its values number the tasks on a host.
_LOCAL_RANKS = {
    "OMPI_COMM_WORLD_SIZE": ("OMPI_COMM_WORLD_LOCAL_RANK",),
    "MPI_LOCALNRANKS": ("MPI_LOCALRANKID",),
    "SLURM_STEP_ID": ("SLURM_LOCALID",),
    "SLURM_STEPID": ("SLURM_LOCALID",),
}
_OTHER_LOCAL_RANKS = ("PMI_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_RANK")


@dataclass(frozen=True)
class Launch:
    """What the environment says about the launch that this process is a task of."""

    variable: str  # the launcher sets it for its tasks, and does not have it itself
    name: str  # empty if the launcher gives none
    size: int | None
    local_size: int | None
    bound_cores: frozenset[int] = frozenset()  # of all tasks on this host, if the launcher says

    def identity(self) -> str:
        """A name that is the same for all its tasks on this host."""
        return f"{self.variable}:{self.name or self.launcher()}"

    def local_rank(self) -> int | None:
        """This task's number among those on its host."""
        return whole_variable(*_LOCAL_RANKS.get(self.variable, _OTHER_LOCAL_RANKS))

    def launcher(self) -> int:
        """The process that started this host's tasks, perhaps through wrapper scripts."""
        process = os.getppid()
        for _ in range(_MOST_ANCESTORS):
            if not self._is_task(process) or not (parent := _parent(process)):
                break
            process = parent
        return process

    def cores(self) -> frozenset[int]:
        """The cores that the whole launch may use on this host, or none if they are unknown."""
        if self.bound_cores:  # slurmstepd itself may run on the cores of other jobs too
            return self.bound_cores
        try:
            return frozenset(os.sched_getaffinity(self.launcher()))
        except (AttributeError, OSError):
            return frozenset()

    def tasks(self, launcher: int) -> set[int]:
        """The launcher's tasks that are running now."""
        children: set[int] = set()
        with contextlib.suppress(OSError):
            for file in Path(f"/proc/{launcher}/task").glob("*/children"):
                children.update(map(int, file.read_text().split()))
        return set(filter(self._is_task, children - {os.getpid()}))

    def _is_task(self, process: int) -> bool:
        try:
            environment = Path(f"/proc/{process}/environ").read_bytes()
        except OSError:
            return False
        return f"\0{self.variable}=".encode() in b"\0" + environment


def whole_variable(*names: str) -> int | None:
    """The first of these environment variables that holds a whole number."""
    values = (os.environ.get(name, "") for name in names)
    return next((int(value) for value in values if value.isdecimal()), None)


def find_launch() -> Launch | None:
    """Return None for a single process, and under torchrun, whose own ranks are the job."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return None
    # An mpirun inside a Slurm job passes Slurm's variables on, and srun may set those of PMI.
    launch = _open_mpi() or _hydra() or _srun() or _pmi()
    bound_by_mpirun = "OMPI_MCA_orte_bound_at_launch" in os.environ
    return launch if launch and (launch.size != 1 or bound_by_mpirun) else None


def _open_mpi() -> Launch | None:
    if (size := whole_variable("OMPI_COMM_WORLD_SIZE")) is None:
        return None
    name = os.environ.get("PMIX_NAMESPACE") or str(whole_variable("OMPI_MCA_ess_base_jobid") or "")
    return Launch("OMPI_COMM_WORLD_SIZE", name, size, whole_variable("OMPI_COMM_WORLD_LOCAL_SIZE"))


def _hydra() -> Launch | None:
    if (local_size := whole_variable("MPI_LOCALNRANKS")) is None:
        return None
    return Launch("MPI_LOCALNRANKS", "", whole_variable("PMI_SIZE"), local_size)


def _srun() -> Launch | None:
    """Only a real job step counts, and neither a batch script nor an interactive terminal."""
    step = whole_variable("SLURM_STEP_ID", "SLURM_STEPID")
    if step is None or step >= _FIRST_SPECIAL_STEP or "SLURM_PTY_PORT" in os.environ:
        return None
    variable = "SLURM_STEP_ID" if "SLURM_STEP_ID" in os.environ else "SLURM_STEPID"
    name = f"{whole_variable('SLURM_JOB_ID', 'SLURM_JOBID')}.{step}"
    size = whole_variable("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1
    return Launch(variable, name, size, _slurm_local_size(size), _slurm_cores())


def _slurm_local_size(size: int) -> int | None:
    counts: list[int] = []  # written as in "4(x2),3"
    written = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for count, hosts in re.findall(r"(\d+)(?:\(x(\d{1,6})\))?", written):
        counts += [int(count)] * int(hosts or 1)
    host = whole_variable("SLURM_NODEID") or 0
    if host < len(counts):
        return counts[host]
    return size if whole_variable("SLURM_STEP_NUM_NODES", "SLURM_NNODES") == 1 else None


def _slurm_cores() -> frozenset[int]:
    """Each task has a hexadecimal mask, or the number of one core."""
    kind = os.environ.get("SLURM_CPU_BIND_TYPE", "mask_cpu")
    entries = [x.partition("*")[0] for x in os.environ.get("SLURM_CPU_BIND_LIST", "").split(",")]
    with contextlib.suppress(ValueError):
        if kind.startswith("map_cpu"):
            return frozenset(int(entry, 16 if "x" in entry else 10) for entry in entries)
        if kind.startswith("mask_cpu"):
            masks = [int(entry, 16) for entry in entries]
            return frozenset(n for m in masks for n in range(m.bit_length()) if m >> n & 1)
    return frozenset()


def _pmi() -> Launch | None:
    if namespace := os.environ.get("PMIX_NAMESPACE"):
        return Launch("PMIX_NAMESPACE", namespace, whole_variable("PMIX_SIZE", "PMI_SIZE"), None)
    if (size := whole_variable("PMI_SIZE")) is None:
        return None
    name = os.environ.get("PMI_JOBID", "")
    return Launch("PMI_SIZE", name, size, whole_variable("PMI_LOCAL_SIZE"))


def _parent(process: int) -> int:
    try:
        return int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b") ")[2].split()[1])
    except (OSError, IndexError):
        return 0
