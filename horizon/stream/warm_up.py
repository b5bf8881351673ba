"""Compiling a model's kernels before it has weights, so that the compiler can work while they load."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from horizon.batch import Batch
from horizon.schedule import Policy
from horizon.stream.graphs import Graph

if TYPE_CHECKING:
    from horizon.model.calls import Call
    from horizon.model.template import Template
    from horizon.model.units import Site


def warm_up(template: "Template", batch: Batch, policy: Policy, head_tokens: int) -> None:
    """Take `batch` through every block and the head, both ways, on made-up weights. Only one unit is ever bound.

    Each call reaches the compiler just as a step's would, or the step would compile it again.
    """

    def bind(name: str) -> Tensor:
        slot = torch.zeros(template.units[name].weight_bytes, dtype=torch.uint8, device=template.device)
        template.bind(template.units[name], slot)
        return slot

    def run_site(site: "Site", call: "Call") -> Any:
        slot, graph = bind(site.unit_name), Graph(call.inputs, template.trainable[site])
        run = functools.partial(template.run, site, policy if site.kind == "block" else "keep", call)
        outputs = graph.forward(run, lambda: slot)
        if site.kind == "block":
            graph.backward([torch.zeros_like(output) for output in outputs], lambda parameter, gradient: None)
        template.unbind(template.units[site.unit_name])
        return call.finish([out.requires_grad_(flag) for out, flag in zip(outputs, graph.differentiable, strict=True)])

    template.set_training(True)
    try:
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            bind(template.resident.name)
            given = template.forward(batch, run_site)
            if given.hidden.requires_grad:
                given.hidden.backward(torch.zeros_like(given.hidden))  # The final norm's.
            bind(template.sites[-1].unit_name)
            weights = torch.zeros(given.targets.tokens.shape, device=template.device)
            sums = functools.cache(lambda parameter: torch.zeros(parameter.shape, device=template.device))
            template.head.backward(given.hidden.detach(), given.probe, given.targets, head_tokens, weights, sums)
    finally:
        for unit in template.units.values():
            template.unbind(unit)
