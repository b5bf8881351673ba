"""The search for settings under which a refused run would fit. Each is planned in full before it is given."""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from horizon.errors import UsageError
from horizon.model.blueprint import Blueprint
from horizon.plan.cards import CARDS
from horizon.plan.hardware import card_budget_bytes
from horizon.plan.memory import USABLE_SHARE
from horizon.plan.trial import DISK_SIZE, GPU, GPU_MEMORY, HOST_MEMORY, Trial
from horizon.store.disk import buffer_bytes

Settings = dict[str, Any]

_ANY_DISK_BYTES = 1 << 60
_SHORTEST_ROW_TOKENS = 64
_MOST_RAISES = 8
_MARGIN = 1.002


def for_a_smaller_store(run: Trial) -> list[Trial]:
    """When the parameters and their state are too large for the host."""
    found = [*_in_bf16(run), *_smaller_states(run)]
    if not any(_needs_no_more_hardware(trial) for trial in found):
        found += _first(_with_smaller_step(trial) for trial in _state_formats(run) if trial.settings)
        found += _with_lora(run)
    return [*found, *_larger_machine(run)]


def for_a_smaller_step(run: Trial) -> list[Trial]:
    """When they fit, and a step's activations or gradients do not."""
    found = list(_smaller_steps(run))
    if not found:
        found = [*_first(_fitting(trial) for trial in _state_formats(run)), *_with_lora(run)]
    return [*_larger_machine(run), *found]


def size_unit(size_bytes: float) -> tuple[str, int]:
    """The unit in which advice gives this size, and its bytes."""
    return ("GiB", 1 << 30) if size_bytes >= 1 << 30 else ("MiB", 1 << 20) if size_bytes >= 1 << 20 else ("KiB", 1024)


def _rounded_up(size_bytes: float) -> int:
    """To a tenth of its unit, so that the size which is tried is the size which is written."""
    unit_bytes = size_unit(size_bytes)[1]
    return int(max(math.ceil(10 * _MARGIN * size_bytes / unit_bytes) / 10, 1) * unit_bytes)


def _needs_no_more_hardware(trial: Trial) -> bool:
    return trial.settings.keys().isdisjoint((GPU, GPU_MEMORY, HOST_MEMORY, DISK_SIZE))


def _fitting(trial: Trial) -> list[Trial]:
    return [trial] if trial.fits else []


def _first(attempts: Iterable[list[Trial]]) -> list[Trial]:
    return next(filter(None, attempts), [])


def _in_bf16(run: Trial) -> list[Trial]:
    if run.blueprint.bf16 or not run.machine.has_bf16:
        return []
    halved = run.changed({"bf16": True})
    return _first(map(_fitting, _state_formats(halved))) or _larger_machine(halved)


def _smaller_states(run: Trial) -> list[Trial]:
    """The most exact that needs no more disk, and before it any that is more exact still but needs a disk."""
    on_disk: list[Trial] = []
    for trial in _state_formats(run):
        if trial.fits:
            return [*on_disk, trial]
        if not on_disk and not run.machine.shares_store:
            on_disk = _with_disk(trial)
    return on_disk


def _state_formats(run: Trial) -> Iterator[Trial]:
    """From the most exact. Clipping goes last, because with it goes the skipping of a step that is not finite."""
    layout = run.blueprint.layout
    options: list[tuple[Settings, bool]] = [
        ({"max_grad_norm": 0}, bool(run.blueprint.args.max_grad_norm) and not run.machine.shares_store),
        ({"optim": "adamw_8bit"}, not layout.state_format.eight_bit_moments),
        ({"offload.master_weights": False}, layout.split_master),
    ]
    for chosen in itertools.product(*(({}, settings) for settings, possible in options if possible)):
        changes = {key: value for settings in chosen for key, value in settings.items()}
        if run.blueprint.args.offload.gpu_state and changes.keys() - {"max_grad_norm"}:
            changes["offload.gpu_state"] = False  # It needs exact state.
        yield run.changed(changes)


def _with_disk(run: Trial) -> list[Trial]:
    unbounded = run.changed({DISK_SIZE: _ANY_DISK_BYTES})
    return _fitting(run.changed({DISK_SIZE: _disk_bytes(unbounded)})) if unbounded.fits else []


def _disk_bytes(run: Trial) -> int:
    """With the room that `Storage.spill_bytes` leaves for the file's padding."""
    return _rounded_up(run.planner.estimate(run.plan, run.workload).disk_bytes + 2 * buffer_bytes(run.planner.layout))


def _with_lora(run: Trial) -> list[Trial]:
    """It names its targets, since for many MoE models peft has no default, or would choose the fused experts."""
    args = run.blueprint.args
    if args.use_peft or args.trainable_parameters or args.trainable_layers:
        return _in_4_bits(run) if args.use_peft else []
    targets = _attention_projections(run.blueprint) or ["all-linear"]
    try:
        # Dropout takes memory, and can change how a step is split.
        adapted = run.changed({"use_peft": True, "lora_dropout": 0, "lora_target_modules": targets})
    except UsageError:
        return []  # The model cannot take an adapter there.
    if found := _with_smaller_step(adapted):
        return found
    if run.machine.has_bf16 > run.blueprint.bf16:
        adapted = adapted.changed({"bf16": True})
    return _with_smaller_step(adapted) or _in_4_bits(adapted)


