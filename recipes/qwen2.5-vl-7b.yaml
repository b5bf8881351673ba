# Rows with images, with the vision tower frozen, on one 80 GB GPU and a 128 GiB host.
# Its processor needs torchvision: pip install '.[vision]'
model_name_or_path: Qwen/Qwen2.5-VL-7B-Instruct
datasets:
  - path: data/train.jsonl
output_dir: runs/qwen2.5-vl-7b

max_length: 4096
packing: false
per_device_train_batch_size: 2
gradient_accumulation_steps: 8
num_train_epochs: 1
learning_rate: 1e-5
warmup_steps: 0.03
logging_steps: 10
save_total_limit: 1
freeze_vision_tower: true

offload:
  gpu_memory: 76GiB
  host_memory: 120GiB
