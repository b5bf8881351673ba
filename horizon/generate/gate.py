"""Refusing a model that would not generate as it does in plain transformers."""

import functools
import logging
import warnings
import weakref
from contextlib import ExitStack, closing

import torch
import transformers

from horizon.config import TrainingArguments
from horizon.errors import UsageError, first_paragraph
from horizon.generate.cache import RowCache
from horizon.generate.passes import Decoder, prefill
from horizon.generate.rows import Rows
from horizon.generate.sampling import Sampling
from horizon.model.blueprint import Blueprint
from horizon.model.span_attention import uses_attention_interface
from horizon.plan.generation import GenerationPlan
from horizon.store import Store
from horizon.stream.model import StreamedModel
from horizon.verify import reference
from horizon.verify.gate import is_tested
from horizon.verify.shrinking import shrink

logger = logging.getLogger(__name__)

_PROMPT_TOKENS, _SAMPLING = (11, 1, 6), Sampling(max_new_tokens=5)
_PLAN = GenerationPlan(2, 16, prefill_rows=3, prefill_tokens=33, resident_units=frozenset())
"""With these, replies pass any window of the tiny model, a row is used again, and the cache moves left."""
_TOLERANCE = 1e-3
_MAX_PARAMETERS = 100_000_000
_checked: weakref.WeakSet[Blueprint] = weakref.WeakSet()


class _StrictCache(RowCache):
    """A cache that no model may ask for its length. What it did with that might show only in long replies."""

    def get_seq_length(self, layer_idx: int = 0) -> int:
        raise ValueError("it takes positions from the length of the cache, which all rows share")


def check_model(blueprint: Blueprint) -> None:
    """Unless Horizon's tests cover the model, compare a tiny one of its structure with plain transformers."""
    name, args = blueprint.config.model_type, blueprint.args
    if blueprint in _checked or is_tested(blueprint.config, args):
        return
    logger.info("Horizon's tests do not cover this '%s' model, so its replies are checked against transformers.", name)
    with ExitStack() as undo, torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        undo.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity(transformers.logging.CRITICAL)
        try:
            if not uses_attention_interface(blueprint.skeleton):
                raise ValueError("its attention is its own, and not behind transformers' interface")
            trusted = args.trust_remote_code
            on_cpu = TrainingArguments(use_cpu=True, bf16=False, torch_compile=False, trust_remote_code=trusted)
            _compare(Blueprint(shrink(blueprint.config, trust_remote_code=trusted), on_cpu))
        except Exception as error:  # The model's own code runs here, and may raise anything.
            cause = first_paragraph(error).rstrip(".") or type(error).__name__
            raise UsageError(
                f"Horizon cannot generate from '{name}' ({cause}). Choose a model type from docs/models.md."
            ) from error
    _checked.add(blueprint)


@torch.no_grad()
def _compare(blueprint: Blueprint) -> None:
    if blueprint.layout.parameters > _MAX_PARAMETERS:
        raise ValueError("it cannot be made small enough to check")
    torch.default_generator.manual_seed(0)
    plain = reference.plain_model(blueprint).eval()
    prompts = [tuple(torch.randint(3, blueprint.costs.vocabulary // 2, (n,)).tolist()) for n in _PROMPT_TOKENS]
    with closing(StreamedModel(blueprint, lambda: Store(blueprint.layout))) as model:
        state = plain.state_dict()
        for name in blueprint.layout.entries:
            model.store.write(name, state[name])
        with model.inference(_PLAN.resident_units) as inference:
            sample = prefill(inference, [[0]])
            cache = _StrictCache(sample.cache, _PLAN.rows, _PLAN.width, blueprint.device)
            decoder = Decoder(inference, cache, sample.layer_of, _SAMPLING, compiled=False)
            indices = {prompt: [index] for index, prompt in enumerate(prompts)}
            replies = Rows(decoder, functools.partial(prefill, inference), _PLAN, _SAMPLING, [0], indices).generate()
    for index, prompt in enumerate(prompts):
        ids = torch.tensor([*prompt, *replies[index].ids])
        logits = plain(input_ids=ids[None, :-1], use_cache=False).logits[0]
        expected = logits.log_softmax(1).gather(1, ids[1:, None])[len(prompt) - 1 :, 0]
        gap = float((expected - torch.tensor(replies[index].log_probabilities)).abs().max())
        if not gap <= _TOLERANCE:
            raise ValueError(f"a token's log-probability differs from transformers' by {gap:.1e}")
