"""The machine that `horizon plan` plans for: this one, with whatever the user says of another."""

import logging
import re
from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedConfig

from horizon.checkpoint.quantised import refuse_quantised
from horizon.checkpoint.repository import Repository
from horizon.checkpoint.teacher import teacher_files
from horizon.config import Offload, TrainingArguments
from horizon.config.schema import shown
from horizon.errors import UsageError
from horizon.model.blueprint import Blueprint
from horizon.plan.cards import Card, find_card
from horizon.plan.hardware import Hardware, detect_hardware, with_card
from horizon.plan.probe import measure_hardware

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OtherMachine:
    """The parts of a machine that a recipe has no key for. Those that are None are this machine's."""

    card: Card | None = None
    disk_bytes: int | None = None
    disk_bytes_per_second: int | None = None

    @staticmethod
    def from_options(gpu: str | None, disk_size: str | None, disk_speed: str | None) -> "OtherMachine":
        if disk_speed is not None and re.search(r"[MGT]i?b(/s|ps)$", disk_speed):
            raise UsageError(f"--disk-speed {shown(disk_speed)} is in bits: give bytes a second, such as 3GB/s")
        return OtherMachine(
            None if gpu is None else find_card(gpu),
            _size_bytes("--disk-size", disk_size, "2TB"),
            _size_bytes("--disk-speed", disk_speed and disk_speed.removesuffix("/s"), "3GB/s"),
        )


def described(
    files: Repository, args: TrainingArguments, other: OtherMachine, cores: int | None
) -> tuple[Blueprint, Hardware]:
    """A budget that the recipe states is taken to exist, unless it is more than the named card has."""
    offload, has_disk = args.offload, bool(args.offload.disk_path or other.disk_bytes)
    if other.disk_bytes_per_second and not has_disk:
        raise UsageError("--disk-speed needs a disk: add --disk-size, or set offload.disk_path")
    if has_disk and (args.num_processes or 1) > 1:
        raise UsageError("The disk tier serves one rank: remove offload.disk_path and --disk-size, or run one process")
    if other.disk_bytes:  # The folder is on the other machine, and need not be here.
        offload = offload.model_copy(update={"disk_path": None})
    if other.card:
        blueprint = _blueprint_on(other.card, files, args)
        host = detect_hardware(blueprint.device, offload)
        hardware = with_card(host, other.card, offload.gpu_memory, bf16=blueprint.bf16)
    else:
        if gpu_described := bool(offload.gpu_memory and not args.use_cpu):
            unset = [key for key in ("bf16", "torch_compile") if getattr(args, key) is None]
            args = args.model_copy(update=dict.fromkeys(unset, True))
        blueprint = _blueprint_of(files, args, other_gpu=gpu_described)
        hardware = measure_hardware(blueprint, offload)
        if gpu_described and not hardware.on_gpu:
            host = hardware
            hardware = Hardware(None, host.host_bytes, host.cores, disk_bytes=host.disk_bytes)
            hardware = replace(hardware, free_host_bytes=host.free_host_bytes)
        hardware = replace(hardware, device_bytes=offload.gpu_memory or hardware.device_bytes)
    hardware = replace(
        hardware,
        host_bytes=offload.host_memory or hardware.host_bytes,
        disk_bytes=other.disk_bytes or hardware.disk_bytes,
        disk_bytes_per_second=other.disk_bytes_per_second or hardware.disk_bytes_per_second,
    )
    return blueprint, replace(hardware, cores=cores, updates_per_second=None) if cores else hardware


def _blueprint_of(files: Repository, args: TrainingArguments, *, other_gpu: bool) -> Blueprint:
    """From the configs alone."""
    teacher = teacher_files(args)
    teaching: dict[str, Any] = (
        {"teacher": _readable_config(teacher), "teacher_packings": teacher.usual_packings} if teacher else {}
    )
    return Blueprint(_readable_config(files), args, other_gpu=other_gpu, packings=files.usual_packings, **teaching)


def _readable_config(files: Repository) -> PreTrainedConfig:
    refuse_quantised(config := files.read_config())
    return config


def _blueprint_on(card: Card, files: Repository, args: TrainingArguments) -> Blueprint:
    """It refuses what a run on that card would, and depends on neither this machine's GPU nor its compiler."""
    bf16 = bool(card.bf16_tflops) if args.bf16 is None else args.bf16
    if bf16 and not card.bf16_tflops:
        raise UsageError(f"The {card.title} has no bf16: set bf16: false to compute in fp32")
    if args.fp8 and not (card.fp8 and bf16):
        cause = "fp8 needs bf16" if card.fp8 else f"The {card.title} has no FP8 units"
        raise UsageError(f"{cause}: set fp8: false")
    if args.bf16 is None and not bf16:
        logger.warning("The %s has no bf16, so the plan is for fp32, as with bf16: false", card.title)
    if args.use_cpu:
        logger.info("--gpu replaces the recipe's use_cpu: true.")
    here = args.model_copy(update={"bf16": bf16, "use_cpu": True, "torch_compile": False})
    blueprint = _blueprint_of(files, here, other_gpu=True)
    blueprint.fused = args.torch_compile is not False
    return blueprint


def _size_bytes(option: str, text: str | None, example: str) -> int | None:
    """It is read as a recipe's sizes are."""
    try:
        return Offload(host_memory=text).host_memory  # type: ignore[arg-type]
    except UsageError:
        raise UsageError(f"{option} cannot be {shown(text)}: give a number with its unit, such as {example}") from None
