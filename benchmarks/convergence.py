"""Does Horizon in bf16, with its fused kernels, learn as plain mixed-precision PyTorch does?

    python -m benchmarks.convergence

Both train the same small model on the same rows of a made-up language, on the GPU. The exit status is 1 if their
smoothed losses ever differ by more than 2%, or if either did not fall clearly. Horizon then trains once more with
`fp8: true`, whose curve is reported beside the others and not judged.
"""

import argparse
import copy
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, get_constant_schedule_with_warmup

ROOT = Path(__file__).resolve().parents[1]
if not __package__:
    sys.path[0] = str(ROOT)

from benchmarks import environment  # noqa: E402
from benchmarks.shapes import model_config  # noqa: E402

SETTINGS: dict[str, Any] = {
    "max_steps": 200,
    "per_device_train_batch_size": 16,
    "max_length": 128,
    "learning_rate": 5e-4,
    "lr_scheduler_type": "constant_with_warmup",
    "warmup_steps": 20,
    "weight_decay": 0.0,
    "max_grad_norm": 1.0,
    "torch_compile": True,  # Unset, a run this short would leave out the fused kernels.
}
SMOOTHING_STEPS = 10
GAP_LIMIT = 0.02
LEAST_FALL = 0.25


def markov_rows(count: int, length: int, vocab_size: int) -> torch.Tensor:
    """Rows of a second-order Markov chain, in which each of the last two tokens favours a few successors.

    The last token's share can be learnt with no attention and the other's cannot, so the loss keeps falling as every
    part of the model learns. The choice among the successors is random, so it never reaches zero.
    """
    generator = torch.Generator().manual_seed(0)
    successors = torch.randint(vocab_size, (2, vocab_size, 4), generator=generator)  # [distance - 1, token, choice]
    rows = torch.randint(vocab_size, (count, length), generator=generator)
    for position in range(2, length):
        back = torch.randint(2, (count,), generator=generator)
        choice = torch.randint(successors.shape[-1], (count,), generator=generator)
        rows[:, position] = successors[back, rows[torch.arange(count), position - 1 - back], choice]
    return rows


def initial_model(config: Any) -> Any:
    """In fp32, with values that bf16 holds exactly, so that both sides start from the same weights."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model


def plain_losses(model: Any, rows: torch.Tensor, settings: dict[str, Any], device: str) -> list[float]:
    model = copy.deepcopy(model).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), settings["learning_rate"], weight_decay=settings["weight_decay"])
    schedule = get_constant_schedule_with_warmup(optimizer, settings["warmup_steps"])
    losses = []
    for ids in rows.to(device).split(settings["per_device_train_batch_size"]):
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings["max_grad_norm"])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def horizon_losses(model: Any, rows: torch.Tensor, settings: dict[str, Any]) -> list[float]:
    from horizon import Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as output_dir:
        args = TrainingArguments(
            output_dir=output_dir,
            bf16=True,
            logging_steps=1,
            save_strategy="no",
            train_sampling_strategy="sequential",
            **settings,
        )
        dataset = [{"input_ids": ids, "labels": ids} for ids in rows.tolist()]
        trainer = Trainer(model=copy.deepcopy(model), args=args, train_dataset=dataset)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        trainer.close()
    return losses


def compare(horizon: list[float], plain: list[float]) -> dict[str, Any]:
    window = np.full(SMOOTHING_STEPS, 1 / SMOOTHING_STEPS)
    ours, theirs = (np.convolve(losses, window, "valid") for losses in (horizon, plain))
    worst_gap = float(np.max(np.abs(ours - theirs) / theirs))
    fall = float(min(1 - curve[-1] / curve[0] for curve in (ours, theirs)))
    return {"passed": worst_gap <= GAP_LIMIT and fall >= LEAST_FALL, "worst_relative_gap": worst_gap, "fall": fall}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/convergence.json")
    path = parser.parse_args().out
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device, and the fused kernels run only on one")

    config = model_config("tiny", layers=4, hidden=512)
    model = initial_model(config)
    row_count = SETTINGS["max_steps"] * SETTINGS["per_device_train_batch_size"]
    rows = markov_rows(row_count, SETTINGS["max_length"], config.vocab_size)
    plain = plain_losses(model, rows, SETTINGS, "cuda")
    horizon = horizon_losses(model, rows, SETTINGS)
    fp8 = horizon_losses(model, rows, SETTINGS | {"fp8": True})

    verdict = compare(horizon, plain)
    result = verdict | {
        "fp8_worst_relative_gap": compare(fp8, horizon)["worst_relative_gap"],
        "smoothing_steps": SMOOTHING_STEPS,
        "parameters": model.num_parameters(),
        "settings": SETTINGS,
        "losses": {"horizon": horizon, "horizon-fp8": fp8, "pytorch": plain},
        "hardware": environment.hardware(),
        "versions": environment.versions(),
        "run": environment.run_id(),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(result, indent=1) + "\n")
    print(
        f"{'Passed' if verdict['passed'] else 'FAILED'}: the smoothed losses differ by at most "
        f"{verdict['worst_relative_gap']:.2%} (limit {GAP_LIMIT:.0%}) and fell by {verdict['fall']:.0%} "
        f"(at least {LEAST_FALL:.0%}); last loss {horizon[-1]:.4f} against PyTorch's {plain[-1]:.4f}. "
        f"FP8 ends at {fp8[-1]:.4f}, and differs from bf16 by at most {result['fp8_worst_relative_gap']:.2%}"
    )
    return 0 if verdict["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
