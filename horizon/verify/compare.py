"""One step of the real engine on a tiny model, held against plain transformers tensor by tensor."""

import copy
import functools
import math
import random
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import transformers
from transformers import PreTrainedConfig

from horizon.config import Offload, TrainingArguments
from horizon.errors import UsageError
from horizon.model import traits
from horizon.model.blueprint import Blueprint
from horizon.model.kernels import Policy
from horizon.model.losses import CrossEntropy
from horizon.store import Store
from horizon.stream.engine import StepResult, batch_seed
from horizon.stream.model import StreamedModel
from horizon.stream.schedule import Schedule, Wave
from horizon.verify import reference, samples
from horizon.verify.reference import TOLERANCE, Expected
from horizon.verify.shrinking import shrink
from horizon.verify.widths import narrow, rebuild

_MAX_PARAMETERS = 100_000_000
_ROUNDING_MARGIN = 30
_MLP_TOKENS: dict[Policy, int | None] = {"host": 16, "attention": None, "keep": None}
"""The policies to try, each with its tiling. `host` is `recompute` with a trip through the stash."""


@dataclass(frozen=True)
class Report:
    """How far the engine is from plain transformers."""

    worst_tensor: str
    relative_error: float
    """Of that tensor's gradient, in the 2-norm. Infinite if only one side gives it a gradient."""
    loss_gap: float
    """Relative too."""

    @property
    def ok(self) -> bool:
        return _severity(self) <= TOLERANCE

    def __str__(self) -> str:
        return (
            f"the worst gradient is that of {self.worst_tensor}, with a relative error of {self.relative_error:.1e}, "
            f"and the loss differs by {self.loss_gap:.1e} (the limit is {TOLERANCE:.0e})"
        )


def verify(
    config: PreTrainedConfig, args: TrainingArguments, *, flat: bool, images: bool, frozen: Collection[str] = ()
) -> Report:
    """Compare the loss and every gradient, in fp32 on the CPU. Raises UsageError if there is nothing to compare."""
    # Frozen tensors go by name, so every layer must still be there.
    smaller: Any = narrow if frozen else functools.partial(shrink, trust_remote_code=args.trust_remote_code)
    # A small model that resists shrinking is checked as it is. Not on flat rows: its windows could hide a leak.
    reductions = [smaller] if flat else [smaller, copy.deepcopy]
    failures = []
    with _isolated():
        for reduce in reductions:
            try:
                blueprint = _blueprint(reduce(config), args, frozen)
                regrouped = not traits.depends_on_split(config) and (flat or not traits.is_random(config))
                compare = functools.partial(_compare, blueprint, flat=flat, images=images, regrouped=regrouped)
                report = compare(seed=0)
                # Rounding can tip a near tie between experts, or a ReLU's sign. A fault shows with other weights too.
                return report if report.ok else min(report, compare(seed=1), key=_severity)
            except UsageError:
                raise
            except Exception as error:  # The model's own code runs here, and may raise anything.
                failures.append(error)
    cause = f"{type(failures[0]).__name__}: {' '.join(str(failures[0]).split())[:200].rstrip('.')}"
    raise UsageError(
        f"Horizon could not check '{config.model_type}' against plain transformers ({cause}). "
        "Choose a model type from docs/models.md."
    ) from failures[0]


def _blueprint(config: PreTrainedConfig, args: TrainingArguments, frozen: Collection[str]) -> Blueprint:
    on_cpu = {"use_cpu": True, "bf16": False, "torch_compile": False, "full_determinism": False, "offload": Offload()}
    # The check is of the model itself, and a pattern may name layers that shrinking took away.
    on_cpu |= {"fp8": False, "use_peft": False, "load_in_4bit": False, "frozen_parameters": [], "added_tokens": []}
    on_cpu |= {"trainable_parameters": [], "trainable_layers": 0}
    steady = rebuild(config, traits.without_dropout(config.to_dict()))
    blueprint = Blueprint(steady, args.model_copy(update=on_cpu), frozen)
    if (count := blueprint.skeleton.num_parameters()) > _MAX_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters when shrunk")
    return blueprint


