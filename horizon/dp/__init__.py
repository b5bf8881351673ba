"""Data parallelism in which the ranks of a host map one store. Start at `ranks.py`, the interface."""

from horizon.dp.followers import follow
from horizon.dp.joining import join
from horizon.dp.ranks import Placement, Ranks

__all__ = ["Placement", "Ranks", "follow", "join"]
