"""A model whose weights live in host memory and stream through the device."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress

import torch

from horizon.checkpoint.source import Source
from horizon.model.blueprint import Blueprint
from horizon.model.losses import HeadLoss
from horizon.model.template import Template
from horizon.store import Store
from horizon.stream.engine import Engine, StepResult
from horizon.stream.inference import Inference
from horizon.stream.schedule import Schedule
from horizon.stream.streams import Streams
from horizon.stream.transport import Transport
from horizon.stream.warm_up import warm_up


class StreamedModel:
    """A streamed model: its store, template and engine. It knows nothing of data sets, objectives or callbacks.

    The store starts as zeros, for `load` or a checkpoint to fill. To train it, make an `Optimizer` on the store and set
    it as `engine.update`, so that each upload waits for its unit's update.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        new_store: Callable[[], Store],
        new_transport: Callable[[Streams], Transport] = lambda streams: Transport(),
        sample: Schedule | None = None,
    ) -> None:
        """The kernels for `sample` compile while the store is allocated and filled."""
        if blueprint.on_gpu and not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
            # With fixed segments, slots and activations of many sizes left a sixth of the memory in fragments.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        self.blueprint, self.template = blueprint, Template(blueprint)
        self._compiler = ThreadPoolExecutor(1, "horizon-compile")
        self._compiling: list[Future[None]] = []
        self.start_compiling(sample)
        self.store = new_store()
        self.engine = Engine(self.template, self.store, blueprint.args.offload, new_transport)

    def load(self, source: Source) -> None:
        if source.folder is None:
            self.finish_compiling()  # Random weights are drawn from torch's global generator.
        source.load(self.store, self.blueprint.device)
        if self.blueprint.adapters:
            self.blueprint.adapters.initialize(self.store, self.blueprint.args.seed)

    def forward(self, schedule: Schedule, loss: HeadLoss) -> StepResult:
        """A pass without gradients or dropout."""
        self.finish_compiling()
        with self._settings_for(schedule, train=False):
            return self.engine.execute(schedule, loss)

    def forward_backward(
        self,
        schedule: Schedule,
        loss: HeadLoss,
        seed: Sequence[int] = (0,),
        meanwhile: Callable[[], object] | None = None,
    ) -> StepResult:
        """Compute a step's gradient. It can be tried again, unless an `OptimizerInBackward` has applied part of it.

        `seed` seeds dropout. `meanwhile` is called once all kernels are launched, while the device is still busy.
        """
        self.finish_compiling()
        with self._settings_for(schedule, train=True):
            return self.engine.execute(schedule, loss, seed, meanwhile)

    @contextmanager
    def inference(self, resident_units: frozenset[str]) -> Iterator[Inference]:
        """For many short passes, between which `resident_units` stay on the device. The store must be current."""
        self.finish_compiling()
        self.template.prepare([], None, train=False, compiled=False)
        with (
            self._torch_settings(train=False, shapes_vary=True),
            closing(Inference(self.engine, self.blueprint.text_units, resident_units)) as inference,
        ):
            inference.start_uploads()
            yield inference

    def start_compiling(self, sample: Schedule | None) -> None:
        """Compile, on another thread, the graphs for each of the sample's waves."""
        if sample:
            self._compiling.append(self._compiler.submit(self._compile, sample))

    def finish_compiling(self) -> None:
        """The compiler saves and restores torch's generators and default dtype, so nothing may use them before this."""
        while self._compiling:
            self._compiling.pop().result()

    def close(self) -> None:
        self._compiler.shutdown()
        self.engine.close()
        self.store.close()

    def _compile(self, sample: Schedule) -> None:
        # If memory runs out here, it will in the step too, which then plans again.
        with self._settings_for(sample, train=True), suppress(torch.OutOfMemoryError):
            warm_up(self.template, sample)

    def _settings_for(self, schedule: Schedule, *, train: bool) -> AbstractContextManager[None]:
        self.template.prepare(schedule.batches, schedule.mlp_tokens, train=train, compiled=schedule.compiled)
        shapes_vary = any(batch.shape_varies for batch in schedule.batches) and not schedule.long_rows
        return self._torch_settings(train=train, shapes_vary=shapes_vary)

    @contextmanager
    def _torch_settings(self, *, train: bool, shapes_vary: bool) -> Iterator[None]:
        """Torch's settings belong to the whole process, so they hold only while a pass runs."""
        args, device = self.blueprint.args, self.blueprint.device
        with ExitStack() as undo, torch.set_grad_enabled(train), torch.autograd.set_multithreading_enabled(False):
            if args.full_determinism:
                undo.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
                torch.use_deterministic_algorithms(True)
            if shapes_vary:
                # cuDNN's attention is the fastest, but takes about a second to prepare for each new shape.
                undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
                torch.backends.cuda.enable_cudnn_sdp(False)
            if self.blueprint.on_gpu and args.offload.gpu_memory:
                # The allocator then frees its cache, or raises, rather than pass the budget.
                limit = functools.partial(torch.cuda.set_per_process_memory_fraction, device=device)
                undo.callback(limit, torch.cuda.get_per_process_memory_fraction(device))
                limit(min(1.0, args.offload.gpu_memory / torch.cuda.mem_get_info(device)[1]))
            yield
