"""The prompts and lengths for which a model's replies would be wrong, or would fail on the device."""

from collections.abc import Iterator, Sequence

from torch import nn

from horizon.errors import UsageError
from horizon.generate.sampling import Sampling
from horizon.model.blueprint import Blueprint
from horizon.model.token_tables import token_tables
from horizon.model.traits import rescales_by_length


def check_request(blueprint: Blueprint, prompts: Sequence[Sequence[int]], sampling: Sampling) -> None:
    """It needs no weights."""
    vocabulary = blueprint.skeleton.get_input_embeddings().num_embeddings
    for index, prompt in enumerate(prompts):
        if not len(prompt):
            raise UsageError(f"Prompt {index} has no tokens: give at least one, such as the model's BOS token")
        if min(prompt) < 0 or max(prompt) >= vocabulary:
            wrong = next(token for token in prompt if not 0 <= token < vocabulary)
            raise UsageError(f"Prompt {index} has the id {wrong}: give ids from 0 to {vocabulary - 1}")
    longest = max(map(len, prompts), default=0)
    for limit, reason in _length_limits(blueprint):
        # The last new token is never read.
        if longest and longest + sampling.max_new_tokens - 1 > limit:
            raise UsageError(
                f"A prompt of {longest:,} tokens and {sampling.max_new_tokens:,} new ones pass {limit:,}, where "
                f"'{blueprint.config.model_type}' {reason}: ask for fewer new tokens, or shorten the prompt"
            )


def _length_limits(blueprint: Blueprint) -> Iterator[tuple[int, str]]:
    model, config = blueprint.skeleton, blueprint.config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    tables = {module for module in model.get_decoder().modules() if isinstance(module, nn.Embedding)}
    if positions and tables - set(token_tables(model).values()):
        yield positions, "has no more positions"
    if positions and rescales_by_length(config):
        rope = config.rope_parameters
        original = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
        yield original or positions, "rescales its positions for all rows at once"
    if getattr(config, "attn_temperature_tuning", False):
        # It counts the cache's columns, of which there are up to an eighth and a few more than tokens.
        yield config.floor_scale * 8 // 9 - 16, "starts to scale its attention by the longest row"
