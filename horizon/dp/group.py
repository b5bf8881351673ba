"""Every call to torch.distributed's collectives.

Horizon's groups stand apart from torch's default group, which belongs to the user's script and of which a process
can have only one. Each group is used by one thread, so that all its members issue the same calls in the same order.
"""

import hmac
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from horizon.dp.launch import RankInfo
from horizon.dp.watchdog import Watchdog
from horizon.errors import HorizonError

_NEVER = timedelta(days=20)
"""The watchdog times gloo's waits, because it can tell a slow save from a hung rank."""
_PICKLE_BYTES = 1024
_SIGNATURE_BYTES = 32

# Torch 2.13 renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Group:
    """A process group: gloo, or NCCL if given a time-out. An NCCL call is queued on the current stream, and returns."""

    def __init__(
        self,
        name: str,
        info: RankInfo,
        members: Sequence[int],
        watchdog: Watchdog,
        nccl_timeout: timedelta | None = None,
    ) -> None:
        self._name, self._members, self._watchdog, self._nccl = name, members, watchdog, nccl_timeout is not None
        self.index, self.size = members.index(info.rank), len(members)
        self._secret = info.secret
        place = dist.PrefixStore(f"{name}/{members[0]}", info.rendezvous), self.index, self.size
        with watchdog.waiting(name, members):
            if nccl_timeout is None:
                kind, device, backend = "GLOO", "cpu", dist.ProcessGroupGloo(*place, _NEVER)
            else:
                options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
                options._timeout = min(nccl_timeout, _NEVER)
                kind, device, backend = "NCCL", "cuda", dist.ProcessGroupNCCL(*place, options)  # type: ignore[assignment]
        self._group, backend_type = dist.ProcessGroup(*place), getattr(dist.ProcessGroup.BackendType, kind)
        self._group._set_default_backend(backend_type)
        self._group._register_backend(torch.device(device), backend_type, backend)

    def all_gather(self, whole: Tensor) -> None:
        """In place: `whole` is `size` equal shards, of which each member brings its own."""
        with self._reachable(whole) as tensor:
            _all_gather(tensor, tensor.view(self.size, -1)[self.index], group=self._group)

    def reduce_scatter(self, whole: Tensor) -> Tensor:
        """In place: this member's shard of `whole` becomes the sum of that shard over all members."""
        with self._reachable(whole) as tensor:
            _reduce_scatter(tensor.view(self.size, -1)[self.index], tensor, group=self._group)
        return whole.view(self.size, -1)[self.index]

    def all_reduce(self, values: Tensor, operation: Any = dist.ReduceOp.SUM) -> None:
        with self._reachable(values) as tensor:
            dist.all_reduce(tensor, operation, group=self._group)

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1))

    def gather(self, value: Any) -> list[Any]:
        """Every member's value, in order. Small ones take one collective."""
        own, width = pickle.dumps(value), _PICKLE_BYTES
        message = (_SIGNATURE_BYTES + len(own)).to_bytes(8, "little") + self._signature(own) + own
        while True:
            table = torch.zeros(self.size, width, dtype=torch.uint8)
            table.numpy()[self.index, : len(message)] = memoryview(message[:width])
            self.all_gather(table.view(-1))
            rows = [row.tobytes() for row in table.numpy()]
            ends = [8 + int.from_bytes(row[:8], "little") for row in rows]
            if max(ends) <= width:
                return [self._unpickled(row[8:end]) for row, end in zip(rows, ends, strict=True)]
            width = max(ends)

    def _signature(self, content: bytes) -> bytes:
        return hmac.digest(self._secret, content, "sha256")

    def _unpickled(self, signed: bytes) -> Any:
        """See Note [Only each other]."""
        signature, content = signed[:_SIGNATURE_BYTES], signed[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(signature, self._signature(content)):
            raise HorizonError("A message came from a process that is not one of this run's ranks, and was not read")
        return pickle.loads(content)

    def close(self) -> None:
        # No call is pending, and NCCL's orderly shutdown could wait for a rank that has gone.
        if self._nccl:
            self._group.abort()

    @contextmanager
    def _reachable(self, tensor: Tensor) -> Iterator[Tensor]:
        """The tensor where the back end can use it. Ranks that share a GPU talk over gloo, which needs a host copy."""
        reachable = tensor if self._nccl else tensor.cpu()
        with self._watchdog.waiting(self._name, self._members):
            yield reachable
        if reachable is not tensor:
            tensor.copy_(reachable)
