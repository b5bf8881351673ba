# KTO on replies that are labelled true or false, on one 80 GB GPU and a 128 GiB host.
model_name_or_path: Qwen/Qwen3-8B
stage: kto
datasets:
  - path: data/labelled.jsonl
output_dir: runs/qwen3-8b-kto

max_length: 2048
# The baseline is a mean over each micro-batch, so a larger one is steadier.
per_device_train_batch_size: 16
gradient_accumulation_steps: 4
num_train_epochs: 1
beta: 0.1
learning_rate: 1e-6
warmup_steps: 0.03
logging_steps: 10
save_total_limit: 1

offload:
  gpu_memory: 76GiB
  host_memory: 120GiB
