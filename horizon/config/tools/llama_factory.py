"""The keys of LLaMA-Factory."""

import re
from typing import Any, get_args

from horizon.config.datasets import as_dataset_list
from horizon.config.schema import as_bool, split_commas
from horizon.config.stages import LabelLoss
from horizon.config.tools.shared import (
    EXACT_SCALES,
    KERNELS,
    ONLY_NF4,
    SHARDING,
    UNQUANTISED,
    UNUSED,
    add_sft_loss,
    add_special_tokens,
    add_tokens,
    constant,
    label_weight,
    read_chat_template,
    warn_of_all_linear,
)
from horizon.config.translation import Conversion, Tool, Translation, written

STAGES = {"rm": "reward models", "ppo": "PPO"}
_VISION_TEMPLATES = re.compile(r"(?<![a-z])vl|llava|mllama|minicpm_[ov]|omni|paligemma|pixtral|glm4_?\d?v|ocr|vision")
_PROJECTOR = "Horizon's freeze_vision_tower covers the tower alone. To freeze a projector, name it in frozen_parameters"


def _finetuning_type(translation: Translation, key: str, value: Any) -> None:
    if value == "lora":
        translation.put("use_peft", True, key)
        _default_lora(translation)
    elif value == "freeze":
        _train_some_layers(translation, key)
    elif value == "oft":
        translation.refuse(key, value, "orthogonal fine-tuning (OFT)", "Use lora or full")
    else:
        translation.expect(key, value, "lora, freeze or full")


def _train_some_layers(translation: Translation, key: str) -> None:
    values = translation.values
    translation.put("trainable_layers", values.pop("freeze_trainable_layers", 2), key)
    if (modules := values.pop("freeze_trainable_modules", "all")) not in ("all", ["all"]):
        fix = "Set finetuning_type: full, and name them in trainable_parameters"
        translation.refuse(
            "freeze_trainable_modules", modules, "a count of layers with only some of their modules", fix
        )
    extra = split_commas(values.pop("freeze_extra_modules", []))
    if not isinstance(extra, list):
        translation.expect("freeze_extra_modules", extra, "names of modules")
    elif extra:
        translation.put("trainable_parameters", [f".*{re.escape(str(name))}" for name in extra], "freeze_extra_modules")
    elif values.get("trainable_layers") == 0:
        translation.expect("freeze_trainable_layers", 0, "a count of layers, as nothing else would train")


def _default_lora(translation: Translation) -> None:
    if not translation.is_on("use_peft"):
        return
    translation.default("lora_r", 8)
    if isinstance(rank := translation.values["lora_r"], int):
        translation.default("lora_alpha", 2 * rank)
    translation.default("lora_dropout", 0.0)
    translation.default("lora_target_modules", "all-linear")
    warn_of_all_linear(translation, "LLaMA-Factory")


def _lora_target(translation: Translation, key: str, value: Any) -> None:
    translation.put("lora_target_modules", "all-linear" if value in ("all", ["all"]) else value, key)


def _template(translation: Translation, key: str, value: Any) -> None:
    read_chat_template(translation, key, value)
    if translation.tool is not LLAMA_FACTORY:
        return
    # Horizon refuses freeze_vision_tower for a model that has none, and only the template tells them apart.
    if _VISION_TEMPLATES.search(str(value)):
        translation.default("freeze_vision_tower", True)
        translation.differ(f"By default LLaMA-Factory also freezes the projector. {_PROJECTOR}.")
    elif "freeze_vision_tower" not in translation.values:
        translation.differ("If the model has a vision tower, LLaMA-Factory freezes it. Set freeze_vision_tower: true.")


def _freeze_language_model(translation: Translation, key: str, _: Any) -> None:
    translation.put("frozen_parameters", ["*language_model", "lm_head"], key)


def _new_adapter(translation: Translation, key: str, value: Any) -> None:
    if translation.values.get("adapter_name_or_path"):
        translation.refuse(key, value, "a second adapter", "Run `horizon merge` on the first, and train on the result")
    else:
        translation.dropped.append(key)


def _sft_weight(translation: Translation, key: str, value: Any) -> None:
    add_sft_loss(translation, key, value)
    if translation.values.get("stage") == "dpo" and translation.values.get("per_device_train_batch_size") != 1:
        translation.differ(f"{key}: Horizon averages this loss over a micro-batch's tokens, and not over its replies.")


def pretrain(translation: Translation) -> None:
    """`stage: pt` is next-token training on plain text, packed, with nothing cut off."""
    translation.values["stage"] = "sft"
    translation.takes_tool_defaults = True
    translation.renamed.append("stage: pt -> stage: sft, on text")
    translation.default("packing", True)
    if translation.is_on("packing"):
        translation.default("long_rows", "split")
        translation.differ("stage: pt joins all text and cuts it into blocks. Horizon cuts only the long texts.")
    for key in ("datasets", "eval_datasets"):
        translation.values[key] = [{"format": "text"} | each for each in as_dataset_list(translation.values.get(key))]


