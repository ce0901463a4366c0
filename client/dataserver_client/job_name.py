"""Names a job, so that a daemon that serves many can tell which ranks belong together."""

import hashlib
import os
import socket
import sys

_LOOPBACK = ("", "localhost", "127.0.0.1", "::1")
_FIRST_IMPORTER = os.getpid()  # a forked child inherits it, and so joins its parent's job


def job_name() -> str:
    """A name that all ranks of one launch share, on any host. A later launch may reuse it."""
    return hashlib.sha256(ascii(_launch()).encode()).hexdigest()[:16]


def _launch() -> tuple[object, ...]:
    variable = os.environ.get
    if port := variable("MASTER_PORT"):
        address = variable("MASTER_ADDR", "")
        host = socket.gethostname() if address in _LOOPBACK else address
        return host, port, variable("TORCHELASTIC_RUN_ID")
    if namespace := variable("PMIX_NAMESPACE") or variable("OMPI_MCA_ess_base_jobid"):
        return (namespace,)
    if variable("SLURM_STEP_ID") and variable("SLURM_STEP_NUM_TASKS", "1") != "1":
        return variable("SLURM_JOB_ID"), variable("SLURM_STEP_ID")
    processes = sys.modules.get("multiprocessing")
    parent = processes.parent_process() if processes else None
    return socket.gethostname(), parent.pid if parent else _FIRST_IMPORTER
