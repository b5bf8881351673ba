"""Saving and resuming, beside the disk's own sequential speed and training's memory.

python -m benchmarks.checkpoint --layers 6
"""

import argparse
import gc
import json
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch

from benchmarks import environment
from benchmarks.shapes import SHAPES, model_config
from horizon import Trainer, TrainingArguments
from horizon.checkpoint import Checkpoint, OutputDir
from horizon.stream.model import StreamedModel

_BLOCK_BYTES = 8 << 20
_STEPS = 2


@dataclass
class Phase:
    seconds: float = 0.0
    peak_bytes: int = 0


@contextmanager
def measured(phase: Phase) -> Iterator[None]:
    """RSS is sampled, because the kernel's own peak cannot be reset everywhere."""
    done, process = threading.Event(), psutil.Process()

    def sample() -> None:
        while True:
            phase.peak_bytes = max(phase.peak_bytes, process.memory_info().rss)
            if done.wait(0.005):
                return

    sampler = threading.Thread(target=sample)
    sampler.start()
    started = time.perf_counter()
    try:
        yield
    finally:
        phase.seconds += time.perf_counter() - started
        done.set()
        sampler.join()


def measuring(owner: type, method: str, phase: Phase) -> Any:
    """Measure every call that a real run makes to the method."""
    return mock.patch.object(owner, method, measured(phase)(getattr(owner, method)))


def drop_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_speeds(path: Path, size_bytes: int) -> tuple[float, float]:
    """Bytes per second of one stream: written and synced, then read with the cache dropped."""
    block, count = bytearray(os.urandom(_BLOCK_BYTES)), -(-size_bytes // _BLOCK_BYTES)
    write, read = Phase(), Phase()
    with measured(write), path.open("wb") as file:
        for _ in range(count):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
    drop_cache(path)
    with measured(read), path.open("rb", buffering=0) as raw:
        while raw.readinto(block):
            pass
    path.unlink()
    return count * _BLOCK_BYTES / write.seconds, count * _BLOCK_BYTES / read.seconds


def run(config: Any, folder: Path) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    rows = [{"input_ids": ids} for ids in torch.randint(config.vocab_size, (_STEPS, 256), generator=generator).tolist()]
    settings: dict[str, Any] = {"bf16": True, "torch_compile": False, "per_device_train_batch_size": 1}
    args = TrainingArguments(output_dir=str(folder / "run"), max_steps=_STEPS, save_steps=_STEPS, **settings)
    training, saving, opening, restoring = Phase(), Phase(), Phase(), Phase()

    trainer = Trainer(config, args, train_dataset=rows)
    parameters = trainer._setup.blueprint.layout.parameters
    with measuring(StreamedModel, "forward_backward", training), measuring(OutputDir, "save", saving):
        trainer.train()
    trainer.close()
    del trainer
    gc.collect()

    files = [path for path in (folder / "run" / f"checkpoint-{_STEPS}").rglob("*") if path.is_file()]
    size_bytes = sum(path.stat().st_size for path in files)
    for path in files:
        drop_cache(path)
    trainer = Trainer(config, args, train_dataset=rows)
    with measuring(OutputDir, "find", opening), measuring(Checkpoint, "restore", restoring):
        trainer.train(resume_from_checkpoint=True)
    trainer.close()
    resume_seconds = opening.seconds + restoring.seconds

    write_speed, read_speed = disk_speeds(folder / "probe", min(size_bytes, 4 << 30))
    return {
        "parameters": parameters,
        "checkpoint_gib": size_bytes / 2**30,
        "checkpoint_bytes_per_parameter": size_bytes / parameters,
        "disk_write_gib_per_second": write_speed / 2**30,
        "disk_read_gib_per_second": read_speed / 2**30,
        "save_seconds": saving.seconds,
        "resume_seconds": resume_seconds,
        "save_share_of_disk_speed": size_bytes / saving.seconds / write_speed,
        "resume_share_of_disk_speed": size_bytes / resume_seconds / read_speed,
        "training_peak_gib": training.peak_bytes / 2**30,
        "save_peak_over_training": saving.peak_bytes / training.peak_bytes,
        "resume_peak_over_training": restoring.peak_bytes / training.peak_bytes,
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="qwen3-4b")
    parser.add_argument("--layers", type=int, help="fewer than the model has, if the disk is short")
    parser.add_argument("--disk", type=Path, default=Path(), help="a folder on the disk to measure")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "checkpoint.json")
    options = parser.parse_args(arguments)
    config = model_config(options.model, layers=options.layers)
    with tempfile.TemporaryDirectory(dir=options.disk, prefix="checkpoint-benchmark-") as folder:
        results = run(config, Path(folder))
    machine = {"hardware": environment.hardware(), "versions": environment.versions(), "run": environment.run_id()}
    text = json.dumps([{"model": options.model, "layers": config.num_hidden_layers, **results, **machine}], indent=2)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(text + "\n")
    print(text)


if __name__ == "__main__":
    main()
