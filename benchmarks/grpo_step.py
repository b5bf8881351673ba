"""The time and the memory of a whole GRPO step, in Horizon and in TRL's GRPOTrainer with everything on the GPU.

    python -m benchmarks.grpo_step --systems horizon,trl-no-checkpointing --equal-prompts
    python -m benchmarks.grpo_step --systems horizon --model qwen3-8b --gpu-memory 24GiB --replies 64

The weights and the prompts are random, so nearly every reply has the full length. TRL samples with transformers'
`generate`, which needs no mask for equal prompts, and keeps its weights and AdamW's state in bf16. Each system
runs in a process of its own, and its row replaces any earlier one for the same case in the results.
"""

import argparse
import importlib
import multiprocessing
import resource
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks import environment
from benchmarks.peers import generating_without_cudnn
from benchmarks.shapes import SHAPES, model_config, random_model
from benchmarks.throughput import merge
from benchmarks.timer import DECLARED_STEPS, StepTimer

RESULTS = Path(__file__).with_name("results") / "grpo_step.json"
MICRO_BATCH_REPLIES = {"horizon": 8, "trl": 32, "trl-no-checkpointing": 4}
"""By system. TRL's are meant to fit an 80 GB card beside Qwen3-4B, and Horizon regroups its own."""
GROUP_SIZE = 8
_CASE = ("system", "model", "replies", "prompt_tokens", "equal_prompts", "new_tokens", "gpu_memory", "beta")
_LOGGED = ("completions/mean_length", "reward", "grad_norm", "sampling/sampling_logp_difference/mean")
_LOGGED += ("sampling_seconds", "reward_seconds", "scoring_seconds")


def even_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]


def numbers_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Each token's text is its id, so both systems get the same prompts as text."""
    vocabulary = {"<pad>": 0, "<end>": 1} | {str(token): token for token in range(2, size)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def random_prompts(count: int, tokens: int, vocabulary: int, *, equal: bool) -> Dataset:
    """Their lengths are within a tenth of `tokens`."""
    generator, spread = np.random.default_rng(0), 0 if equal else tokens // 10
    lengths = generator.integers(tokens - spread, tokens + spread + 1, count)
    return Dataset.from_dict({"prompt": [" ".join(map(str, generator.integers(2, vocabulary, n))) for n in lengths]})


def measure(system: str, options: argparse.Namespace) -> dict[str, Any]:
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL's trainer would report itself to the Hub.
    config, on_gpu, steps = model_config(options.model), torch.cuda.is_available(), options.warm_up + options.steps
    config.use_cache, config.pad_token_id, config.eos_token_id = True, 0, 1
    size = min(options.micro_batch or MICRO_BATCH_REPLIES[system], options.replies)
    settings: dict[str, Any] = {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": options.replies // size,
        "num_generations": GROUP_SIZE,
        "max_completion_length": options.new_tokens,
        "beta": options.beta,
        "max_steps": DECLARED_STEPS,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "bf16": True,
        "use_cpu": not on_gpu,
    }
    if system == "horizon":
        settings["offload"] = {"gpu_memory": options.gpu_memory}
    else:
        # On an H100 TRL pads even equal prompts, for cuDNN's sake, and the mask makes sampling several times slower.
        settings["pad_to_multiple_of"] = None
    if system == "trl-no-checkpointing":
        settings["gradient_checkpointing"] = False
    library, timer = (
        importlib.import_module(system.partition("-")[0]),
        StepTimer(steps, synchronize=system != "horizon"),
    )
    count = steps * options.replies // GROUP_SIZE
    prompts = random_prompts(count, options.prompt_tokens, config.vocab_size, equal=options.equal_prompts)
    if on_gpu:
        # As in Horizon. Otherwise transformers' cache, which grows with every token, fills the GPU with fragments.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    device = torch.device("cuda" if on_gpu else "cpu")
    with tempfile.TemporaryDirectory() as folder:
        trainer = library.GRPOTrainer(
            config if system == "horizon" else generating_without_cudnn(random_model(config, device)),
            even_tokens,
            library.GRPOConfig(folder, **settings),
            prompts,
            processing_class=numbers_tokenizer(config.vocab_size),
            callbacks=[timer],
        )
        trainer.train()
    lines = [line for line in trainer.state.log_history if "reward" in line]
    return {key: system if key == "system" else getattr(options, key) for key in _CASE} | {
        "step_seconds": statistics.mean(timer.step_seconds[options.warm_up :]),
        "all_step_seconds": timer.step_seconds,
        "gpu_peak_gib": torch.cuda.max_memory_reserved() / 2**30 if on_gpu else 0,
        "host_peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "log": {name: [line[name] for line in lines] for name in _LOGGED if name in lines[0]},
        "settings": settings,
        "hardware": environment.hardware(),
        "versions": environment.versions(),
        "run": environment.run_id(),
    }


def against_horizon(row: dict[str, Any], rows: list[dict[str, Any]]) -> float | None:
    """A peer's step time over Horizon's for the same case on the same machine, if `rows` has one."""
    alike = [other for other in rows if all(other[key] == row[key] for key in (*_CASE[1:], "run"))]
    ours = [other["step_seconds"] for other in alike if other["system"] == "horizon" != row["system"]]
    return row["step_seconds"] / ours[0] if ours else None


def record(row: dict[str, Any], path: Path) -> None:
    """Write the row, and print it against Horizon's."""
    times = against_horizon(row, merge(row, path, _CASE))
    ratio = f", {times:.2f} times Horizon's" if times else ""
    memory = f"GPU {row['gpu_peak_gib']:.1f} GiB, host {row['host_peak_gib']:.1f} GiB"
    print(f"{row['system']}: {row['step_seconds']:.2f} s a step{ratio}; {memory}", flush=True)


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--systems", type=lambda text: text.split(","), default="horizon,trl")
    parser.add_argument("--model", choices=SHAPES, default="qwen3-4b")
    parser.add_argument("--replies", type=int, default=256, help=f"in a step, {GROUP_SIZE} to each prompt")
    parser.add_argument("--prompt-tokens", type=int, default=230)
    parser.add_argument("--equal-prompts", action="store_true", help="all of that length")
    parser.add_argument("--new-tokens", type=int, default=512)
    parser.add_argument("--micro-batch", type=int, help="replies, in place of the system's usual number")
    parser.add_argument("--gpu-memory", help="Horizon's budget, such as 24GiB")
    parser.add_argument("--beta", type=float, default=0.0, help="for Horizon alone")
    parser.add_argument("--warm-up", type=int, default=1, help="steps that are not timed")
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args(arguments)
    if unknown := set(options.systems) - MICRO_BATCH_REPLIES.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(MICRO_BATCH_REPLIES)}")
    if options.systems != ["horizon"] and (options.beta or options.gpu_memory):
        parser.error("--beta and --gpu-memory are for Horizon alone")
    sizes = [min(options.micro_batch or MICRO_BATCH_REPLIES[system], options.replies) for system in options.systems]
    if any(options.replies % size for size in (GROUP_SIZE, *sizes)):
        parser.error(f"--replies must be a multiple of {GROUP_SIZE}, and of each system's micro-batch")
    return options


def main() -> None:
    options = parse(None)
    for system in options.systems:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            record(pool.submit(measure, system, options).result(), options.out)


if __name__ == "__main__":
    main()