def _in_4_bits(adapted: Trial) -> list[Trial]:
    if adapted.store_fits or adapted.blueprint.layout.has_packed:
        return []
    return _with_smaller_step(adapted.changed({"load_in_4bit": True}))


def _attention_projections(blueprint: Blueprint) -> list[str]:
    modules = blueprint.skeleton.get_decoder().modules()
    children = (
        child for module in modules if "Attention" in type(module).__name__ for child in module.named_children()
    )
    return list(dict.fromkeys(name for name, child in children if type(child) in (nn.Linear, Conv1D)))


def _with_smaller_step(run: Trial) -> list[Trial]:
    """As it is if that fits, or else with the first change of its steps that does."""
    return _fitting(run) or (list(itertools.islice(_smaller_steps(run), 1)) if run.store_fits else [])


def _smaller_steps(run: Trial) -> Iterator[Trial]:
    """Each change that is enough alone, from the least harmful. If none is, several of them together."""
    args = run.blueprint.args
    size, rows = args.per_device_train_batch_size, args.per_device_train_batch_size * args.gradient_accumulation_steps

    def batches(size: int, count: int) -> Settings:
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": count}
        return {key: value for key, value in settings.items() if value != getattr(args, key)}

    automatic: list[Settings] = [{"offload.activations": "auto"}] * (args.offload.activations != "auto")
    same_rows = [batches(less, rows // less) for less in _halves(size) if run.workload.fixed_batch_tokens]
    fewer_rows = [batches(min(size, less), max(less // size, 1)) for less in _halves(rows)]
    lengths = _halves(1 << (run.workload.row_tokens - 1).bit_length())
    shortest = max(_SHORTEST_ROW_TOKENS, (args.max_completion_length or 0) + 1)
    shorter = [{"max_length": length} for length in lengths if length >= shortest]
    found = False
    for changes in (automatic, same_rows, fewer_rows, shorter):
        for trial in _mildest(run, changes):
            found = True
            yield trial
    if not found:
        for auto in automatic:
            run = run.changed(auto)
        yield from _mildest(run, fewer_rows * bool(automatic)) or _mildest(run.changed(batches(1, 1)), shorter)


def _halves(number: int) -> list[int]:
    return [number >> halvings for halvings in range(1, number.bit_length())]


def _mildest(run: Trial, changes: Sequence[Settings]) -> list[Trial]:
    """The first that fits, of changes that each need less memory than the one before."""
    trials = [run.changed(settings) for settings in changes]
    if not trials or not trials[-1].fits:
        return []
    return [trials[bisect.bisect_left(trials, True, key=lambda trial: trial.fits)]]


def _larger_machine(run: Trial) -> list[Trial]:
    """More of one memory changes the plan, which may then want more of another."""
    for _ in range(_MOST_RAISES):
        if run.fits:
            return [run]
        if not (settings := _missing(run)):
            break
        run = run.changed(settings)
    return []


def _missing(run: Trial) -> Settings:
    planner, plan = run.planner, run.plan
    hardware, least = planner.hardware, planner.estimate(plan, run.workload)
    device_bytes, host_bytes = least.device_bytes / USABLE_SHARE, least.host_bytes
    if least.device_bytes > plan.usable_bytes:
        if hardware.device_bytes is not None:
            return _larger_device(run, _rounded_up(device_bytes + hardware.routes_device_bytes))
        # The CPU computes in a power of two of what the store leaves.
        host_bytes = max(host_bytes, planner.storage.whole_bytes) + (1 << int(device_bytes).bit_length())
    if host_bytes > hardware.host_bytes:
        return {HOST_MEMORY: _rounded_up(hardware.whole_host_bytes(host_bytes, planner.layout.host_bytes))}
    return {DISK_SIZE: _disk_bytes(run)} if least.disk_bytes > hardware.disk_bytes else {}


def _larger_device(run: Trial, needed_bytes: int) -> Settings:
    """No budget makes a named card larger, so that may take another card."""
    card, args = run.machine.card, run.blueprint.args
    if card is None or needed_bytes <= card_budget_bytes(card):
        return {GPU_MEMORY: needed_bytes}
    able = [each for each in CARDS if each.bf16_tflops and each.fp8 >= args.fp8]
    if not (large := [each for each in able if card_budget_bytes(each) >= needed_bytes]):
        return {}
    settings: Settings = {GPU: min(large, key=card_budget_bytes).name}
    if args.offload.gpu_memory and args.offload.gpu_memory < needed_bytes:
        settings[GPU_MEMORY] = needed_bytes
    # On the new card bf16 is the default.
    return settings if card.bf16_tflops else settings | {"bf16": True}