def _compare(blueprint: Blueprint, seed: int, *, flat: bool, images: bool, regrouped: bool) -> Report:
    torch.default_generator.manual_seed(seed)
    model = reference.plain_model(blueprint)
    pad_id = max(getattr(model.config.get_text_config(), "pad_token_id", None) or 0, 0)
    # Longer than any window, and on both sides of the length at which a rope rescales.
    rows = [samples.text_rows(lengths, blueprint.costs.vocabulary) for lengths in ((14, 9), (23, 8, 19))]
    batches = [samples.with_images(model, rows[0], pad_id) if images else samples.padded(rows[0], pad_id)]
    batches.append(samples.padded(rows[1], pad_id))
    reference.check_assumptions(model, batches[1], regrouped=regrouped)

    ours, plain = [], []
    for index, batch in enumerate(batches):
        has_images, unmasked = images and index == 0, {"input_ids": batch.inputs["input_ids"]}
        if flat and not has_images:
            ours.append(samples.flat_row(batch))
        else:
            ours.append(batch if has_images or blueprint.needs_mask else replace(batch, inputs=unmasked))
        # Where rows affect each other, as through a router loss, a flat row stands for the padded micro-batch.
        parts = samples.each_alone(batch) if ours[-1].flat and regrouped else [batch]
        plain += [(part, batch_seed([seed], index)) for part in parts]
    if traits.has_router_loss(blueprint.config) and not traits.rescales_by_length(blueprint.config) and flat:
        # As in training, where two micro-batches share a flat batch and each has its own router loss.
        batches.append(samples.padded(samples.text_rows((11, 6), blueprint.costs.vocabulary), pad_id))
        plain.append((batches[-1], 0))
        ours[-1] = samples.joined(ours[-1], samples.flat_row(batches[-1]))
    targets = sum(batch.targets for batch in batches)
    expected = reference.expected(model, plain, targets)

    reports = []
    with closing(StreamedModel(blueprint, lambda: Store(blueprint.layout))) as streamed:
        tensors = model.state_dict()
        for name in blueprint.layout.entries:
            streamed.store.write(name, tensors[name])
        for policy, mlp_tokens in _MLP_TOKENS.items():
            wave = Wave(ours, {block.name: policy for block in blueprint.costs.blocks})
            schedule = Schedule([wave], head_tokens=16, mlp_tokens=mlp_tokens)
            result = streamed.forward_backward(schedule, CrossEntropy(1 / targets), [seed])
            reports.append(_report(streamed.store, result, expected))
    return max(reports, key=_severity)


def _report(store: Store, result: StepResult, expected: Expected) -> Report:
    errors = dict.fromkeys(sorted(result.touched ^ expected.gradients.keys()), math.inf)
    if not errors and not expected.gradients:
        raise ValueError("no tensor gets a gradient")
    for name, gradient in expected.gradients.items():
        # A gradient that is zero by symmetry, such as a key bias's, is all rounding, and is judged against that.
        scale = max(float(gradient.norm()), _ROUNDING_MARGIN * expected.rounding[name] / TOLERANCE)
        errors.setdefault(name, _relative(float((store.gradient(name) - gradient).norm()), scale))
    worst = max(errors, key=errors.__getitem__)
    return Report(worst, errors[worst], _relative(abs(result.loss - expected.loss), abs(expected.loss)))


def _relative(difference: float, scale: float) -> float:
    return math.inf if math.isnan(difference) else difference / (scale or 1e-6)


def _severity(report: Report) -> float:
    return max(report.relative_error, report.loss_gap)


@contextmanager
def _isolated() -> Iterator[None]:
    """Leave the generators as they were, and keep what transformers says of the tiny model from the user."""
    with ExitStack() as undo, torch.random.fork_rng(devices=[]), torch.enable_grad():
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity(transformers.logging.CRITICAL)
        undo.enter_context(warnings.catch_warnings(action="ignore"))
        yield
