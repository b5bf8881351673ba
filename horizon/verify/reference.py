"""Plain transformers, in fp32 with eager attention and its own loss: what the engine must equal."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from horizon.data.batch import Batch
from horizon.errors import UsageError
from horizon.model import traits
from horizon.model.blueprint import Blueprint
from horizon.model.skeleton import auto_class
from horizon.verify import samples

TOLERANCE = 1e-4
"""The relative error that rounding in fp32 stays below, and that a wrong computation exceeds."""


@dataclass
class Expected:
    """One step's loss and gradients by plain transformers."""

    loss: float
    gradients: dict[str, Tensor]
    """Of the tensors that get one."""
    rounding: dict[str, float]
    """How far each gradient moves when only the rounding changes."""


def plain_model(blueprint: Blueprint) -> PreTrainedModel:
    config = copy.deepcopy(blueprint.config)
    # In transformers 5.17, Falcon's eager attention adds ALiBi to the scores although the mask holds it already.
    doubles_alibi = config.model_type == "falcon" and config.alibi
    model = auto_class(config).from_config(  # type: ignore[attr-defined]
        config,
        dtype=torch.float32,
        attn_implementation="sdpa" if doubles_alibi else "eager",
        experts_implementation="eager",
        trust_remote_code=blueprint.args.trust_remote_code,
    )
    tensors = model.state_dict(keep_vars=True)
    for name, entry in blueprint.layout.entries.items():
        tensor = tensors[name]
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
            # Gates that start at zero and norms that start at one would hide whole paths. Halving the norms keeps
            # attention soft, since sharp attention magnifies rounding from layer to layer.
            tensor.data.mul_(0.5).add_(torch.randn_like(tensor), alpha=0.1)
            tensor.requires_grad_(entry.spec.trainable)
        elif tensor.is_floating_point() and tensor.ndim < 2:  # A buffer of more dimensions may be a causal mask.
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
    return model.train()


@torch.no_grad()
def check_assumptions(model: PreTrainedModel, batch: Batch, *, regrouped: bool) -> None:
    """Refuse a model that is not a causal language model, or whose rows may not be `regrouped` though they would be."""

    def refusal(reason: str) -> UsageError:
        return UsageError(f"Horizon cannot train '{model.config.model_type}': {reason}. Choose another model.")

    def logits(batch: Batch) -> Tensor:
        torch.default_generator.manual_seed(0)
        return model(**batch.inputs, use_cache=False).logits

    row = samples.each_alone(batch)[-1]
    output = model(**row.inputs, labels=row.labels, use_cache=False)
    if not output.logits.isfinite().all():
        raise ValueError("its logits are not finite")
    ordinary = output.logits.shape[:-1] == row.labels.shape and output.loss is not None
    if ordinary and not traits.has_router_loss(model.config):
        ordinary = not _differs(output.loss, _cross_entropy(output.logits, row.labels))
    if not ordinary:
        raise refusal("its loss is not the ordinary cross-entropy of each next token")
    alone, changed, middle = logits(row), copy.deepcopy(row), row.tokens // 2
    changed.inputs["input_ids"][0, middle:] = batch.inputs["input_ids"][0, : row.tokens - middle]
    if _differs(logits(changed)[:, :middle], alone[:, :middle]):
        raise refusal("it is not causal, as a token's logits depend on later tokens")
    if regrouped and _differs(logits(batch)[-1:, : row.tokens], alone):
        raise refusal("a row's result depends on the rest of its micro-batch, and its config does not say why")


def expected(model: PreTrainedModel, batches: Sequence[tuple[Batch, int]], targets: int) -> Expected:
    """One step over `batches`, each with its seed, as `transformers.Trainer` takes it."""
    loss = torch.zeros(())
    for batch, seed in batches:
        torch.default_generator.manual_seed(seed)
        output = model(**batch.inputs, labels=batch.labels, use_cache=False)
        share = batch.targets / targets
        if traits.has_router_loss(model.config):
            # The trainer weighs the cross-entropy by its tokens, and adds each micro-batch's router loss whole.
            loss = loss + output.loss - (1 - share) * _cross_entropy(output.logits, batch.labels)
        else:
            loss = loss + share * output.loss
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    once, thrice = (
        torch.autograd.grad(factor * loss, list(trainable.values()), retain_graph=True, allow_unused=True)
        if loss.requires_grad
        else [None] * len(trainable)
        for factor in (1, 3)
    )
    result = Expected(loss.item(), {}, {})
    for name, gradient, tripled in zip(trainable, once, thrice, strict=True):
        if gradient is not None and tripled is not None:
            if not gradient.isfinite().all():
                raise ValueError(f"plain transformers gives {name} a gradient that is not finite")
            result.gradients[name], result.rounding[name] = gradient, float((tripled / 3 - gradient).norm())
    return result


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def _differs(actual: Tensor, wanted: Tensor) -> bool:
    return not (actual - wanted).norm() <= TOLERANCE * wanted.norm()
