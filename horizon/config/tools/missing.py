"""Features that recipes ask for, that fit Horizon, and that it does not have. A recipe that needs one is refused."""

MISSING = {
    "new tokens": "add_special_tokens add_tokens added_tokens_overrides new_special_tokens new_special_tokens_config",
    "going on from an adapter": "adapter_name_or_path lora_model_dir",
    "training whole modules beside LoRA (modules_to_save)": """
        additional_target lora_modules_to_save peft_trainable_token_indices""",
    "LoRA on fused expert weights": "lora_target_parameters",
    "training on the last reply only": "mask_history",
    "weighted sums of DPO losses": "dpo_loss_weights loss_weights pref_bco_weight pref_ftx rpo_alpha",
}
