"""Generation's speed: against transformers' `generate`, and against what the link allows for the weights that stream.

The weights are random, the prompts distinct and of unequal length, and every reply runs to its limit at temperature 1.
A timed call includes all of its own work: uploading the weights, reading the prompts and recording its CUDA graph. Only
compiling is left out. Each run replaces the result that has the same settings.

With `--equal-prompts` transformers needs no mask, and so need not copy the keys for each head.

Usage: python -m benchmarks.generate --model qwen3-4b --replies 64 256
       python -m benchmarks.generate --model qwen3-14b --replies 64 --gpu-memory 24GiB --no-transformers
"""

import argparse
import json
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from benchmarks.environment import hardware, run_id, versions
from benchmarks.peers import generating_without_cudnn
from benchmarks.shapes import SHAPES, model_config, random_model
from benchmarks.throughput import merge
from horizon import TrainingArguments
from horizon.checkpoint.source import Source
from horizon.generate import Reply, Sampling
from horizon.generate.frozen import FrozenModel, frozen_blueprint

RESULTS = Path(__file__).with_name("results") / "generate.json"
_SETTINGS = ("model", "layers", "replies", "prompt_tokens", "equal_prompts", "new_tokens", "gpu_memory")
_WARM_UP_TOKENS = 8
_CHECKED_REPLIES = 4
_LINK_SAMPLE_BYTES = 1 << 30


def random_prompts(count: int, mean_tokens: int, vocabulary: int, *, equal: bool) -> list[list[int]]:
    generator, spread = torch.Generator().manual_seed(0), 0 if equal else mean_tokens // 8
    lengths = torch.randint(mean_tokens - spread, mean_tokens + spread + 1, (count,), generator=generator)
    return [torch.randint(vocabulary, (length,), generator=generator).tolist() for length in lengths.tolist()]


def timed(work: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    result = work()
    wait()
    return result, time.perf_counter() - started


def link_bytes_per_second(frozen: FrozenModel) -> float:
    """The best of three uploads from the store itself, with the device idle."""
    source, device = frozen.model.store.weight_arena.bytes[:_LINK_SAMPLE_BYTES], frozen.model.blueprint.device
    buffer = torch.empty_like(source, device=device)
    return len(source) / min(timed(lambda: buffer.copy_(source, non_blocking=True), device)[1] for _ in range(3))


def measure_horizon(frozen: FrozenModel, prompts: list[list[int]], new_tokens: int) -> tuple[list[Reply], dict]:
    device, link = frozen.model.blueprint.device, link_bytes_per_second(frozen)
    _, warm_up_seconds = timed(lambda: frozen.generate(prompts, Sampling(_WARM_UP_TOKENS), [0]), device)
    if on_gpu := device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    replies, seconds = timed(lambda: frozen.generate(prompts, Sampling(new_tokens), [0]), device)
    plan = frozen.generator.last_plan
    link_seconds = -(-len(prompts) // plan.rows) * new_tokens * plan.streamed_bytes / link
    return replies, {
        "tokens_per_second": sum(len(reply.ids) for reply in replies) / seconds,
        "seconds": seconds,
        "warm_up_seconds": warm_up_seconds,
        "rows": plan.rows,
        "streamed_bytes": plan.streamed_bytes,
        "link_bytes_per_second": link,
        "share_of_link": link_seconds / seconds if plan.streamed_bytes else None,
        "planned_gpu_bytes": plan.device_bytes,
        "peak_gpu_bytes": torch.cuda.max_memory_reserved() if on_gpu else None,
    }


@torch.no_grad()
def measure_transformers(frozen: FrozenModel, prompts: list[list[int]], replies: list[Reply], new_tokens: int) -> dict:
    """On the same weights, all on the device. It also scores some of Horizon's replies, without a cache."""
    blueprint, store = frozen.model.blueprint, frozen.model.store
    device, longest = blueprint.device, max(map(len, prompts))
    model = generating_without_cudnn(random_model(blueprint.config, device).eval())
    for name, parameter in model.named_parameters():
        parameter.copy_(store.weight(name))
    gaps = []
    for prompt, reply in zip(prompts[:_CHECKED_REPLIES], replies, strict=False):
        ids = torch.tensor(prompt + reply.ids, device=device)
        logits = model(ids[None, :-1], use_cache=False).logits[0, len(prompt) - 1 :].float()
        scores = logits.log_softmax(1).gather(1, ids[len(prompt) :, None])[:, 0]
        gaps.append((scores.cpu() - torch.tensor(reply.log_probabilities)).abs())
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    options = {"attention_mask": mask, "do_sample": True, "top_k": 0, "use_cache": True, "pad_token_id": 0}
    model.generation_config.eos_token_id = None
    model.generate(ids, max_new_tokens=_WARM_UP_TOKENS, **options)
    output, seconds = timed(lambda: model.generate(ids, max_new_tokens=new_tokens, **options), device)
    return {
        "transformers_tokens_per_second": output[:, longest:].numel() / seconds,
        "mean_log_probability_gap": float(torch.cat(gaps).mean()),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=SHAPES, default="qwen3-4b")
    parser.add_argument("--layers", type=int, help="fewer than the shape's own")
    parser.add_argument("--replies", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--prompt-tokens", type=int, default=230, help="the mean")
    parser.add_argument("--equal-prompts", action="store_true", help="all of that length")
    parser.add_argument("--new-tokens", type=int, default=512)
    parser.add_argument("--gpu-memory", help="Horizon's budget, such as 24GiB")
    parser.add_argument("--no-transformers", action="store_true")
    parser.add_argument("--out", type=Path, default=RESULTS)
    options = parser.parse_args(arguments)
    config = model_config(options.model, options.layers)
    args = TrainingArguments(bf16=True, offload={"gpu_memory": options.gpu_memory})
    source = Source(config, args)
    with closing(FrozenModel(source, frozen_blueprint(source, args))) as frozen:
        for count in options.replies:
            prompts = random_prompts(count, options.prompt_tokens, config.vocab_size, equal=options.equal_prompts)
            settings = {key: (vars(options) | {"replies": count})[key] for key in _SETTINGS}
            replies, row = measure_horizon(frozen, prompts, options.new_tokens)
            print(json.dumps(settings | row), flush=True)
            if not options.no_transformers:
                peer = measure_transformers(frozen, prompts, replies, options.new_tokens)
                row |= peer | {"speed_ratio": row["tokens_per_second"] / peer["transformers_tokens_per_second"]}
                print(json.dumps(settings | row), flush=True)
            machine = {"hardware": hardware(), "versions": versions(), "run": run_id()}
            merge(settings | row | machine, options.out, _SETTINGS)


if __name__ == "__main__":
    main()
