"""The keys of TRL, and of the alignment handbook, which adds a few to them."""

from typing import Any

from horizon.config.tools.shared import SHARDING, UNUSED
from horizon.config.translation import Conversion, Tool, Translation

_MIXTURE_KEYS = {"id": "path", "config": "name", "split": "split", "columns": "columns", "weight": "weight"}
_CUTS = "Horizon cuts a row only at its end, at max_length"
_PAIR_KEYS = ("beta", "loss_type", "max_prompt_length")
_OTHER_STAGES_KEYS = ("num_generations", "reward_funcs", "teacher_model_name_or_path", "lmbda")
_KTO_KEYS = ("desirable_weight", "undesirable_weight")
_NAMES = ("output_dir", "run_name", "hub_model_id")


def _imply_pairs(translation: Translation) -> None:
    """Only a preference recipe has this key, even where it leaves beta at its default."""
    if "stage" not in translation.values:
        translation.default("beta", 0.1)


def _prompt_length(translation: Translation, key: str, _: Any) -> None:
    _imply_pairs(translation)
    translation.differ(f"{key}: {_CUTS}.")


def _mixture(translation: Translation, key: str, value: Any) -> None:
    entries = value.get("datasets") if isinstance(value, dict) else None
    if not isinstance(entries, list) or set(value) - {"datasets", "seed", "test_split_size"}:
        translation.expect(key, value, "a list of datasets, and at most seed and test_split_size beside it")
        return
    if wrong := [entry for entry in entries if not isinstance(entry, dict) or set(entry) - set(_MIXTURE_KEYS)]:
        translation.expect(f"An entry of {key}", wrong[0], f"only {', '.join(_MIXTURE_KEYS)}")
        return
    datasets = [{"split": "train"} | {_MIXTURE_KEYS[name]: item for name, item in entry.items()} for entry in entries]
    for entry in datasets:
        if entry.get("name") == "default":
            del entry["name"]
        if isinstance(columns := entry.get("columns"), list) and "chosen" in columns:
            del entry["columns"]
            _imply_pairs(translation)
    if "dataset_name" not in translation.overridden:
        translation.put("datasets", datasets, key)
    if value.get("test_split_size") and "eval_datasets" not in translation.overridden:
        translation.put("eval_split", value["test_split_size"], f"{key}.test_split_size")
    if value.get("seed") is not None:
        translation.dropped.append(f"{key}.seed")


def _mixer(translation: Translation, key: str, value: Any) -> None:
    """The handbook's older mixture: a share of the first rows of each set's training splits."""
    splits = translation.values.pop("dataset_splits", None) or ["train", "test"]
    names = translation.values.pop("dataset_configs", None) or []
    if not (isinstance(value, dict) and isinstance(splits, list) and isinstance(names, list)):
        translation.expect(key, value, "data sets mapped to shares, with lists in dataset_splits and dataset_configs")
        return
    train, test = [], []
    for index, (path, share) in enumerate(value.items()):
        entry = {"path": path, "name": names[index] if index < len(names) else None}
        train += [entry | {"split": split, "weight": share} for split in splits if "train" in str(split)]
        test += [entry | {"split": split} for split in splits if "train" not in str(split)]
        if share != 1:
            translation.differ(f"{key}: a share below 1 is a random sample here, and the first rows in the handbook.")
    translation.put("datasets", train, key)
    if translation.values.get("stage", "sft") == "sft" and translation.values.keys().isdisjoint(_PAIR_KEYS):
        translation.default("packing", True)
        translation.default("long_rows", "split")
        translation.differ(
            f"{key}: the handbook's script joins all rows and cuts them into blocks, and gives a chat an empty system "
            "message if it has none. Horizon packs whole rows, keeps them apart, and adds no message."
        )
    if "datasets" not in translation.overridden:
        translation.put("eval_datasets", test, key)


