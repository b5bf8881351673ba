# LoRA on a base whose experts stay in MXFP4, on one 24 GB GPU and a 96 GiB host.
# That it fits is the planner's prediction. It has not been run.
model_name_or_path: openai/gpt-oss-120b
datasets:
  - path: data/train.jsonl
output_dir: runs/gpt-oss-120b-lora

use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]

max_length: 4096
packing: true
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
num_train_epochs: 1
learning_rate: 2e-4
warmup_steps: 0.03
logging_steps: 10
save_total_limit: 1

offload:
  gpu_memory: 22GiB
  host_memory: 88GiB