def settle_default_lora(translation: Translation) -> None:
    """LoRA is this tool's default, so a recipe need not name it."""
    values = translation.values
    if "finetuning_type" in values or "use_peft" in values:
        return
    if translation.takes_tool_defaults:
        values["finetuning_type"] = "lora"
    else:
        translation.differ("All weights are trained. For LLaMA-Factory's default, add finetuning_type: lora.")


def _quantization_bit(translation: Translation, key: str, value: Any) -> None:
    if str(value) != "4":
        translation.differ(f"{written(key, value)}. {UNQUANTISED}.")
        return
    translation.put("load_in_4bit", True, key)
    if as_bool(translation.values.pop("double_quantization", True)):
        translation.differ(f"double_quantization is on, as it is by default. {EXACT_SCALES}.")


def drop_idle_keys(translation: Translation) -> None:
    """This tool takes these in any stage, and its web UI writes DPO's `pref_loss` into a recipe for KTO."""
    values = translation.values
    if values.get("stage") not in ("grpo", "distill") and values.pop("temperature", None) is not None:
        translation.dropped.append("temperature")
    if values.get("stage") == "kto" and values.get("loss_type", "kto") not in get_args(LabelLoss):
        del values["loss_type"]
        translation.dropped.append("pref_loss")


def _defaults(translation: Translation) -> dict[str, Any]:
    if str(folder := translation.values.get("dataset_dir")).startswith(("REMOTE:", "ONLINE")):
        translation.differ(f"dataset_dir: Horizon reads dataset_info.json from a local folder, not from {folder!r}.")
    if translation.values.get("adapter_name_or_path") and translation.values.get("stage") in ("dpo", "kto"):
        translation.differ("The reference is the model with the adapter as it was. In LLaMA-Factory it is the base.")
    if "long_rows" not in translation.values and translation.values["datasets"]:
        translation.differ("LLaMA-Factory shortens a long row's prompt to keep its reply. Horizon cuts the row's end.")
    if translation.is_on("packing"):
        translation.differ("Horizon keeps packed rows apart. LLaMA-Factory does so only with neat_packing.")
    return {"max_length": 2048}