def _packing_strategy(translation: Translation, key: str, value: Any) -> None:
    if value in ("bfd_split", "bfd-requeue", "wrapped"):
        translation.put("long_rows", "split", key)
        if value == "wrapped":
            translation.differ(f"{key}: wrapped cuts rows to fill each sequence. Horizon splits only the long ones.")
    else:
        translation.expect(key, value, "bfd, bfd_split or wrapped")


def _infer_stage(translation: Translation) -> None:
    """These recipes have no stage: the script that reads them decides it."""
    values = translation.values
    if "stage" not in values and not values.keys().isdisjoint(_OTHER_STAGES_KEYS):
        return  # It may be for RLOO or GKD, so the user is asked to name the stage.
    if "stage" not in values and not values.keys().isdisjoint(_KTO_KEYS):
        translation.takes_tool_defaults = True
        translation.default("stage", "kto")
    if values.get("loss_type", "sigmoid") not in ("sigmoid", ["sigmoid"]):
        translation.takes_tool_defaults |= "stage" not in values
        _imply_pairs(translation)
    if "stage" in values or "beta" not in values:
        return
    # With nothing else to go by, a beta at its default is the harmless key of an SFT recipe.
    if values["beta"] == 0.1 and not translation.takes_tool_defaults:
        translation.differ("beta has no effect under stage: sft. If this recipe is for DPO, set stage: dpo.")
        return
    translation.takes_tool_defaults = True
    translation.default("stage", "dpo")
    translation.renamed.append("beta -> stage: dpo")
    for method in ("ORPO", "KTO", "SimPO"):
        if any(method.lower() in str(values.get(name)).lower() for name in _NAMES):
            offer = "for which set stage: kto" if method == "KTO" else "which Horizon does not offer"
            translation.problems.append(
                f"The run is named after {method}, {offer}. To train it with DPO, set stage: dpo."
            )


def _scale_router_loss(translation: Translation) -> None:
    """TRL averages the router's loss over a step's micro-batches, and Horizon sums it, as transformers does."""
    key, values = "router_aux_loss_coef", translation.values
    weight, steps = values.get(key), values.get("gradient_accumulation_steps", 1)
    if not (isinstance(weight, float) and weight and isinstance(steps, int) and 1 < steps < 2**32):
        return
    if translation.takes_tool_defaults:
        values[key] = weight / steps
        translation.renamed.append(f"{key} -> itself over gradient_accumulation_steps, which is TRL's weight")
    else:
        translation.differ(f"{key} counts once for each micro-batch. For TRL's mean, divide TRL's value by {steps}.")


def _warn_of_smoothing(translation: Translation) -> None:
    losses = translation.values.get("loss_type", "sigmoid")
    if translation.values.get("label_smoothing") and "sigmoid" in str(losses) and "robust" not in str(losses):
        translation.differ("label_smoothing smooths the sigmoid loss, and TRL ignores it. For TRL's loss, remove it.")


def _defaults(translation: Translation) -> dict[str, Any]:
    _infer_stage(translation)
    _scale_router_loss(translation)
    _warn_of_smoothing(translation)
    values = translation.values
    if values.get("stage") == "distill":  # Those of DistillationTrainer, which always samples.
        return {"learning_rate": 1e-6, "logging_steps": 10, "beta": 1.0, "lmbda": 1.0}
    if values.get("stage") in ("dpo", "grpo", "kto"):
        return {"learning_rate": 1e-6, "logging_steps": 10}
    return {"learning_rate": 2e-5, "assistant_only_loss": False, "logging_steps": 10}


