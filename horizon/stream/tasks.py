"""A micro-batch's way through the model's own forward and autograd's backward, paused at every block.

Each micro-batch has a thread, used as a coroutine: it runs only while the engine waits for it. Its graph holds one
node for each block, so the code between blocks is differentiated by autograd as usual, and once.
"""

import queue
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from horizon.data.batch import Batch
from horizon.model.calls import Call
from horizon.model.head import HeadInput
from horizon.model.template import Template
from horizon.model.units import Site
from horizon.stream.graphs import Graph


@dataclass
class ForwardRequest:
    """A task's request to call a block or an embedding. The answer is the call's graph and outputs."""

    site: Site
    call: Call


@dataclass
class HeadRequest:
    """A task's request to apply the loss. The answer is the hidden states' gradient, or None when not training."""

    site: Site
    input: HeadInput


@dataclass
class BackwardRequest:
    """A task's request for a block's backward. The answer is the gradients of the graph's inputs."""

    graph: Graph
    output_gradients: tuple[Tensor | None, ...]


class _Cancelled(Exception):
    """The exception that unwinds a task's thread when its step is given up."""


class Task:
    """One micro-batch's thread, which the engine resumes with an answer and which pauses with its next request."""

    def __init__(self, template: Template, batch: Batch, seed: int, threads: Executor, *, train: bool) -> None:
        self.batch = batch
        self.request: ForwardRequest | HeadRequest | BackwardRequest | None = None
        """What the task waits for, or None once it has ended."""
        self._template, self._train = template, train
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        # Without dropout nothing draws random numbers, so the time to swap generator states at every block is saved.
        self._generators = [torch.default_generator] if train and template.random else []
        if self._generators and template.device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[template.device.index])
        self._states = [torch.Generator(g.device).manual_seed(seed).get_state() for g in self._generators]
        self._thread = threads.submit(self._thread_main)

    @property
    def next_site(self) -> Site | None:
        """Where the task waits, as long as it is going forward."""
        return self.request.site if isinstance(self.request, ForwardRequest | HeadRequest) else None

    @contextmanager
    def random_state(self) -> Iterator[None]:
        """Swap this task's state into torch's generators, so that it draws what it would if it ran alone."""
        self._swap_states()
        try:
            yield
        finally:
            self._swap_states()

    def _swap_states(self) -> None:
        for index, generator in enumerate(self._generators):
            state, self._states[index] = self._states[index], generator.get_state()
            generator.set_state(state)

    def resume(self, answer: Any = None) -> None:
        """Run the task up to its next request. Its exceptions are raised here."""
        self.request = None
        with self.random_state():
            self._answers.put(answer)
            del answer
            request = self._requests.get()
        if isinstance(request, BaseException):
            raise request
        self.request = request

    def cancel(self) -> None:
        self.request = None
        self._answers.put(_Cancelled)
        self._thread.result()
        self._requests = queue.SimpleQueue()  # An interrupt may have left one unread.

    def pause(self, request: Any) -> Any:
        self._requests.put(request)
        del request
        return self._next_answer()

    def _next_answer(self) -> Any:
        answer = self._answers.get()
        if answer is _Cancelled:
            raise _Cancelled
        return answer

    def _thread_main(self) -> None:
        try:
            self._next_answer()
            if self._template.device.type == "cuda":
                torch.cuda.set_device(self._template.device)
            # Backward must stay on this thread. Autograd's one thread for the GPU could not pause for several tasks.
            with torch.set_grad_enabled(self._train), torch.autograd.set_multithreading_enabled(False):
                self._forward_and_backward()
        except _Cancelled:
            pass  # If kept, its traceback would hold the graph, which holds this task, in a cycle that is never freed.
        except BaseException as error:
            self._requests.put(error)
        else:
            self._requests.put(None)

    def _forward_and_backward(self) -> None:
        head_input = self._template.forward(self.batch, self._call)
        gradient = self.pause(HeadRequest(self._template.sites[-1], head_input))
        roots = [(head_input.hidden, gradient), (head_input.router_loss, None)]
        # Autograd keeps its roots and their gradients until backward ends. Scalar roots let the large ones be freed.
        starts = [_Start.apply(tensor, seed) for tensor, seed in roots if tensor is not None and tensor.requires_grad]
        del head_input, gradient, roots
        if starts:
            torch.autograd.backward(starts)

    def _call(self, site: Site, call: Call) -> Any:
        # Token ids need no gradient, so without an anchor autograd would not record the embedding's node.
        anchor = torch.empty(0, requires_grad=True)
        return call.finish(_Block.apply(self, ForwardRequest(site, call), anchor, *call.inputs))


class _Block(torch.autograd.Function):
    """The autograd node that stands for a block in the task's graph. The engine does its work, in both directions."""

    @staticmethod
    def forward(ctx: Any, task: Task, request: ForwardRequest, anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.task, (ctx.graph, outputs) = task, task.pause(request)
        ctx.set_materialize_grads(False)
        constant = [out for out, varies in zip(outputs, ctx.graph.differentiable, strict=True) if not varies]
        ctx.mark_non_differentiable(*constant)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.task.pause(BackwardRequest(ctx.graph, output_gradients))


class _Start(torch.autograd.Function):
    """A scalar whose gradient with respect to `tensor` is `gradient`, or one."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gradient: Tensor | None) -> Tensor:
        ctx.gradient = torch.ones_like(tensor) if gradient is None else gradient
        return tensor.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.__dict__.pop("gradient"), None
