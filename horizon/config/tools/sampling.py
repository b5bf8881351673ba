"""Other trainers' keys whose meaning depends on whether the run samples its own replies."""

from horizon.config.schema import as_bool, as_number
from horizon.config.translation import Translation, is_blank

REFUSED_UNDER_GRPO: dict[str, tuple[str, str, object]] = {
    "repetition_penalty": ("a penalty on repeated tokens", "Remove it", 1),
    "do_sample": ("training on greedy replies", "Remove it", True),
    "num_beams": ("beam search", "Remove it", 1),
    "generation_config": ("other ways to sample", "Set temperature, top_p and top_k", None),
    "max_new_tokens": ("this key where a run samples replies", "Set max_completion_length", None),
    "max_prompt_length": ("cutting prompts", "To leave long ones out, set max_length and long_rows: drop", None),
    "trl": ("Axolotl's GRPO settings in a mapping", "Move its keys to the top level", None),
}
"""Elsewhere these have no effect on the weights. Each has its method, its fix, and the value that changes nothing."""

_FOR_INFERENCE = {"top_p": 1, "top_k": 0}
"""LLaMA-Factory's recipes may carry these in any stage. With Horizon's defaults."""
DIFFERS_OUTSIDE_GRPO = {
    "max_completion_length": "Horizon cuts a row only at its end, at max_length",
    "chat_template_kwargs": "Horizon takes these from each row's chat_template_kwargs column",
}


def settle_sampling_keys(translation: Translation) -> None:
    values = translation.values
    if values.get("stage") in ("grpo", "distill"):
        for key, (method, fix, neutral) in REFUSED_UNDER_GRPO.items():
            if not is_blank(value := values.pop(key, None)) and as_number(as_bool(value)) != neutral:
                translation.refuse(key, value, method, fix)
        # TRL's GRPO and distillation go by this key alone. Its other trainers shuffle in any case.
        if as_bool(values.get("shuffle_dataset")) is False:
            del values["shuffle_dataset"]
            values["train_sampling_strategy"] = "sequential"
            translation.renamed.append("shuffle_dataset -> train_sampling_strategy")
        return
    for key, default in _FOR_INFERENCE.items():
        if values.pop(key, None) not in (None, default):
            translation.dropped.append(key)
            translation.takes_tool_defaults = True
    for key, instead in DIFFERS_OUTSIDE_GRPO.items():
        if values.pop(key, None):
            translation.differ(f"{key}: {instead}.")
            translation.takes_tool_defaults = True
