"""The keys of Axolotl, other than those of its data sets."""

import re
from typing import Any

from horizon.config.datasets import as_dataset_list
from horizon.config.schema import shown
from horizon.config.tools.shared import (
    EXACT_SCALES,
    KERNELS,
    ONLY_NF4,
    SHARDING,
    UNQUANTISED,
    UNUSED,
    add_special_tokens,
    add_tokens,
    constant,
    label_weight,
    read_chat_template,
    tracker,
    variable,
    warn_of_all_linear,
)
from horizon.config.translation import Conversion, Tool, Translation, written

# The packages of the plugins that only change kernels, sharding or logs.
HARMLESS_PLUGINS = (
    *("context_parallel", "cut_cross_entropy", "expert_parallel", "fla_sm120_shim", "kernels", "liger", "lm_eval"),
    "swanlab",
)
_LANGUAGE_MODEL = re.compile(r"\^?(model\\?\.)?language_model(\\?\.)?(\.?\*)?")
_ROW_RANGE = re.compile(r".+\[\d*(:\d*)?\]")
_LITERAL_DOT = re.compile(r"(?<!\\)\.(?!\+)")
"""In Axolotl's patterns a dot is a wildcard only before a plus."""
_HEAD_OR_EMBEDDING = re.compile(r"\^?(lm_head|embed_tokens)(\\?\.)?(\.?\*|weight\$?)?")


def _adapter(translation: Translation, key: str, value: Any) -> None:
    if value not in ("lora", "qlora"):
        translation.refuse(key, value, "this adapter method", "Use lora")
        return
    translation.put("use_peft", True, key)
    if translation.is_on("use_peft"):
        translation.default("lora_dropout", 0.0)
        if value == "qlora" and not translation.is_on("load_in_8bit"):
            if translation.values.get("load_in_4bit", False) is None:
                del translation.values["load_in_4bit"]
            translation.default("load_in_4bit", True)
            if translation.is_on("load_in_4bit") and "bnb_config_kwargs" not in translation.values:
                translation.differ(f"{key}: qlora has double quantisation. {EXACT_SCALES}.")


def _target_linear(translation: Translation, key: str, _: Any) -> None:
    """Axolotl adds all linear layers to the named ones, which matter only if they are something else."""
    if "lora_target_modules" in translation.overridden:
        return
    named = translation.values.pop("lora_target_modules", None)
    if any(name in str(named) for name in ("embed_tokens", "lm_head")):
        translation.refuse("lora_target_modules", named, "LoRA on the embedding or the head", "Remove those names")
    translation.put("lora_target_modules", "all-linear", key)
    warn_of_all_linear(translation, "Axolotl")


def _preference(translation: Translation, key: str, value: Any) -> None:
    if value == "grpo":
        fix = "Set stage: grpo, move the keys under trl to the top level, and give the rows a prompt column"
        translation.refuse(key, value, "GRPO with Axolotl's data transforms", fix)
        return
    if value not in ("dpo", "ipo", "kto"):
        name = value.upper() if isinstance(value, str) and value.isalnum() else "this objective"
        translation.refuse(key, value, name, "Its preference tuning is dpo, ipo or kto")
        return
    translation.put("stage", "kto" if value == "kto" else "dpo", key)
    if value == "ipo":
        translation.put("loss_type", "ipo", key)


def _trl(translation: Translation, key: str, value: Any) -> None:
    """Of these settings, which are for online methods, DPO and KTO read only beta."""
    if not isinstance(value, dict):
        translation.expect(key, value, "a mapping")
        return
    if value.get("beta") is not None and translation.values.get("stage") in ("dpo", "kto"):
        translation.put("beta", value["beta"], "trl.beta")
    if set(value) - {"beta"}:
        translation.dropped.append(key)


def _plugins(translation: Translation, key: str, value: Any) -> None:
    for plugin in value if isinstance(value, list) else [value]:
        if not str(plugin).startswith(tuple(f"axolotl.integrations.{name}." for name in HARMLESS_PLUGINS)):
            translation.refuse(key, plugin, "this plugin's method")
    translation.dropped.append(key)


