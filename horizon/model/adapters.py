"""LoRA: peft's layers in the skeleton, their first values, and the adapter or merged weights that a run exports.

Note [Names under an adapter]
peft moves an adapted projection to `base_layer`. Its tensors keep their old names in the skeleton's state dict, and so
in the store, where loading and exporting find them as if there were no adapter.
"""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from horizon.config import TrainingArguments
from horizon.config.arguments import lora_target_pattern
from horizon.errors import UsageError, first_paragraph
from horizon.store import Store
from horizon.store.files import SLICE_ELEMENTS, FileTensor, TensorGroup

_ADAPTER = "default"
_FACTORS = "lora_A", "lora_B"


def is_adapted(module: nn.Module) -> bool:
    return "base_layer" in module._modules


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that peft added beside the adapted projections."""
    layers: list[Any] = [module for module in model.modules() if is_adapted(module)]
    return {
        part for each in layers for side in each.children() if side is not each.base_layer for part in side.modules()
    }


def has_dropout(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Dropout) and module.p > 0 for module in adapter_modules(model))


def add_adapters(model: PreTrainedModel, args: TrainingArguments) -> None:
    """Freeze the skeleton and adapt its projections, with the settings that TRL would give peft."""
    import peft  # Importing it takes a second, which runs without LoRA are spared.

    targets = args.lora_target_modules
    pattern = "all-linear" if targets == ["all-linear"] else lora_target_pattern(args)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=args.lora_r,
        lora_alpha=args.lora_alpha,
        lora_dropout=args.lora_dropout,
        # peft takes "all-linear" only as a string, and any other string as a regular expression.
        target_modules=pattern or targets,
    )
    try:
        with warnings.catch_warnings(action="ignore"):  # peft warns when it sets fan_in_fan_out for GPT-2.
            peft.inject_adapter_in_model(config, model, _ADAPTER, low_cpu_mem_usage=True)
    except ValueError as error:
        cause = first_paragraph(error).split(". ")[0][:200].rstrip(".")
        raise UsageError(
            f"peft cannot adapt '{model.config.model_type}' ({cause}): set lora_target_modules to names of its "
            f"projections, such as [q_proj, v_proj], or to all-linear"
        ) from error
    layers = _adapted_layers(model)
    for name, layer in layers.items():
        if type(layer) is not peft.tuners.lora.Linear or layer is model.get_output_embeddings():
            raise UsageError(
                f"Horizon adapts linear projections, but not the head, embeddings or fused experts such as {name}: "
                f"set lora_target_modules to names such as [q_proj, k_proj, v_proj, o_proj]"
            )
        for factor in _FACTORS:
            getattr(layer, factor).to(layer.base_layer.weight.dtype)
        layer.register_state_dict_post_hook(_restore_names)
    # peft fails only if no name at all matches, so a misspelt one would go unnoticed.
    for target in () if pattern else targets or ():
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            raise UsageError(f"lora_target_modules names {target!r}, which is no projection of this model: remove it")


def _restore_names(layer: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    """See Note [Names under an adapter]."""
    for key in ("weight", "bias"):
        if f"{prefix}base_layer.{key}" in state:
            state[prefix + key] = state.pop(f"{prefix}base_layer.{key}")


def _adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if is_adapted(module)}


def embedding_names(skeleton: PreTrainedModel) -> list[str]:
    """The names of the tensors of the input embedding and of the head."""
    wanted = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    modules = [(name, module) for name, module in skeleton.named_modules() if module in wanted]
    return [f"{name}.{key}" for name, module in modules for key, _ in module.named_parameters()]


def embedding_groups(skeleton: PreTrainedModel, store_names: Mapping[str, str], store: Store) -> list[TensorGroup]:
    """The embedding and the head for an adapter's file, which peft also saves there once they have been resized."""
    specs = {name: store.layout.entries[store_names[name]].spec for name in embedding_names(skeleton)}
    return [
        TensorGroup(
            [FileTensor(f"base_model.model.{name}", spec.shape, spec.dtype)], partial(store.read, spec.name, spec.dtype)
        )
        for name, spec in specs.items()
    ]


def _store_name(layer_name: str, factor: str) -> str:
    return f"{layer_name}.{factor}.{_ADAPTER}.weight"


class Adapters:
    """The LoRA adapters of a skeleton. Their values are in a store, which each method takes."""

    def __init__(self, skeleton: PreTrainedModel) -> None:
        self._config, self._layers = skeleton.peft_config[_ADAPTER], _adapted_layers(skeleton)
        self._tensors = {
            _store_name(name, factor): FileTensor(
                f"base_model.model.{name}.{factor}.weight",
                tuple(getattr(layer, factor)[_ADAPTER].weight.shape),
                torch.float32,
            )
            for name, layer in self._layers.items()
            for factor in _FACTORS
        }
        self.names = frozenset(self._tensors)
        """The names of the adapters' tensors in the store."""
        self.size_bytes = sum(tensor.size_bytes for tensor in self._tensors.values())

    def initialize(self, store: Store, seed: int) -> None:
        """As peft does: A as a linear layer's weight, and B zero."""
        generator = torch.Generator().manual_seed(seed)
        for name in self._layers:
            a, b = (_store_name(name, factor) for factor in _FACTORS)
            values = torch.empty(self._tensors[a].shape)
            store.write(a, nn.init.kaiming_uniform_(values, a=math.sqrt(5), generator=generator))
            store.write(b, torch.zeros(self._tensors[b].shape))

    def groups(self, store: Store) -> list[TensorGroup]:
        """The content of peft's weight file."""
        return [
            TensorGroup([tensor], partial(store.read, name, tensor.dtype)) for name, tensor in self._tensors.items()
        ]

    def write_config(self, folder: Path, base: str | None, revision: str | None) -> None:
        config = copy.deepcopy(self._config)
        config.base_model_name_or_path, config.revision, config.inference_mode = base, revision, True
        config.save_pretrained(str(folder))

    def merged(self, store: Store) -> dict[str, Callable[[torch.dtype], Iterator[Tensor]]]:
        """For each adapted weight, a function that yields W + scaling * B @ A as consecutive flat slices."""
        return {f"{name}.weight": partial(self._merge, store, name) for name in self._layers}

    def _merge(self, store: Store, name: str, dtype: torch.dtype) -> Iterator[Tensor]:
        layer, weight = self._layers[name], store.weight(f"{name}.weight")
        a, b = (store.master(_store_name(name, factor)) for factor in _FACTORS)
        left, right = (a.T, b.T) if layer.fan_in_fan_out else (b, a)
        rows = max(1, SLICE_ELEMENTS // weight.shape[1])
        for part, factor in zip(weight.split(rows), left.split(rows), strict=True):
            yield torch.addmm(part.float(), factor, right, alpha=layer.scaling[_ADAPTER]).to(dtype).view(-1)
