"""How a process learns which rank it is, and where the ranks meet."""

import functools
import itertools
import os
from dataclasses import dataclass, field
from datetime import timedelta

import torch.distributed as dist

from horizon.dp.key_values import KeyValues
from horizon.errors import HorizonError, UsageError

RENDEZVOUS_TIMEOUT = timedelta(seconds=300)
UNEQUAL_HOSTS = "The hosts have different numbers of ranks: give each the same --nproc-per-node"

_trainers_made = itertools.count()


@dataclass(frozen=True)
class RankInfo:
    """Which rank a process is, and how it reaches the others. Ranks are numbered host by host."""

    rendezvous: dist.Store
    """The key-value store in which the process groups' members find each other."""
    heartbeats: KeyValues
    rank: int
    size: int
    local_size: int
    secret: bytes = field(default=b"", repr=False)
    """What signs the ranks' pickles. A launcher's ranks have none. See Note [Only each other]."""


def launched() -> bool:
    """Whether torchrun or accelerate launch started this process as one of several."""
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def rank_info_from_launcher(num_processes: int | None) -> RankInfo:
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"
    if missing := [name for name in names if not os.environ.get(name, "").isdecimal()]:
        raise UsageError(f"WORLD_SIZE is set, but {missing[0]} is not a number: start the ranks with torchrun")
    rank, size, local_rank, local_size, _ = (int(os.environ[name]) for name in names)
    if num_processes not in (None, local_size):
        raise UsageError(
            f"num_processes is {num_processes}, but the launcher started {local_size} on this host: "
            "make them equal, or remove num_processes"
        )
    if not local_size or size % local_size or rank % local_size != local_rank:
        raise UsageError(UNEQUAL_HOSTS)
    # A launcher's rendezvous store outlives restarts, and one script may make several trainers.
    prefix = f"horizon/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_trainers_made)}"
    rendezvous = dist.PrefixStore(prefix, _launcher_rendezvous())
    # A connection of their own: a group that waits for a member holds the other one, and would stop the watchdog.
    heartbeats = rendezvous.clone()  # type: ignore[attr-defined]
    return RankInfo(rendezvous, heartbeats, rank, size, local_size)


@functools.cache
def _launcher_rendezvous() -> dist.Store:
    try:
        return next(dist.rendezvous("env://", timeout=RENDEZVOUS_TIMEOUT))[0]
    except (dist.DistError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise HorizonError(f"The ranks could not meet ({cause}): check MASTER_ADDR and MASTER_PORT") from error
