"""The basic keys of other trainers: any recipe may use them, and they bring no defaults with them."""

# Horizon's key, and its other spellings.
SPELLINGS = {
    "model_name_or_path": "base_model",
    "model_revision": "revision_of_model",
    "datasets": "dataset",
    "eval_datasets": "eval_dataset test_datasets",
    "eval_split": "test_split_size val_set_size val_size",
    "streaming": "dataset_streaming",
    "dataset_num_proc": "dataset_processes preprocessing_num_workers",
    "max_length": "cutoff_len max_seq_length sequence_len",
    "packing": "neat_packing sample_packing",
    "beta": "pref_beta rl_beta",
    "loss_type": "pref_loss",
    "label_smoothing": "dpo_label_smoothing",
    "per_device_train_batch_size": "micro_batch_size",
    "per_device_eval_batch_size": "eval_batch_size",
    "num_train_epochs": "num_epochs",
    "optim": "optimizer",
    "lr_scheduler_type": "lr_scheduler",
    "warmup_steps": "warmup_ratio",
    "use_cpu": "no_cuda",
    "eval_strategy": "evaluation_strategy",
    "resume_from_checkpoint": "auto_resume_from_checkpoints",
    "run_name": "wandb_name",
}
RENAMED = {spelling: key for key, spellings in SPELLINGS.items() for spelling in spellings.split()}

# Keys that take more than a new name. translate.py acts on them.
CONVERTED = {
    "dataset_name": "The path of the one entry of `datasets`.",
    "dataset_config": "The `name` of each entry of `datasets` that gives none.",
    "dataset_train_split": "The `split` of each entry of `datasets` that gives none.",
    "dataset_test_split": "The split of the same data to evaluate on, if `eval_strategy` is set; `test` by default.",
    "max_samples": "The `max_rows` of each data set that gives none.",
    "train_on_inputs": "The opposite of `assistant_only_loss` and `completion_only_loss`.",
    "train_on_prompt": "The same as `train_on_inputs`.",
    "model_init_kwargs": (
        "May hold `revision`, `trust_remote_code`, `dtype`, `attn_implementation`, `use_cache` and `device_map`."
    ),
}

# Why these keys cannot change the result here, and the keys.
HARMLESS_BECAUSE = {
    "Horizon plans its own memory (see `offload`)": """
        activation_checkpointing activation_checkpointing_kwargs activation_offloading disable_gradient_checkpointing
        eval_accumulation_steps gradient_checkpointing gradient_checkpointing_kwargs low_cpu_mem_usage
        torch_empty_cache_steps use_cache""",
    "Horizon picks its own kernels (see `torch_compile`)": """
        attn_implementation enable_liger_kernel flash_attention flash_attn liger_fused_linear_cross_entropy
        liger_glu_activation liger_kernel_config liger_layer_norm liger_rms_norm liger_rope sdp_attention tf32
        torch_compile_backend torch_compile_mode use_liger use_liger_kernel xformers_attention""",
    "`bf16` and `offload.master_weights` set the precision": """
        bf16_full_eval dtype pure_bf16 torch_dtype""",
    "Horizon loads, pads and batches rows itself": """
        dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers dataloader_persistent_workers
        dataloader_pin_memory dataloader_prefetch_factor dataset_prepared_path eval_packing eval_sample_packing
        length_column_name overwrite_cache pad_to_multiple_of pad_to_sequence_len padding_free
        preprocessing_batch_size remove_unused_columns shuffle_dataset""",
    "They tune a launcher or DistributedDataParallel": """
        ddp_backend ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph
        ignore_bias_buffers local_rank log_on_each_node save_on_each_node""",
    "Horizon evaluates the loss, and has its own logs": """
        batch_eval_metrics do_eval eval_do_concat_batches eval_use_gather_object include_for_metrics
        include_num_input_tokens_seen include_tokens_per_second log_level log_level_replica logging_dir
        logging_nan_inf_filter plot_loss prediction_loss_only skip_memory_metrics""",
    "Horizon always saves on SIGTERM, in safetensors, with the callbacks' state": """
        enable_jit_checkpoint restore_callback_states_from_checkpoint save_safetensors""",
    "The reference's log-probabilities are always computed beforehand": """
        precompute_ref_batch_size precompute_ref_log_probs""",
    "The model's files name its classes": "model_type strict tokenizer_type",
    "Horizon uploads nothing; `hf upload` publishes `output_dir`": """
        hub_always_push hub_model_id hub_private_repo hub_revision hub_strategy hub_token push_to_hub""",
}
HARMLESS = frozenset(key for keys in HARMLESS_BECAUSE.values() for key in keys.split())

LORA_KEYS = (
    *("lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_merge"),
    *("lora_target_parameters", "lora_modules_to_save", "use_rslora"),
)
# These have no effect where LoRA is turned off in so many words.
ADAPTER_SETTINGS = """
    lora_model_dir lora_modules_to_save lora_rank lora_target lora_target_linear lora_target_parameters lora_task_type
    peft_use_dora peft_use_rslora use_dora use_rslora""".split()  # noqa: SIM905
