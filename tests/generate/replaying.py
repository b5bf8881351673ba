"""A CUDA graph's rules on the CPU: a step is recorded as operators on fixed tensors, and its Python is over."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from horizon.generate import passes
from horizon.generate.cuda_graph import RecordedStep

_WAITING = {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default}


class _Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, args, kwargs or {}, operator(*args, **kwargs or {})))
        return self.calls[-1][-1]

    def replay(self):
        for operator, args, kwargs, outputs in self.calls:
            for old, new in zip(*map(pytree.tree_leaves, (outputs, operator(*args, **kwargs))), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextmanager
def replayed(trainer):
    """Gives a list, which gets the graph of each call that recorded one."""
    graphs = []

    def record(step, device):
        step()
        with _Graph() as graph:
            outputs = step()
        if any(operator in _WAITING for operator, *_ in graph.calls):
            return None
        graphs.append(graph)
        return RecordedStep(graph, outputs)

    trainer._load().generator._records_steps = True
    with mock.patch.object(passes, "record", record):
        yield graphs
