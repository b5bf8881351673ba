"""Random weights by the model's own initialisation, with only a module or two in memory at a time."""

from collections.abc import Callable, Iterator

import torch
from torch import nn
from transformers import PreTrainedModel

from horizon.checkpoint.conversion import store_names
from horizon.checkpoint.load import write_tensors
from horizon.errors import UsageError
from horizon.store import Store

_CONSTANT_ELEMENTS = 1 << 16


@torch.no_grad()
def initialize(store: Store, build: Callable[[], PreTrainedModel], seed: int, device: torch.device) -> None:
    """Fill the store with random weights, drawn on `device` from `seed` alone.

    `build` gives a new fp32 skeleton. It is called under the seed, because constructors draw random numbers too.
    """
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng(devices=[device] if on_gpu else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        _initialize(store, *_build_keeping_constants(build), device)
    if on_gpu:
        torch.cuda.empty_cache()


def _build_keeping_constants(build: Callable[[], PreTrainedModel]) -> tuple[PreTrainedModel, dict[str, torch.Tensor]]:
    """A skeleton, and the small parameters that get their values in a constructor and nowhere else."""
    made: dict[tuple[nn.Module, str], torch.Tensor] = {}

    def keep(module: nn.Module, attribute: str, parameter: nn.Parameter) -> None:
        if not parameter.is_meta and parameter.numel() <= _CONSTANT_ELEMENTS:
            made[module, attribute] = parameter

    with nn.modules.module.register_module_parameter_registration_hook(keep):
        skeleton = build()
    # A parameter whose version has advanced was written to after its constructor, so it is no such constant.
    names = {id(parameter): name for name, parameter in skeleton.named_parameters() if not parameter._version}
    now = ((id(getattr(module, attribute, None)), values) for (module, attribute), values in made.items())
    return skeleton, {names[key]: values for key, values in now if key in names}


def _initialize(
    store: Store, skeleton: PreTrainedModel, constants: dict[str, torch.Tensor], device: torch.device
) -> None:
    _untie(skeleton)
    names = {id(tensor): name for name, tensor in skeleton.named_parameters() if name in store.layout.entries}
    modules = list(_children_first(skeleton, skeleton, set()))

    # A module may initialise its children's parameters again, as GPT-2's do. A dry run on the meta device finds the
    # last module that writes each parameter, after which it can go to the store and be freed.
    touched: list[list[str]] = []
    for owner, module in modules:
        versions = [(parameter, parameter._version) for parameter in module.parameters()]
        owner._init_weights(module)
        changed = [parameter for parameter, version in versions if parameter._version != version]
        touched.append([names[id(each)] for each in (*module.parameters(recurse=False), *changed) if id(each) in names])
    last_use = {name: index for index, module_names in enumerate(touched) for name in module_names}

    live: dict[str, torch.Tensor] = {}
    for index, (owner, module) in enumerate(modules):
        for name in touched[index]:
            if name not in live:
                shape = skeleton.get_parameter(name).shape  # The store's tables may have more rows.
                live[name] = _set_parameter(
                    skeleton, name, torch.full(shape, torch.nan, dtype=torch.float32, device=device)
                )
                if name in constants:
                    live[name].copy_(constants[name])
        owner._init_weights(module)
        for name in [name for name in live if last_use[name] == index]:
            if live[name].sum().isnan():
                raise UsageError(
                    f"{type(skeleton).__name__} has no initialisation for {name}: pass a model instead of its config"
                )
            _set_parameter(skeleton, name, torch.empty_like(live[name], device="meta"))
            write_tensors(store, {name: live.pop(name)})
    buffers = (store.layout.entries.keys() & skeleton.state_dict().keys()) - last_use.keys()
    write_tensors(store, {name: skeleton.get_buffer(name) for name in buffers})


def _untie(skeleton: PreTrainedModel) -> None:
    """Separate tied parameters. transformers ties after initialising, so the embedding keeps its own values."""
    for name, first in store_names(skeleton).items():
        if name != first and skeleton.get_parameter_or_buffer(name).is_meta:
            module_name = name.rpartition(".")[0]
            if skeleton.get_submodule(module_name) is not skeleton.get_submodule(first.rpartition(".")[0]):
                _set_parameter(skeleton, name, torch.empty_like(skeleton.get_parameter(name)))


def _children_first(
    module: nn.Module, owner: PreTrainedModel, seen: set[nn.Module]
) -> Iterator[tuple[PreTrainedModel, nn.Module]]:
    """Each module with the nearest model around it, whose `_init_weights` applies, in transformers' order."""
    seen.add(module)
    if isinstance(module, PreTrainedModel):
        owner = module
    for child in module.children():
        if child not in seen:
            yield from _children_first(child, owner, seen)
    yield owner, module


def _set_parameter(skeleton: PreTrainedModel, name: str, values: torch.Tensor) -> torch.Tensor:
    module_name, _, attribute = name.rpartition(".")
    parameter = nn.Parameter(values, requires_grad=False)
    setattr(skeleton.get_submodule(module_name), attribute, parameter)
    return parameter
