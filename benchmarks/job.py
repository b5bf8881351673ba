"""What one system is asked to train on, and what it reports back."""

import math
import random
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

TRL_PEERS = ("trl", "trl-no-checkpointing")
PEERS = ("resident", "zero2", "zero3", "reflow", "fsdp2", *TRL_PEERS)
HORIZON = re.compile(
    r"horizon(?:-(?P<gpus>[1-9]\d*)gpu)?(?:-(?P<budget_gib>\d+)gib)?(?P<fp8>-fp8)?(?P<nf4>-nf4)?(?P<gpu_state>-gpu-state)?"
)
WORKLOADS = {
    "reference": "rows of equal length",
    "mixed": "rows of log-normal length",
    "chat": "such rows with `packing: true`",
    "lora": "such rows in a common LoRA recipe",
}
LEARNING_RATE = 1e-5
MAX_GRAD_NORM = 1.0
TRAINER_SETTINGS: dict[str, Any] = {
    "learning_rate": LEARNING_RATE,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "train_sampling_strategy": "sequential",
}
"""What makes Horizon's and TRL's trainers train as the other peers' loop does."""

MEDIAN_ROW_TOKENS = 400
LONGEST_ROW_TOKENS = 4096
MIXED_STEP_ROWS, MIXED_STEP_TOKENS = 54, 32768
"""So many mixed rows hold about so many tokens."""

LORA: dict[str, Any] = {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": "all-linear"}
LORA_STEP = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8}
LORA_STEP_TOKENS = round(math.prod(LORA_STEP.values()) * MIXED_STEP_TOKENS / MIXED_STEP_ROWS)

_LEAST_DATA_STEPS = 40
"""Horizon plans from the lengths in its data, so a short benchmark has rows for more steps than it takes."""


@dataclass(frozen=True)
class Job:
    """One system on one workload. The fields are the options of `benchmarks.throughput`."""

    system: str
    model: str
    layers: int | None
    hidden: int | None
    workload: str
    tokens: int
    row_length: int
    warmup: int
    steps: int
    horizon_steps: int | None
    evaluations: int
    time_blocks: bool
    peer_attention: str
    resident_rows: int
    resident_tokens: int
    resident_checkpointing: bool
    peer_tokens: int
    loss_chunk_tokens: int
    overrides: dict[str, Any]
    round_trip: bool
    model_files: str | None
    peak_tflops: float
    run: str | None

    @property
    def mixed(self) -> bool:
        """Whether a step is a fixed number of rows of unequal length."""
        return self.workload in ("mixed", "lora")

    @property
    def rows_per_step(self) -> int:
        if self.mixed:
            return max(1, round(self.tokens * MIXED_STEP_ROWS / MIXED_STEP_TOKENS))
        return self.tokens // self.row_length

    @property
    def timed(self) -> slice:
        return slice(self.warmup, self.warmup + self.steps)

    @property
    def total_steps(self) -> int:
        """Horizon may train on after the timed steps."""
        return self.timed.stop if self.system in PEERS else self.horizon_steps or self.timed.stop

    @property
    def gpus(self) -> int:
        name = HORIZON.fullmatch(self.system)
        return int(name["gpus"] or 1) if name else 1

    @property
    def model_label(self) -> str:
        """A changed shape gets its own name, so that it never passes for the real model."""
        changes = {"layers": self.layers, "hidden": self.hidden}
        return self.model + "".join(f"-{key}{value}" for key, value in changes.items() if value is not None)

    def token_rows(self, vocab_size: int) -> list[np.ndarray]:
        """Seeded random rows, step after step. They start the same for every system, however many steps it takes."""
        if self.mixed:
            steps = max(self.total_steps, _LEAST_DATA_STEPS)
            return self._mixed_rows(steps * self.rows_per_step, vocab_size, seed=0)
        generator = np.random.default_rng(0)
        lengths = []
        remaining = self.total_steps * self.tokens
        while remaining > 0:
            length = self.row_length
            if self.workload == "chat":
                length = min(max(round(generator.lognormal(math.log(MEDIAN_ROW_TOKENS), 1.0)), 2), length)
            lengths.append(length)
            remaining -= length
        return [generator.integers(vocab_size, size=length) for length in lengths]

    def evaluation_rows(self, vocab_size: int) -> list[np.ndarray]:
        """Other mixed rows, as many as two steps have."""
        return self._mixed_rows(2 * self.rows_per_step, vocab_size, seed=1)

    def _mixed_rows(self, count: int, vocab_size: int, seed: int) -> list[np.ndarray]:
        lengths, tokens = random.Random(seed), np.random.default_rng(seed)
        drawn = (round(lengths.lognormvariate(math.log(MEDIAN_ROW_TOKENS), 1)) for _ in range(count))
        return [tokens.integers(vocab_size, size=min(self.row_length, max(8, length))) for length in drawn]


@dataclass(frozen=True)
class Outcome:
    """Every list has one entry for each step, warm-up included."""

    step_seconds: list[float]
    step_tokens: list[int]
    losses: list[float]
    settings: dict[str, Any]
    extra_columns: dict[str, Any] = field(default_factory=dict)
