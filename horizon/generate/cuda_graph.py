"""Recording a step as a CUDA graph. Launching its kernels one by one takes longer than they run."""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Step = Callable[[], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class RecordedStep:
    """A step's kernels, and the tensors that they write. Whatever they read must stay where it was."""

    graph: torch.cuda.CUDAGraph
    outputs: tuple[Tensor, Tensor]

    def __call__(self) -> tuple[Tensor, Tensor]:
        self.graph.replay()
        return self.outputs


def record(step: Step, device: torch.device) -> RecordedStep | None:
    """None if the step waits for the device, as it does to route tokens on the host. It is run twice in any case."""
    stream, compute = _capture_stream(device), torch.cuda.current_stream(device)
    step()  # Compiling, and choosing kernels, both wait for the device.
    stream.wait_stream(compute)
    try:
        # On the capturing stream, so that cuBLAS sets up its workspace for it outside the graph's memory.
        with torch.cuda.stream(stream):
            if _waits_for_device(step):
                return None
    finally:
        compute.wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    # Other threads, such as NCCL's watchdog, may go on calling CUDA.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outputs = step()
    return RecordedStep(graph, outputs)


def _waits_for_device(step: Step) -> bool:
    """Found out beforehand, since a capture that fails leaves torch's allocator and generator in doubt."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It says that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        except RuntimeError as error:
            if "synchronizing CUDA operation" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return False


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all calls, as each stream keeps a workspace."""
    return torch.cuda.Stream(device)
