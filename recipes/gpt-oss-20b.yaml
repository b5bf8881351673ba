# Experts and sinks, with exact AdamW, on one 80 GB GPU and a 384 GiB host.
# The release is in MXFP4, and the trained model is saved in bf16.
model_name_or_path: openai/gpt-oss-20b
datasets:
  - path: data/train.jsonl
output_dir: runs/gpt-oss-20b

max_length: 8192
packing: true
per_device_train_batch_size: 2
gradient_accumulation_steps: 16
num_train_epochs: 1
learning_rate: 1e-5
warmup_steps: 0.03
logging_steps: 10
save_total_limit: 1

offload:
  gpu_memory: 76GiB
  host_memory: 360GiB
