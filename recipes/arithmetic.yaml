# GRPO on sums of two numbers. From the repository's root, `python recipes/arithmetic.py` writes the prompts.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: grpo
reward_funcs: [recipes.arithmetic.correct]
datasets:
  - path: data/arithmetic/train.jsonl
eval_datasets:
  - path: data/arithmetic/eval.jsonl
output_dir: runs/arithmetic

# A step samples 8 replies to each of 16 prompts.
num_generations: 8
per_device_train_batch_size: 128
max_completion_length: 16
max_length: 64
temperature: 0.8
max_steps: 20
learning_rate: 1e-5
# So short a run does not repay compiling.
torch_compile: false

eval_strategy: steps
eval_steps: 4
eval_on_start: true
num_generations_eval: 4
logging_steps: 1
log_completions: true
num_completions_to_print: 2
