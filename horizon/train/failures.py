"""Raising one rank's failure on all ranks at the same point, so that they can still save a checkpoint together."""

from collections.abc import Sequence

from horizon.dp import Ranks
from horizon.errors import HorizonError, first_paragraph

_MARK = "_raised_on_all_ranks"


def raise_together(ranks: Ranks, failure: Exception | None, what: str = "failed") -> None:
    """All ranks call this. If any has a `failure`, it raises that, and the others an error that names it."""
    raise_if_any(failure, ranks.gather(describe(failure)), what)


def describe(failure: Exception | None) -> str | None:
    return None if failure is None else f"{type(failure).__name__}: {first_paragraph(failure)}"


def raise_if_any(failure: Exception | None, causes: Sequence[str | None], what: str = "failed") -> None:
    """The same, for a caller that has gathered each rank's `describe` along with other values."""
    for rank, cause in enumerate(causes):
        if cause:
            error = HorizonError(f"Rank {rank} {what} ({cause})") if failure is None else failure
            vars(error)[_MARK] = True
            raise error


def raised_on_all(error: BaseException) -> bool:
    return _MARK in vars(error)
