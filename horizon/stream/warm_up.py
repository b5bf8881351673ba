"""Compiling a model's kernels before it has weights, so that the compiler can work while they load."""

import functools
from typing import Any

import torch
from torch import Tensor

from horizon.data.batch import Batch
from horizon.model.calls import Call
from horizon.model.head import HeadPass
from horizon.model.losses import CrossEntropy
from horizon.model.template import Template
from horizon.model.units import Site
from horizon.stream.graphs import Graph
from horizon.stream.schedule import Schedule, Wave


def warm_up(template: Template, sample: Schedule) -> None:
    """Take each micro-batch through every block and the head, both ways, on zero weights, one unit at a time.

    Each call must reach the compiler just as a step's would, or the step would compile it again.
    """
    gpus = [template.device] if template.device.type == "cuda" else []
    if gpus:
        from torch._inductor.async_compile import maybe_warm_pool

        torch.cuda.set_device(template.device)
        maybe_warm_pool()  # Triton's worker processes then start while the first block is traced.
    try:
        with torch.random.fork_rng(devices=gpus):
            for wave in sample.waves:
                for batch in wave.batches:
                    _pass_through(template, batch, wave, sample.head_tokens)
    finally:
        for unit in template.units.values():
            template.unbind(unit)


def _pass_through(template: Template, batch: Batch, wave: Wave, head_tokens: int) -> None:
    def bind(name: str) -> None:
        unit = template.units[name]
        template.bind(unit, torch.zeros(unit.weight_bytes, dtype=torch.uint8, device=template.device))

    def serve(site: Site, call: Call) -> Any:
        bind(site.unit_name)
        graph = Graph(call.inputs, template.trainable[site])
        outputs = graph.forward(functools.partial(template.call_site, site, wave.policy_of(site), call), None)
        if site.kind == "block":
            graph.backward([torch.zeros_like(output) for output in outputs], lambda parameter, gradient: None)
        template.unbind(template.units[site.unit_name])
        return call.finish([out.requires_grad_(flag) for out, flag in zip(outputs, graph.differentiable, strict=True)])

    @functools.cache
    def accumulator(parameter: Tensor) -> Tensor:
        return torch.zeros(parameter.shape, device=template.device)

    bind(template.resident.name)
    given = template.forward(batch, serve)
    bind(template.sites[-1].unit_name)
    output = CrossEntropy(1.0)(HeadPass(template.head, given, head_tokens, accumulator), batch)
    if given.hidden.requires_grad:
        given.hidden.backward(output.hidden_gradient)  # through the final norm
    template.unbind(template.units[template.sites[-1].unit_name])
