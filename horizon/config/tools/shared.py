"""Keys that transformers and peft give to all of these trainers, and conversions that several of them need."""

import re
from typing import Any

from horizon.config.schema import split_commas
from horizon.config.translation import Conversion, Tool, Translation, written

SHARDING = "Horizon does its own offloading, with no launcher"
KERNELS = "Horizon picks its own kernels and plans its own memory"
UNUSED = "They tune a method that is off, or that is refused by its own key"
UNQUANTISED = "Horizon trains on the unquantised base, which takes more host memory"
ONLY_NF4 = "Horizon's 4-bit base is NF4"
EXACT_SCALES = "Horizon does not quantise the scales of a 4-bit base"
OWN_TEMPLATE = "gives way to the model's own chat template"

# Horizon's optimizer, and the other names of the same update.
OPTIMIZERS = {
    "adamw": """
        adamw_anyprecision adamw_apex_fused adamw_hf adamw_torch_npu_fused adamw_torch_xla optimi_adamw
        paged_adamw_32bit""",
    "adamw_8bit": "adamw_bnb_8bit adamw_torch_8bit ao_adamw_8bit paged_adamw_8bit",
}
# These keep AdamW's moments in a form that Horizon lacks.
NEAR_8BIT = ("adamw_torch_4bit", "ao_adamw_4bit", "ao_adamw_fp8")


def is_jinja(value: Any) -> bool:
    return isinstance(value, str) and bool(re.search(r"\{[{%]", value))


def read_chat_template(translation: Translation, key: str, value: Any) -> None:
    """A template's text is kept, and its name gives way to the model's own template."""
    if is_jinja(value):
        if "chat_template_path" in translation.overridden:
            return
        if key == "chat_template":
            translation.values[key] = value
        else:
            translation.put("chat_template", value, key)
    elif not isinstance(value, str):
        translation.expect(key, value, "a template's name or its Jinja text")
    elif key == "chat_template_jinja":
        translation.put("chat_template_path", value, key)
    elif value not in ("jinja", "tokenizer_default") and not translation.values.get("chat_template_path"):
        translation.differ(
            f"{written(key, value)} {OWN_TEMPLATE}. If the model has none, or you want another, set "
            "chat_template_path to a Jinja file or to a chat model."
        )


def warn_of_all_linear(translation: Translation, tool: str) -> None:
    """For a tool that lists the model's linear modules itself. Fused experts and routers are not among those."""
    if translation.values.get("lora_target_modules") == "all-linear":
        translation.differ(
            f"In a MoE, all-linear may also adapt experts and routers that {tool} leaves out. For attention alone, "
            "name its projections in lora_target_modules."
        )


def tracker(name: str) -> Conversion:
    return Conversion(f"Adds `{name}` to `report_to`.", lambda translation, key, _: translation.add_tracker(name, key))


def variable(name: str, starts: str | None = None) -> Conversion:
    """A tracker's setting. With `starts`, it also turns that tracker on."""

    def apply(translation: Translation, key: str, value: Any) -> None:
        translation.set_variable(name, value, key)
        if starts:
            translation.add_tracker(starts, key)

    return Conversion(f"`{name}` in `env`{f', and `{starts}` in `report_to`' if starts else ''}.", apply)


def constant(target: str, value: Any) -> Conversion:
    return Conversion(f"`{written(target, value)}`.", lambda translation, key, _: translation.put(target, value, key))


def add_tokens(translation: Translation, key: str, value: Any) -> None:
    """Several keys of one recipe may each add some."""
    tokens, held = split_commas(value), translation.values.get("added_tokens") or []
    if not isinstance(tokens, list) or not isinstance(held, list):
        translation.expect(key, value, "a list of tokens")
    elif "added_tokens" not in translation.overridden:
        translation.values["added_tokens"] = [*held, *(token for token in tokens if token not in held)]
        translation.renamed.append(f"{key} -> added_tokens")


def add_special_tokens(translation: Translation, key: str, value: Any) -> None:
    add_tokens(translation, key, value)
    translation.differ(f"{key}: these are added as ordinary tokens, which decoding does not skip.")


def label_weight(target: str) -> Conversion:
    """Another trainer's name for one of KTO's weights, which its recipes may carry in any stage."""

    def convert(translation: Translation, key: str, weight: Any) -> None:
        if translation.values.get("stage") == "kto":
            translation.put(target, weight, key)
        else:
            translation.dropped.append(key)

    return Conversion(f"`{target}`, under `stage: kto`.", convert)