def _pretraining_dataset(translation: Translation, key: str, value: Any) -> None:
    translation.put("datasets", [{"type": "pretrain"} | entry for entry in as_dataset_list(value)], key)
    translation.default("streaming", True)


def _batch_size(translation: Translation, key: str, value: Any) -> None:
    values = translation.values
    given, wanted = "per_device_train_batch_size", "gradient_accumulation_steps"
    if values.get(given) is None:
        given, wanted = wanted, given
    if isinstance(value, int) and isinstance(part := values.get(given), int) and 0 < part <= value:
        translation.put(wanted, value // part, key)
    else:
        translation.expect(key, value, "the rows of a step, beside a micro_batch_size that is no larger")


def _minimum_rate(translation: Translation, key: str, value: Any) -> None:
    if translation.values.get("lr_scheduler_type", "cosine") == "cosine":
        translation.values["lr_scheduler_type"] = "cosine_with_min_lr"
        translation.put("lr_scheduler_kwargs", {"min_lr_rate": value}, key)
    else:
        translation.dropped.append(key)


def _excess_length(translation: Translation, key: str, value: Any) -> None:
    if value == "raise":
        translation.differ(f"{key}: raise. Horizon leaves long rows out, and does not stop.")
    translation.put("long_rows", "drop" if value == "raise" else value, key)


def _special_tokens(translation: Translation, key: str, value: Any) -> None:
    """The end and padding tokens have been taken out by now, as spellings of Horizon's keys."""
    if not isinstance(value, dict):
        add_tokens(translation, key, value)
        return
    for name, token in value.items():
        if name in ("eos_token", "pad_token"):
            translation.put(name, token, f"{key}.{name}")
        elif name in ("bos_token", "unk_token"):
            translation.differ(f"{written(name, token)} is not set. Horizon keeps the tokenizer's own.")
        elif name == "additional_special_tokens":
            add_special_tokens(translation, f"{key}.{name}", token)
        else:
            translation.expect(f"A key of {key}", name, "bos_token, eos_token, pad_token or unk_token")


def _freeze_encoders(translation: Translation, key: str, _: Any) -> None:
    translation.put("freeze_vision_tower", True, key)
    translation.differ(f"{key}: only the vision tower is frozen. Name a projector or audio tower in frozen_parameters.")


def _unfrozen(translation: Translation, key: str, value: Any) -> None:
    """Lists of the whole language model often have names that match nothing, so those freeze the tower instead."""
    patterns = [str(pattern) for pattern in value] if isinstance(value, list) else [str(value)]
    others = [pattern for pattern in patterns if not _LANGUAGE_MODEL.fullmatch(pattern)]
    if any(map(_ROW_RANGE.fullmatch, patterns)):
        translation.refuse(key, value, "training only some rows of a tensor", "Remove the range in brackets")
    elif others == patterns or not all(map(_HEAD_OR_EMBEDDING.fullmatch, others)):
        translation.put("trainable_parameters", [_LITERAL_DOT.sub(r"\\.", pattern) for pattern in patterns], key)
    elif translation.is_on("use_peft"):
        translation.differ(f"{key}: the adapters train, and nothing else. freeze_vision_tower leaves out a tower's.")
    else:
        _freeze_encoders(translation, key, value)
        if not any("lm_head" in pattern for pattern in others):
            translation.differ(f"{key}: the head trains too, unless frozen_parameters names lm_head.")


def _long_rows(translation: Translation) -> str:
    texts = {entry.get("format") == "text" for entry in translation.values["datasets"]}
    if len(texts) > 1 and "long_rows" not in translation.values:
        translation.differ("Axolotl splits long text and drops other long rows. long_rows holds for every data set.")
    return "split" if texts == {True} else "drop"


def _add_end_and_padding(translation: Translation) -> None:
    """Axolotl adds them, before any other token, if the tokenizer lacks them."""
    values = translation.values
    named = {key: values[key] for key in ("eos_token", "pad_token") if values.get(key)}
    named = {key: token for key, token in named.items() if isinstance(token, str) and key not in translation.overridden}
    held = values.get("added_tokens", [])
    if not named or not isinstance(held, list) or "added_tokens" in translation.overridden:
        return
    values["added_tokens"] = [*dict.fromkeys(named.values()), *(each for each in held if each not in named.values())]
    translation.renamed += [f"{key} -> added_tokens, if it is new" for key in named]
    if translation.is_on("use_peft") and not values.get("lora_modules_to_save"):
        translation.differ(
            f"If the tokenizer lacks {' or '.join(map(shown, dict.fromkeys(named.values())))}, it is added, and the "
            "embedding and the head then train whole. Axolotl would leave them frozen."
        )


def _keep_best(translation: Translation) -> None:
    """Under early stopping Axolotl ends on the best checkpoint, if it saves only at steps that it evaluates."""
    values = translation.values
    if not values.get("early_stopping_patience") or values.get("stage") in ("dpo", "grpo", "kto"):
        return
    saving, evaluating = values.get("save_steps"), values.get("eval_steps")
    if isinstance(saving, int) and isinstance(evaluating, int) and evaluating and not saving % evaluating:
        translation.default("load_best_model_at_end", True)
    elif "load_best_model_at_end" not in values:
        translation.differ(
            "early_stopping_patience: the run ends on its last weights, and Axolotl's on its best checkpoint. For "
            "that, set load_best_model_at_end: true, and make save_steps a multiple of eval_steps."
        )


def _defaults(translation: Translation) -> dict[str, Any]:
    values = translation.values
    defaults = {
        "max_length": 512,
        "long_rows": _long_rows(translation),
        "per_device_train_batch_size": 1,
        "num_train_epochs": 1,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.03,
        "output_dir": "model-out",
        "save_total_limit": 4,
        "logging_steps": 10,
    }
    if values.get("stage") == "grpo":  # Axolotl keeps every prompt, whatever its length.
        del defaults["max_length"], defaults["long_rows"]
    if translation.takes_tool_defaults:
        _add_end_and_padding(translation)
        _keep_best(translation)
        if "warmup_steps" not in values:
            translation.differ("Axolotl's default warm-up stops at 100 steps. Over 3,300 steps, set warmup_steps: 100.")
    if not values.get("saves_per_epoch") and not values.get("save_steps"):
        defaults["save_strategy"] = "epoch"
    if values["eval_datasets"] or values.get("eval_split"):
        defaults["per_device_eval_batch_size"] = values.get("per_device_train_batch_size", 1)
        if not values.get("evals_per_epoch"):
            defaults["eval_strategy"] = "steps" if values.get("eval_steps") else "epoch"
    return defaults


_TOKENS = Conversion(
    "`eos_token` and `pad_token`, and under Axolotl's defaults `added_tokens`. The tokenizer keeps its BOS and UNK.",
    _special_tokens,
)

AXOLOTL = Tool(
    "Axolotl",
    markers="adapter base_model rl",
    renamed={
        "dpo_beta": "beta",
        "dpo_loss_type": "loss_type",
        "dpo_loss_weights": "loss_weights",
        "lora_model_dir": "adapter_name_or_path",
        "peft_use_rslora": "use_rslora",
        "mlflow_run_name": "run_name",
        "swanlab_experiment_name": "run_name",
        "trackio_run_name": "run_name",
    },
    converted={
        "adapter": Conversion(
            "`lora` and `qlora` are `use_peft`, by default with no dropout. `qlora` also sets `load_in_4bit`.", _adapter
        ),
        "lora_target_linear": Conversion("`lora_target_modules: all-linear`.", _target_linear),
        "rl": Conversion("`dpo` and `ipo` are `stage: dpo`, and `kto` is `stage: kto`.", _preference),
        "kto_desirable_weight": label_weight("desirable_weight"),
        "kto_undesirable_weight": label_weight("undesirable_weight"),
        "trl": Conversion("Its `beta`.", _trl),
        "plugins": Conversion(f"Dropped: {', '.join(HARMLESS_PLUGINS)}. Any other is refused.", _plugins),
        "pretraining_dataset": Conversion("`datasets` of text, with `streaming`.", _pretraining_dataset),
        "batch_size": Conversion("`gradient_accumulation_steps`, for this many rows in a step.", _batch_size),
        "cosine_min_lr_ratio": Conversion("The `cosine_with_min_lr` schedule.", _minimum_rate),
        "excess_length_strategy": Conversion("`long_rows`.", _excess_length),
        "chat_template_jinja": Conversion("`chat_template`, or `chat_template_path` for a file.", read_chat_template),
        "tokens": Conversion("`added_tokens`. A mapping is read as `special_tokens`.", _special_tokens),
        "special_tokens": _TOKENS,
        "freeze_mm_modules": Conversion("`freeze_vision_tower`.", _freeze_encoders),
        "unfrozen_parameters": Conversion(
            "`trainable_parameters`. The whole language model is `freeze_vision_tower`.", _unfrozen
        ),
        "curriculum_sampling": constant("train_sampling_strategy", "sequential"),
        "float32": constant("bf16", False),
        "use_wandb": tracker("wandb"),
        "use_mlflow": tracker("mlflow"),
        "use_comet": tracker("comet_ml"),
        "use_tensorboard": tracker("tensorboard"),
        "use_trackio": tracker("trackio"),
        "wandb_project": variable("WANDB_PROJECT", starts="wandb"),
        "wandb_entity": variable("WANDB_ENTITY"),
        "wandb_mode": variable("WANDB_MODE"),
        "wandb_run_id": variable("WANDB_RUN_ID"),
        "mlflow_experiment_name": variable("MLFLOW_EXPERIMENT_NAME", starts="mlflow"),
        "mlflow_tracking_uri": variable("MLFLOW_TRACKING_URI"),
        "comet_project_name": variable("COMET_PROJECT_NAME", starts="comet_ml"),
        "comet_workspace": variable("COMET_WORKSPACE"),
    },
    dropped={
        SHARDING: """
            context_parallel context_parallel_size ddp deepcompile device device_map dp_replicate_size dp_shard_size
            experimental_skip_move_to_device expert_parallel_backend expert_parallel_dispatch_chunks
            expert_parallel_fallback_on_unsupported expert_parallel_num_nvl_bytes expert_parallel_num_rdma_bytes
            expert_parallel_save_dispatch expert_parallel_size fsdp_final_state_dict_type fsdp_version heads_k_stride
            qlora_sharded_model_loading ring_attn_func sequence_parallel_degree tensor_parallel_size world_size""",
        KERNELS: """
            autotune_cache_path autotune_neighborhood autotune_profiles batch_flattening bfloat16 chunked_cross_entropy
            chunked_cross_entropy_num_chunks cut_cross_entropy cut_cross_entropy_accum_c_fp32
            cut_cross_entropy_c_grad_chunk_size dpo_padding_free dpo_use_liger_kernel dpo_use_logits_to_keep
            dsv4_bf16_all dsv4_fp4_grouped_mode dsv4_fp8_lora_kernel dsv4_fp8_nonexpert_mode dsv4_shared_mlp_lora_kernel
            eager_attention embeddings_skip_upcast expert_backend experts_implementation fa_varlen_kwargs_in_collator
            flash_attn_cross_entropy flash_attn_d512 flash_attn_fuse_mlp flash_attn_fuse_qkv flash_attn_rms_norm
            flash_optimum flex_attention flex_attn_compile_kwargs fp32_norm_classes fp32_norms fused_attn_kernel
            gc_collect_steps gc_steps gemma4_hybrid_attn_impl gpu_memory_limit large_head_attention layer_offloading
            liger_cross_entropy liger_kernel_impl liger_rms_norm_gated liger_swiglu llama4_linearized_experts
            lora_embedding_kernel lora_fp32_gradients lora_mlp_kernel lora_o_kernel lora_on_cpu lora_qkv_kernel
            max_memory moe_bnb_fast moe_dequant_chunk_size moe_grouped_backend peft_autocast_adapter_dtype
            ple_cpu_offload sage_attention sdpa_varlen selective_checkpointing tiled_mlp tiled_mlp_num_shards
            tiled_mlp_use_original_mlp torch_compile_options torch_compile_regional unsloth_cross_entropy_loss
            unsloth_lora_mlp unsloth_lora_o unsloth_lora_qkv unsloth_rms_norm unsloth_rope use_dsv4_kernels
            use_glm_dsa_kernels use_scattermoe use_sonicmoe""",
        "Horizon loads and packs the rows itself": """
            dataset_keep_in_memory hf_use_auth_token is_preprocess max_packed_sequence_len multipack_real_batches
            num_dataset_shards_to_save preprocess_iterable pretrain_multipack_buffer_size push_dataset_to_hub
            sample_packing_bin_size sample_packing_eff_est sample_packing_group_size sample_packing_mp_start_method
            sample_packing_seq_len_multiplier shuffle_before_merging_datasets shuffle_merged_datasets
            skip_prepare_dataset streaming_multipack_buffer_size total_num_tokens total_supervised_tokens""",
        "Horizon finds the end of a turn in the chat template, and trains on it": "eot_tokens",
        "The model's files say this": """
            base_model_ignore_patterns cls_model_config is_falcon_derived_model is_llama_derived_model
            is_mistral_derived_model is_multimodal is_qwen_derived_model lora_fan_in_fan_out model_config_type
            processor_type tokenizer_legacy tokenizer_save_jinja_files tokenizer_use_fast type_of_model""",
        "Horizon has its own logs": """
            eval_table_max_new_tokens eval_table_size include_tkps otel_metrics_host
            otel_metrics_port profiler_steps profiler_steps_start swanlab_completion_log_interval
            swanlab_completion_max_buffer swanlab_description swanlab_log_completions sync_profiler_start_step
            sync_profiler_steps use_otel_metrics""",
        "Axolotl does not read them either": "adam_eps eta_min full_finetune lora_out_dir",
        "They are for Axolotl's other commands": """
            axolotl_config_path export gradio_max_new_tokens gradio_server_name gradio_server_port gradio_share
            gradio_temperature gradio_title""",
        UNUSED: """
            adam_beta3 adam_epsilon2 bench_dataset bench_split center_rewards_coefficient cpo_alpha
            dion_lr dion_momentum dion_rank_fraction dion_rank_multiple_of eaft_k ebft eval_causal_lm_metrics
            generation_do_sample generation_max_new_tokens generation_prompt_ratio generation_temperature
            generation_top_k generation_top_p gptq_disable_exllama gptq_groupsize gptq_model_v1 grokfast_alpha
            grokfast_lamb jagged_restart_anneal_steps jagged_restart_warmup_steps kd_beta kd_normalize_topk
            label_balance_window_optim_steps lisa_layers_attribute
            lisa_step_interval lm_eval_batch_size lm_eval_model lm_eval_post_train loss_watchdog_patience lr_div_factor
            mean_resizing_embeddings merge_method model_quantization_config_kwargs nf4_backend num_generation_samples
            num_labels nvfp4_merge_aware_start_step orpo_alpha peft_ensure_weight_tying peft_layers_pattern
            pose_max_context_len pose_num_chunks pose_split_on_token_ids relora_anneal_steps relora_cpu_offload
            relora_prune_method relora_prune_ratio relora_warmup_steps scaling_softmax_bias scaling_softmax_factor
            torchdistx_path vllm""",
    },
    differs={
        UNQUANTISED: """
            gemma4_fp8_nonexpert gemma4_nf4_nonexpert model_quantization_config nonexpert_quantization""",
        f"{ONLY_NF4}, with scales that are not quantised": "bnb_config_kwargs",
        "Horizon quantises the experts if load_in_4bit is set, and only then": "quantize_moe_experts",
        "Horizon runs the model's own attention, with no shift and no scaled softmax": "s2_attention scaling_softmax",
        "Horizon reads the model's config.json as it is. Change a copy, or set router_aux_loss_coef for the router": """
            model_config overrides_of_model_config overrides_of_model_kwargs""",
        "Horizon's fp8 has one way of scaling": "fp8_config",
        "Horizon drops no token that is routed to an expert": "expert_parallel_token_capacity",
        "Horizon finds the replies from the chat template": "role_boundaries",
        "Horizon saves the model unquantised": "quantization",
        "Horizon merges the adapter only with lora_merge: true": "merge_lora",
        "Horizon keeps repeated rows. Remove them beforehand": "dataset_exact_deduplication",
        "Horizon keeps short rows. Remove them beforehand": "min_sample_len",
        "Horizon reads every row. Choose a part with a data set's split": "dataset_shard_idx dataset_shard_num",
        "Horizon has one length for all rows, max_length": "eval_sequence_len max_prompt_len",
        "Horizon packs rows in its own order, and keeps them apart": """
            balance_labels pretrain_multipack_attn pretraining_sample_concatenation sample_packing_sequentially""",
        "Horizon changes the embedding only for added_tokens": """
            fix_untrained_tokens resize_token_embeddings_to_32x shrink_embeddings""",
        "Horizon uses the config, tokenizer and processor that come with the model": """
            base_model_config image_resize_algorithm image_size processor_config processor_kwargs tokenizer_config
            tokenizer_use_mistral_common""",
        "Horizon takes this from each row's system column": "default_system_message",
        "Horizon's schedule is the plain one, with a linear warm-up": "cosine_constant_lr_ratio lr_quadratic_warmup",
        "Horizon gives all parameters one learning rate": "embedding_lr embedding_lr_scale lr_groups",
        "Horizon stops a run for a loss that is not finite, but not for a high one": "loss_watchdog_threshold",
        "Horizon saves as save_strategy says, and on SIGTERM": "dynamic_checkpoint save_first_step",
        "Horizon evaluates the loss, and generates nothing": """
            do_bench_eval do_causal_lm_eval dpo_generate_during_eval generate_samples lm_eval_tasks""",
        "Horizon does not pass this to the tracker": """
            comet_experiment_config comet_experiment_key comet_mode comet_online hf_mlflow_log_artifacts
            swanlab_api_host swanlab_log_model swanlab_web_host trackio_project_name wandb_log_model wandb_watch""",
    },
    refused={
        "quantisation-aware training (QAT)": "nvfp4_merge_aware qat use_onebitllms",
        "training on GPTQ weights": "gptq",
        "process reward models (PRM)": "process_reward_model",
        "diffusion training": "diffusion diffusion_lm",
        "distillation from stored log-probabilities": "kd_alpha kd_ce_alpha kd_temperature kd_trainer",
        "DoRA": "peft_use_dora",
        "ReLoRA": "jagged_restart_steps relora relora_steps",
        "LoftQ or other quantised adapters": "peft",
        "other ways to initialise LoRA, such as PiSSA": "peft_init_lora_weights",
        "LoRA on chosen or repeated layers": "peft_layer_replication peft_layers_to_transform",
        "LoRA with a rank or an alpha for each module": "lora_alpha_pattern lora_rank_pattern",
        "a list of modules that LoRA leaves out": "lora_exclude_modules",
        "length-desensitised DPO (LD-DPO)": "dpo_ld_alpha",
        "training chosen rows of the embedding": "peft_trainable_token_indices",
        "renaming a tokenizer's reserved tokens": "added_tokens_overrides",
        "LISA": "lisa_n_layers",
        "Spectrum": "spectrum_model_name spectrum_top_fraction",
        "the EAFT loss": "use_eaft",
        "weighted preference optimisation (WPO)": "dpo_use_weighting",
        "DPO on length-normalised log-probabilities": "dpo_norm_loss",
        "PoSE": "use_pose",
        "the DFT loss": "liger_use_token_scaling use_dft",
        "training from random weights": "reinit_weights",
        "a trainer class of your own": "trainer_cls",
    },
    off={"peft_init_lora_weights": (True,), "pretrain_multipack_attn": (True,)},
    defaults=_defaults,
)
