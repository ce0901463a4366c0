"""Finds this process's place in a job."""

import os
import sys
from typing import NamedTuple

from dataserver_client.errors import UsageError


class Ranks(NamedTuple):
    rank: int
    world_size: int


def _variable(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else None


def _launched() -> Ranks | None:
    """Slurm's variables are not looked at: it sets them for a lone process too."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Ranks(distributed.get_rank(), distributed.get_world_size())
    rank, world_size = _variable("RANK"), _variable("WORLD_SIZE")
    return None if rank is None or world_size is None else Ranks(rank, world_size)


def find_ranks(rank: int | None, world_size: int | None) -> Ranks:
    """The arguments where given, or else torch.distributed's, or torchrun's, or 0 of 1."""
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
        raise UsageError(f"rank {rank} needs a world_size above it, not {world_size}")
    return Ranks(rank, world_size)


def local_size(world_size: int) -> int:
    """How many of the ranks must run on this host, as far as can be told."""
    known = _variable("LOCAL_WORLD_SIZE")
    if known is not None:
        return min(known, world_size)
    on_this_host = os.environ.get("MASTER_ADDR", "localhost") in ("localhost", "127.0.0.1", "::1")
    return world_size if on_this_host else 1


def local_rank() -> int | None:
    return _variable("LOCAL_RANK")