LLAMA_FACTORY = Tool(
    "LLaMA-Factory",
    markers="cutoff_len finetuning_type lora_rank lora_target template",
    renamed={
        "additional_target": "lora_modules_to_save",
        "early_stopping_steps": "early_stopping_patience",
        "lora_rank": "lora_r",
        "mask_history": "last_reply_only",
        "moe_aux_loss_coef": "router_aux_loss_coef",
        "swanlab_run_name": "run_name",
    },
    converted={
        "kto_chosen_weight": label_weight("desirable_weight"),
        "kto_rejected_weight": label_weight("undesirable_weight"),
        "lora_target": Conversion("`lora_target_modules`, where `all` is `all-linear`.", _lora_target),
        "finetuning_type": Conversion(
            "`lora` is `use_peft`, by default on all linear layers, with rank 8, twice that as alpha, and no dropout. "
            "`freeze` is `trainable_layers`, from `freeze_trainable_layers`, with `freeze_extra_modules`.",
            _finetuning_type,
        ),
        "template": Conversion(
            "Gives way to the model's own. That of a vision-language model sets `freeze_vision_tower`.", _template
        ),
        "quantization_bit": Conversion(
            "4 is `load_in_4bit`, with a warning unless `double_quantization` is false. "
            "Others train on the unquantised base.",
            _quantization_bit,
        ),
        "freeze_language_model": Conversion("`frozen_parameters`.", _freeze_language_model),
        "add_tokens": Conversion("`added_tokens`.", add_tokens),
        "add_special_tokens": Conversion("`added_tokens`.", add_special_tokens),
        "new_special_tokens": Conversion("`added_tokens`.", add_special_tokens),
        "create_new_adapter": Conversion("Refused beside `adapter_name_or_path`.", _new_adapter),
        "pref_ftx": Conversion("The weight of `sft`, which is added to `loss_type`.", _sft_weight),
        "disable_shuffling": constant("train_sampling_strategy", "sequential"),
    },
    dropped={
        SHARDING: """
            chunk_size cpu_infer expert_model_parallel_size hyper_parallel_args kt_optimize_rule master_addr master_port
            moe_token_dispatcher_type overlap_grad_reduce overlap_param_gather pipeline_model_parallel_size
            sequence_parallel tensor_model_parallel_size use_distributed_optimizer use_hyper_parallel use_kt use_mca
            virtual_pipeline_model_parallel_size""",
        KERNELS: """
            apply_rope_fusion bias_activation_fusion moe_grouped_gemm offload_folder recompute_granularity
            upcast_layernorm upcast_lmhead_output use_reentrant_gc use_unsloth use_unsloth_gc use_v1_kernels""",
        "Horizon loads the model and the rows itself": """
            buffer_size cache_dir data_shared_file_system hf_hub_token ms_hub_token om_hub_token use_fast_tokenizer
            visual_inputs""",
        "Horizon has its own logs": """
            enable_torch_profiler include_effective_tokens_per_second print_param_status profile_modules
            profiler_active_steps profiler_output_dir profiler_profile_memory profiler_record_shapes profiler_repeat
            profiler_wait_steps profiler_warmup_steps profiler_with_stack""",
        "They are for generating": """
            do_sample eval_num_beams generation_config generation_max_length generation_num_beams infer_backend
            infer_dtype length_penalty max_new_tokens num_beams repetition_penalty skip_special_tokens
            use_kv_cache vllm_config vllm_enforce_eager vllm_gpu_util vllm_max_lora_rank vllm_maxlen""",
        "Horizon reads no video or audio": """
            audio_sampling_rate use_audio_in_video video_fps video_max_pixels video_maxlen video_min_pixels
            video_resolution""",
        UNUSED: """
            apollo_layerwise apollo_proj apollo_proj_type apollo_rank apollo_scale apollo_scale_front apollo_scale_type
            apollo_target apollo_update_interval asft_alpha badam_mask_mode badam_mode badam_start_block
            badam_switch_interval badam_switch_mode badam_update_ratio badam_verbose double_quantization export_device
            export_hub_model_id export_legacy_format export_quantization_bit export_quantization_dataset
            export_quantization_maxlen export_quantization_nsamples export_size freeze_extra_modules
            freeze_trainable_layers freeze_trainable_modules galore_layerwise galore_proj_type galore_rank galore_scale
            galore_target galore_update_interval init_special_tokens kt_lora_expert_intermediate_size kt_lora_expert_num
            module_dropout oft_block_size oft_rank oft_target pissa_convert
            pissa_iter ppo_buffer_size ppo_epochs ppo_score_norm ppo_target ppo_whiten_rewards quantization_device_map
            ref_model_quantization_bit reward_model_adapters
            reward_model_quantization_bit reward_model_type""",
    },
    differs={
        UNQUANTISED: "kt_weight_path",
        ONLY_NF4: "quantization_method quantization_type",
        "Horizon tokenises the data sets anew. To train on the tokens saved there, name that in datasets": """
            tokenized_path""",
        "Horizon runs the model's own attention, with no shift": "shift_attn",
        _PROJECTOR: "freeze_multi_modal_projector",
        "Horizon sizes images as the model's processor does. Resize them beforehand": """
            crop_to_patches image_do_pan_and_scan image_max_pixels image_min_pixels image_resolution""",
        "Horizon does not look for images there. Give their paths in the rows": "media_dir",
        "Horizon shuffles all rows together. To change a data set's share, give it a weight": """
            interleave_probs mix_strategy""",
        "Horizon renders chats with the model's template, as the rows have them": """
            default_system enable_thinking preserve_thinking split_special_tokens tool_format""",
        "Horizon grows the vocabulary for added_tokens, and only for those": "resize_vocab",
        "Horizon leaves padding out of the loss": "ignore_pad_token_for_loss",
        "Horizon evaluates one loss, over all the evaluation data": "compute_accuracy eval_on_each_dataset",
    },
    refused={
        "the GaLore optimizer": "use_galore",
        "the APOLLO optimizer": "use_apollo",
        "the BAdam optimizer": "use_badam",
        "the Adam-mini optimizer": "use_adam_mini",
        "the Muon optimizer": "use_muon",
        "the DFT loss": "use_dft_loss",
        "the ASFT loss": "use_asft_loss",
        "the EAFT loss": "use_eaft_loss",
        "the BCO loss": "pref_bco_weight",
        "new tokens that start from descriptions": "new_special_tokens_config",
        "PiSSA": "pissa_init",
        "LLaMA Pro": "use_llama_pro",
        "mixture-of-depths": "mixture_of_depths",
        "training from random weights": "train_from_scratch",
        "a reference other than the starting model": "ref_model ref_model_adapters",
        "an adapter in a subfolder, other than by its whole path": "adapter_folder",
        "added LoRA experts": "kt_use_lora_experts",
        "exporting as a job of its own": "export_dir",
    },
    off={
        "double_quantization": (),
        "freeze_trainable_layers": (),
        "enable_thinking": (True,),
        "finetuning_type": ("full",),
        "ignore_pad_token_for_loss": (True,),
        "mix_strategy": ("concat",),
        "quantization_method": ("bnb", "bitsandbytes"),
        "quantization_type": ("nf4",),
    },
    defaults=_defaults,
)