def add_sft_loss(translation: Translation, key: str, weight: Any) -> None:
    """The chosen reply's cross-entropy, beside the loss of the pair."""
    values = translation.values
    if values.get("stage") == "kto":
        translation.refuse(key, weight, "a cross-entropy term in KTO", "Remove it")
        return
    if values.get("stage", "dpo") != "dpo":
        translation.dropped.append(key)
        return
    names = values.get("loss_type") or "sigmoid"
    names = names if isinstance(names, list) else [names]
    weights = values.get("loss_weights")
    values["loss_type"] = [*names, "sft"]
    values["loss_weights"] = [*(weights if isinstance(weights, list) else [1.0] * len(names)), weight]
    translation.renamed.append(f"{key} -> the weight of sft in loss_type")


def _half_precision(translation: Translation, key: str, _: Any) -> None:
    if not translation.is_on("bf16") and "bf16" not in translation.overridden:
        translation.values.pop("bf16", None)
    translation.differ(f"{key}: Horizon has no fp16, and computes in bf16 on a GPU. bf16: false gives fp32.")


_FP16 = Conversion("bf16 on a GPU, with a warning.", _half_precision)

SHARED = Tool(
    "Any trainer",
    converted={
        "chat_template": Conversion("Jinja text is used. A name gives way to the model's own.", read_chat_template),
        "rpo_alpha": Conversion("The weight of `sft`, which is added to `loss_type`.", add_sft_loss),
        "fp16": _FP16,
        "float16": _FP16,
        "use_swanlab": tracker("swanlab"),
        "swanlab_project": variable("SWANLAB_PROJECT"),
        "swanlab_workspace": variable("SWANLAB_WORKSPACE"),
        "swanlab_mode": variable("SWANLAB_MODE"),
        "swanlab_logdir": variable("SWANLAB_LOG_DIR"),
    },
    dropped={
        SHARDING: """
            accelerator_config deepspeed fsdp fsdp_config fsdp_min_num_params fsdp_transformer_layer_cls_to_wrap
            parallelism_config ray_init_kwargs ray_num_workers ray_run_name ray_storage_path placement_strategy
            resources_per_worker use_ray""",
        KERNELS: "auto_find_batch_size fp16_full_eval fp8_backend fp8_enable_fsdp_float8_all_gather use_kernels",
        UNUSED: """
            bnb_4bit_quant_storage eaft_alpha loraplus_lr_embedding simpo_gamma""",
    },
    differs={
        UNQUANTISED: "load_in_8bit",
        ONLY_NF4: "bnb_4bit_quant_type",
        EXACT_SCALES: "use_bnb_nested_quant",
        "Horizon adds no noise to the embeddings": "neftune_noise_alpha noisy_embedding_alpha",
        "Horizon takes the rope from the model's config.json. Scale it in a copy": "rope_scaling",
        "Horizon does not group rows by length, so a step holds other rows": "group_by_length sortish_sampler",
        "Horizon averages the loss over all of a step's target tokens": "average_tokens_across_devices",
        "Horizon goes on from the row at which a checkpoint stopped": "ignore_data_skip",
        "Horizon gives AdamW no further arguments": "optim_args",
        "Horizon evaluates the loss, and generates nothing": "do_predict predict_with_generate",
        "Horizon reads no secret from a recipe. Log in with the tracker's own command": "comet_api_key swanlab_api_key",
        "Horizon does not pass this to the tracker": """
            project swanlab_lark_secret swanlab_lark_webhook_url trackio_bucket_id trackio_space_id
            trackio_static_space_id""",
    },
    refused={
        "DoRA": "use_dora",
        "LoRA+": "loraplus_lr_ratio",
        "optimizers for chosen modules, such as GaLore": "optim_target_modules",
        "label smoothing of the cross-entropy": "label_smoothing_factor",
        "labels other than the next token": "label_names",
        "reward models": "reward_model",
        "length-desensitised DPO (LD-DPO)": "ld_alpha",
        "a run that does not train": "do_train",
        "transformers' debugging hooks": "debug",
    },
    off={
        "average_tokens_across_devices": (True,),
        "bnb_4bit_quant_type": ("nf4",),
        "chat_template": ("tokenizer_default", False),
        "do_train": (True,),
        "label_names": (["labels"],),
        "project": ("huggingface",),
    },
)
