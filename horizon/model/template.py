"""The stateless model: its own forward, with weights that exist only while their unit is bound."""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from horizon.data.batch import Batch
from horizon.errors import UsageError
from horizon.model import attention, traits
from horizon.model.blueprint import Blueprint
from horizon.model.calls import Call
from horizon.model.fp8 import use_fp8
from horizon.model.head import Head, HeadInput, LogitsProbe, Targets
from horizon.model.kernels import Kernels, Policy
from horizon.model.mixing import Mixing
from horizon.model.quantised_base import expand
from horizon.model.router import RouterLoss
from horizon.model.units import RESIDENT, Site, find_sites
from horizon.store import Layout, Unit
from horizon.store.layout import views

Pause = Callable[[Site, Call], Any]
"""Called in place of an embedding or a block. Gives what the module would have returned."""


@dataclass
class _Pass:
    """The forward pass that is running on this thread."""

    pause: Pause
    hidden: Tensor | None = None


_pass: ContextVar[_Pass] = ContextVar("pass")


class Template:
    """A model whose parameters point into a unit's buffer while that unit is bound, and are NaN otherwise.

    No use of an unbound one can therefore go unnoticed. Its embeddings and blocks pause when they are called.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        self.model = model = blueprint.build_skeleton()
        self.device, self.random, layout = blueprint.device, blueprint.random, blueprint.layout
        if blueprint.args.fp8:
            use_fp8(model)
        self.sites = find_sites(model)
        self.units = {unit.name: unit for unit in layout.units}
        self.resident = self.units[RESIDENT]
        self._mixing = Mixing(
            model, self.device, blueprint.trusted_kernels, full_determinism=blueprint.args.full_determinism
        )
        self.kernels = Kernels(self.device, fused=blueprint.fused, random=self.random)
        self.head = Head(self.sites[-1].module, self.kernels.fuse)  # type: ignore[arg-type]
        self._router_loss = RouterLoss(model) if traits.has_router_loss(model.config) else None
        self._tensors = _replace_tensors(model, layout, self.device)
        self._unbound = {name: tensor.data for name, tensor in self._tensors.items()}
        self._versions: dict[str, int] = {}
        self.names = {tensor: name for name, tensor in self._tensors.items()}
        self.trainable = {site: [p for p in site.module.parameters() if p.requires_grad] for site in self.sites}
        self.gradient_sink: Callable[[Tensor, Tensor], None] = lambda parameter, gradient: None
        """Takes each gradient that the code between blocks gives a parameter."""
        # Blocks' parameters get the hook too. One that is read outside its block is NaN then, and so is its gradient,
        # which makes the mistake show in the gradient norm.
        for tensor in self._tensors.values():
            if tensor.requires_grad:
                tensor.register_post_accumulate_grad_hook(functools.partial(_pass_gradient_on, weakref.ref(self)))
        self._modules = list(model.modules())
        self._take_over_calls()

    def _take_over_calls(self) -> None:
        for site in self.sites[:-1]:
            site.module.forward = functools.partial(_pause, site)
            if site.kind == "block":
                self.kernels.prepare_block(site.module, hooked=self._router_loss is not None)
        self.sites[-1].module.forward = self._defer_head
        _drop_unread_keys(self._modules)
        # Compiled, the final norm saves less for backward, which every micro-batch of a wave holds at the head.
        for module in self.model.get_decoder().children():
            if "Norm" in type(module).__name__:
                self.kernels.prepare_norm(module)
        # The model then adds its router loss to zero, with whichever coefficient and formula are its own.
        self.model.loss_function = lambda *args, **kwargs: torch.zeros((), device=self.device)

    def prepare(self, batches: Sequence[Batch], mlp_tokens: int | None, *, train: bool, compiled: bool) -> None:
        """Set the model and its kernels up for one step's micro-batches."""
        flat = any(batch.flat for batch in batches)
        self.kernels.compiles = compiled and self.kernels.can_compile
        self.kernels.dynamic_shapes = any(batch.shape_varies for batch in batches)
        self.kernels.graph_breaks = self._mixing.leaves_graph(flat=flat)
        if flat:
            attention.enable_flat_batches(self.model)
        if mlp_tokens:
            self.kernels.tile_mlps(mlp_tokens)
        # Setting every module's mode takes milliseconds, for which the GPU would idle between steps.
        if any(module.training != train for module in self._modules):
            self.model.train(train)

    def bind(self, unit: Unit, slot: Tensor) -> Tensor:
        """Gives the buffer that the parameters point into: the slot, or a new one if any of them is packed."""
        buffer, tensors = expand(unit, slot) if unit.packed else (slot, views(unit.entries, slot))
        for entry, view in zip(unit.entries, tensors, strict=True):
            tensor = self._tensors[entry.spec.name]
            tensor.data = view
            self._versions[entry.spec.name] = tensor._version
        return buffer

    def unbind(self, unit: Unit) -> None:
        for entry in unit.entries:
            self._tensors[entry.spec.name].data = self._unbound[entry.spec.name]

    def check_unchanged(self, unit: Unit) -> None:
        """A change to a slot never reaches the store, so a model that keeps running statistics cannot be trained."""
        for entry in unit.entries:
            if self._tensors[entry.spec.name]._version != self._versions[entry.spec.name]:
                raise self._refusal(f"its forward pass changes {entry.spec.name}")

    def call_site(self, site: Site, policy: Policy, call: Call, inputs: list[Tensor]) -> list[Tensor]:
        """Run a paused call, whose unit is bound."""
        block = functools.partial(self.kernels.call_block, site.module, policy, call.has_side_outputs)
        return call.invoke(block, inputs)

    def forward(self, batch: Batch, pause: Pause) -> HeadInput:
        """Run the model's own forward on this thread, up to the head's matmul."""
        # In a copy of the context, so that the context variables which the pass sets end with it.
        return copy_context().run(self._forward, batch, pause)

    def forward_to_head(self, inputs: dict[str, Any], pause: Pause) -> tuple[Tensor, LogitsProbe]:
        """The same for inputs that are on the device already. Gives the head's input, and what follows the head."""
        context, current = copy_context(), _Pass(pause)
        context.run(_pass.set, current)
        no_router_loss = {"output_router_logits": False} if self._router_loss else {}
        output = context.run(self.model, **inputs, **no_router_loss, **self._mixing.always, return_dict=True)
        if current.hidden is None or not isinstance(output.logits, LogitsProbe):
            raise self._refusal("its logits are not its head's output for each token")
        return current.hidden, output.logits

    def _forward(self, batch: Batch, pause: Pause) -> HeadInput:
        inputs = {key: self._to_device(value) for key, value in batch.inputs.items()}
        targets = Targets.of(batch.labels, self.device)
        if self._router_loss:
            inputs["labels"] = self._to_device(batch.labels)
        inputs |= self._mixing.arguments(batch)
        current = _Pass(pause)

        def call_model() -> Any:
            current.hidden = None
            return self.model(**inputs, use_cache=False, return_dict=True)

        _pass.set(current)
        attention.is_flat.set(batch.flat)
        output = self._router_loss.summed(call_model, batch) if self._router_loss else call_model()
        hidden = current.hidden
        if hidden is None or hidden.shape[:-1] != batch.labels.shape or not isinstance(output.logits, LogitsProbe):
            raise self._refusal("its logits are not its head's output for each token")
        return HeadInput(hidden, output.logits, targets, output.loss if self._router_loss else None)

    def _defer_head(self, hidden: Tensor) -> LogitsProbe:
        current = _pass.get()
        if current.hidden is not None:
            raise self._refusal("it calls its head more than once")
        current.hidden = hidden
        return LogitsProbe.wrap(hidden.new_zeros(1, 1, self.head.linear.out_features), [])

    def _to_device(self, value: Any) -> Any:
        return value.to(self.device, non_blocking=True) if isinstance(value, Tensor) else value

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"Horizon cannot train '{self.model.config.model_type}': {reason}")


