"""Driving the engine directly, with a schedule that the test chooses."""

import dataclasses
from contextlib import closing, contextmanager
from unittest import mock

from horizon import TrainingArguments
from horizon.data.batch import Batch
from horizon.dp import Placement, Ranks
from horizon.model.blueprint import Blueprint
from horizon.model.losses import CrossEntropy, LogProbabilityLoss
from horizon.plan import Planner
from horizon.stream.model import StreamedModel
from horizon.stream.schedule import Schedule, Wave
from tests.helpers import padded

POLICIES = ("host", "recompute", "attention", "keep", "products")


class FunctionLoss(LogProbabilityLoss):
    def __init__(self, function):
        self.function = function

    def of_log_probabilities(self, log_probabilities, batch):
        return self.function(log_probabilities, batch)


class Rig(StreamedModel):
    """A streamed model with an optimizer, and no trainer around them."""

    def __init__(self, blueprint, *, updates_on_device=False):
        ranks, placement = Ranks(), Placement(updates_on_device=updates_on_device)
        super().__init__(blueprint, lambda: ranks.new_store(blueprint.layout, blueprint.device, placement))
        self.optimizer = ranks.new_optimizer(self.store, blueprint.device, placement, blueprint.args.seed)
        self.engine.update = self.optimizer

    def step(self, schedule, loss, *, train, seed=(0,)):
        """`loss` is the weight of the cross-entropy, or a function of the log-probabilities."""
        loss = FunctionLoss(loss) if callable(loss) else CrossEntropy(loss)
        return self.forward_backward(schedule, loss, seed) if train else self.forward(schedule, loss)

    def close(self):
        self.optimizer.close()
        super().close()


@contextmanager
def rig_of(model, device="cpu", *, updates_on_device=False, **settings):
    """A rig that holds the weights of a plain model. It computes in fp32, unfused, unless told otherwise."""
    args = TrainingArguments(**{"use_cpu": device == "cpu", "bf16": False, "torch_compile": False} | settings)
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    with closing(Rig(Blueprint(model.config, args, frozen), updates_on_device=updates_on_device)) as rig:
        state = model.state_dict()
        for name in rig.store.layout.entries:
            rig.store.write(name, state[name])
        yield rig


@contextmanager
def planned(**choices):
    """A trainer that is constructed inside gets a plan with these choices, even those that shape its store."""
    search = Planner.search
    with mock.patch.object(Planner, "search", lambda *args: dataclasses.replace(search(*args), **choices)):
        yield


def batch_of(rows):
    inputs = padded(rows)
    return Batch({"input_ids": inputs["input_ids"]}, inputs["labels"], [len(row["input_ids"]) for row in rows])


def schedule_of(rig, waves, policies=POLICIES, **choices):
    """`waves` holds lists of batches. The blocks take `policies` in turn."""
    blocks = rig.blueprint.costs.blocks
    named = {block.name: policies[index % len(policies)] for index, block in enumerate(blocks)}
    return Schedule([Wave(batches, named) for batches in waves], **choices)


def weight_of(waves):
    return 1 / sum(batch.targets for batches in waves for batch in batches)


def plain_backward(model, waves, before_batch=lambda index: None):
    """The step's loss by plain transformers, which leaves the gradients on `model`."""
    model.train().zero_grad()
    total = 0.0
    for index, batch in enumerate(batch for batches in waves for batch in batches):
        before_batch(index)
        inputs = {key: value.to(model.device) for key, value in (batch.inputs | {"labels": batch.labels}).items()}
        loss = model(**inputs, num_items_in_batch=round(1 / weight_of(waves)), use_cache=False).loss
        loss.backward()
        total += loss.item()
    return total
