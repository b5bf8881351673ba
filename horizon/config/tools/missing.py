"""Features that recipes ask for, that fit Horizon, and that it does not have. A recipe that needs one is refused."""

MISSING = {
    "new tokens": "add_special_tokens add_tokens added_tokens_overrides new_special_tokens new_special_tokens_config",
    "training whole modules beside LoRA (modules_to_save)": """
        additional_target peft_trainable_token_indices""",
    "training on the last reply only": "mask_history",
    "weighted sums of DPO losses": "dpo_loss_weights loss_weights pref_bco_weight pref_ftx rpo_alpha",
}