def _pass_gradient_on(template: Callable[[], Any], parameter: Tensor) -> None:
    # Taken first: left there by a failure, it would be added to the next attempt's.
    gradient, parameter.grad = parameter.grad, None
    template().gradient_sink(parameter, gradient)


def _drop_unread_keys(modules: Sequence[nn.Module]) -> None:
    """Some layers leave their keys for later ones although none reads them. Each would be one more graph to compile."""
    sharing = [vars(module) for module in modules if "store_full_length_kv" in vars(module)]
    if all(layer.get("is_kv_shared_layer") is False for layer in sharing):
        for layer in sharing:
            layer["store_full_length_kv"] = False


def _pause(site: Site, *args: Any, **kwargs: Any) -> Any:
    if (current := _pass.get(None)) is None:
        raise UsageError("This model holds no weights and cannot be called: use save_model() and load the result")
    return current.pause(site, Call(args, kwargs))


def _replace_tensors(model: PreTrainedModel, layout: Layout, device: torch.device) -> dict[str, Tensor]:
    """Give each stored tensor a stand-in of its shape on the device, taking no memory, and move the other buffers."""
    originals = model.state_dict(keep_vars=True)
    tensors: dict[str, Tensor] = {}
    for name, entry in layout.entries.items():
        spec = entry.spec
        filler = torch.full((), torch.nan if spec.dtype.is_floating_point else 0, dtype=spec.dtype, device=device)
        tensors[name] = filler.expand(spec.shape)
        if isinstance(originals[name], nn.Parameter):
            tensors[name] = nn.Parameter(tensors[name], requires_grad=spec.trainable)
    replacements = {id(originals[name]): tensor for name, tensor in tensors.items()}
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            for key, tensor in table.items():
                if tensor is not None:
                    table[key] = replacements[id(tensor)] if id(tensor) in replacements else tensor.to(device)
    return tensors
