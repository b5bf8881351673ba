"""How a process learns which rank it is, and where the ranks meet."""

import functools
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

import torch.distributed as dist

from horizon.errors import HorizonError, UsageError

if TYPE_CHECKING:
    from horizon.dp.followers import Followers

LOOPBACK = "127.0.0.1"
BOARD_TIMEOUT = timedelta(seconds=300)
UNEQUAL_HOSTS = "The hosts have different numbers of ranks: give each the same --nproc-per-node"

_meetings = itertools.count()


@dataclass(frozen=True)
class Seat:
    """One rank's place. Ranks are numbered host by host."""

    board: dist.Store
    """The key-value store at which the ranks meet. `store` is taken by the model's."""
    rank: int
    size: int
    local_size: int
    followers: "Followers | None" = None
    """The other ranks, if this one started them."""
    obey: Callable[[bytes], None] | None = None
    """In one of those: what makes a call that rank 0 has sent."""


def launched() -> bool:
    """Whether torchrun or accelerate launch started this process as one of several."""
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def seat_from_launcher(num_processes: int | None) -> Seat:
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
    # A launcher's board outlives restarts, and one script may make several trainers.
    prefix = f"horizon/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_meetings)}"
    return Seat(dist.PrefixStore(prefix, _launcher_board()), rank, size, local_size)


@functools.cache
def _launcher_board() -> dist.Store:
    try:
        return next(dist.rendezvous("env://", timeout=BOARD_TIMEOUT))[0]
    except (dist.DistError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise HorizonError(f"The ranks could not meet ({cause}): check MASTER_ADDR and MASTER_PORT") from error
