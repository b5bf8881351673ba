# Experts, windows and wide heads, on text, with 8-bit moments, on one 80 GB GPU and a 256 GiB host.
# Its processor needs torchvision: pip install '.[vision]'
model_name_or_path: google/gemma-4-26B-A4B-it
datasets:
  - path: data/train.jsonl
output_dir: runs/gemma4-26b-moe

max_length: 8192
packing: true
per_device_train_batch_size: 2
gradient_accumulation_steps: 16
num_train_epochs: 1
learning_rate: 1e-5
warmup_steps: 0.03
logging_steps: 10
save_total_limit: 1
freeze_vision_tower: true
optim: adamw_8bit

offload:
  gpu_memory: 76GiB
  host_memory: 240GiB
