# Linear attention, on text, with exact AdamW, on one 80 GB GPU and a 192 GiB host.
# Its processor needs torchvision: pip install '.[vision]'
model_name_or_path: Qwen/Qwen3.5-9B
datasets:
  - path: data/train.jsonl
output_dir: runs/qwen3.5-9b

max_length: 8192
packing: true
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
num_train_epochs: 1
learning_rate: 1e-5
warmup_steps: 0.03
logging_steps: 10
save_total_limit: 1
freeze_vision_tower: true

offload:
  gpu_memory: 76GiB
  host_memory: 180GiB