TRL = Tool(
    "TRL",
    markers="dataset_mixer dataset_mixture dataset_name hub_model_revision max_prompt_length",
    renamed={"text_column": "dataset_text_field"},
    converted={
        "dataset_mixture": Conversion("`datasets`, and `eval_split` from its `test_split_size`.", _mixture),
        "dataset_mixer": Conversion("`datasets` and `eval_datasets`, by `dataset_splits`. SFT packs.", _mixer),
        "max_prompt_length": Conversion("Marks a DPO recipe. The prompt gets no limit of its own.", _prompt_length),
        "packing_strategy": Conversion("`bfd_split` and `wrapped` set `long_rows: split`.", _packing_strategy),
    },
    dropped={
        "Horizon uploads nothing": "hub_model_revision log_completions_hub_repo push_to_hub_revision",
        SHARDING: "accelerate_config machine_rank main_process_ip main_process_port num_machines",
        "Horizon loads, pads and packs the rows itself": """
            chars_per_token dataset_batch_size label_pad_token_id num_of_sequences padding_value""",
        "Horizon picks its own kernels": "use_flash_attention_2 use_liger_loss use_logits_to_keep",
        UNUSED: """
            dataset_configs dataset_splits discopop_tau f_alpha_divergence_coef ref_model_mixup_alpha
            ref_model_sync_steps entropy_coef_delta entropy_coef_max entropy_coef_min entropy_target
            max_tool_calling_iterations sapo_temperature_neg sapo_temperature_pos vespo_k_neg vespo_k_pos
            vespo_lambda_neg vespo_lambda_pos""",
        "Horizon samples with its own engine": """
            cache_implementation ds3_gather_for_generation transformers_continuous_batching_config
            use_transformers_continuous_batching use_transformers_paged vllm_enable_sleep_mode
            vllm_gpu_memory_utilization vllm_group_port vllm_importance_sampling_cap vllm_importance_sampling_clip_max
            vllm_importance_sampling_clip_min vllm_importance_sampling_correction vllm_importance_sampling_mode
            vllm_max_model_length vllm_mode vllm_model_impl vllm_server_base_url vllm_server_host vllm_server_port
            vllm_server_timeout vllm_tensor_parallel_size""",
        "Horizon has its own logs": "log_multimodal log_unique_prompts",
    },
    differs={
        _CUTS: "max_target_length truncation_mode truncation_side",
        "Horizon evaluates the loss, and generates nothing": "generate_during_eval",
        "Horizon prepares the rows itself": "dataset_kwargs",
        "Horizon adds no empty system message": "auto_insert_empty_system_msg",
        "Horizon uses the tokenizer that comes with the model": "tokenizer_name_or_path",
    },
    refused={
        "DPO with another f-divergence": "f_divergence_type",
        "a reference model that follows the policy (TR-DPO)": "sync_ref_model",
        "weighted preference optimisation (WPO)": "use_weighting",
        "DPO without a reference": "reference_free",
        "a model as a reward": "reward_model_name_or_path",
        "sampling with vLLM": "use_vllm",
        "sampling beyond temperature, top_p and top_k": "generation_kwargs min_p vllm_structured_outputs_regex",
        "an upper bound on the probability ratio": "delta",
        "one probability ratio for a whole reply (GSPO)": "importance_sampling_level",
        "normalising each reward by itself (GDPO)": "multi_objective_aggregation",
        "a loss that depends on the entropy": "entropy_coef top_entropy_quantile use_adaptive_entropy",
        "masking replies that are far off the policy": "off_policy_mask_threshold",
        "a head in fp32 beside blocks in bf16": "cast_lm_head_to_fp32",
        "training on replies that the teacher samples": "seq_kd",
        "arguments for loading the teacher": "teacher_model_init_kwargs",
        "adapters for other tasks than causal language modelling": "lora_task_type",
    },
    off={
        "discopop_tau": (0.05,),
        "f_alpha_divergence_coef": (0.5,),
        "f_divergence_type": ("reverse_kl",),
        "importance_sampling_level": ("token",),
        "lora_task_type": ("CAUSAL_LM",),
        "multi_objective_aggregation": ("sum_then_normalize",),
        "off_policy_mask_threshold": (),
        "packing_strategy": ("bfd", "ffd"),
        "ref_model_mixup_alpha": (0.6,),
        "ref_model_sync_steps": (512,),
        "top_entropy_quantile": (1.0,),
        "truncation_mode": ("keep_start",),
        "truncation_side": ("right",),
    },
    defaults=_defaults,
)
