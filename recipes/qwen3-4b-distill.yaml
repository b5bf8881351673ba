# Qwen3-14B teaches Qwen3-4B on one 24 GB GPU and a 128 GiB host.
model_name_or_path: Qwen/Qwen3-4B
stage: distill
teacher_model_name_or_path: Qwen/Qwen3-14B
datasets:
  - path: data/train.jsonl
output_dir: runs/qwen3-4b-distill

max_length: 2048
packing: true
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
num_train_epochs: 1
learning_rate: 1e-5
warmup_steps: 0.03
logging_steps: 10
save_total_limit: 1

offload:
  gpu_memory: 22GiB
  host_memory: 120GiB
