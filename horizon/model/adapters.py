"""The LoRA adapters of a skeleton: their first values, and the adapter or merged weights that a run exports."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from horizon.errors import UsageError
from horizon.model.adapted_weights import ADAPTER, adapts_weight, b_came_first, b_comes_first, low_rank_pair
from horizon.model.saved_adapter import PREFIX, SavedAdapter
from horizon.model.token_tables import table_tensors
from horizon.store import Layout, Store
from horizon.store.files import SLICE_ELEMENTS, FileTensor, TensorGroup

FACTORS = "lora_A", "lora_B"


class Weights(Protocol):
    """Where an export reads a model's tensors: a store, or the files that one would be filled from."""

    layout: Layout

    def read(self, name: str, dtype: torch.dtype) -> Iterator[Tensor]:
        """The tensor as consecutive flat slices. Each is valid until the next is asked for."""


def is_adapted(module: nn.Module) -> bool:
    return "base_layer" in module._modules


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if is_adapted(module)}


def adapted_name(name: str, layer: Any) -> str:
    """The name of the weight that a layer adapts."""
    return f"{name.replace('.base_layer', '')}.{layer.parameter_name if adapts_weight(layer) else 'weight'}"


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that peft added beside the adapted ones."""
    layers = adapted_layers(model).values()
    return {
        part for each in layers for side in each.children() if side is not each.base_layer for part in side.modules()
    }


def has_dropout(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Dropout) and module.p > 0 for module in adapter_modules(model))


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """The model computes as its base does. peft's own switch would also change which parameters need gradients."""
    layers = adapted_layers(model).values()
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def is_named(name: str, endings: Collection[str]) -> bool:
    """How peft matches a list of names."""
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def saved_modules(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Those of `modules_to_save`. See Note [Saved modules]."""
    endings = model.peft_config[ADAPTER].modules_to_save or ()
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if is_named(name, endings)}


def embedding_names(skeleton: PreTrainedModel) -> list[str]:
    """The names of the tensors of the input embedding and of the head."""
    wanted = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    modules = [(name, module) for name, module in skeleton.named_modules() if module in wanted]
    return [f"{name}.{key}" for name, module in modules for key, _ in module.named_parameters()]


def read_whole(weights: Weights, name: str) -> Tensor:
    """A copy in fp32."""
    shape = weights.layout.entries[name].spec.shape
    return next(recut(weights.read(name, torch.float32), [math.prod(shape)])).view(shape)


class Adapters:
    """The LoRA adapters of a skeleton, and the modules that are saved with them. Each method is given their values."""

    def __init__(self, skeleton: PreTrainedModel, start: SavedAdapter | None = None) -> None:
        self.config, self.start, self._layers = skeleton.peft_config[ADAPTER], start, adapted_layers(skeleton)
        state, tables = skeleton.state_dict(keep_vars=True), table_tensors(skeleton)
        first: dict[int, str] = {}
        self._store_names = {name: first.setdefault(id(tensor), name) for name, tensor in state.items()}
        self.factors = {
            _store_name(name, factor): f"{name}.{factor}.weight" for name in self._layers for factor in FACTORS
        }
        """For each factor's name in the store, that in peft's file."""
        saved = [f"{name}.{key}" for name, module in saved_modules(skeleton).items() for key in module.state_dict()]
        # peft also saves frozen tables once they have been resized. They then stand in for the base's.
        carried = [name for name in tables if start and name in start.shapes and name not in saved]
        self._whole = {name: self._form(name, state[name]) for name in (*saved, *carried)}
        self._tensors = {name: self._form(key, state[name]) for name, key in self.factors.items()} | self._whole
        self.names = frozenset([*self.factors, *(self._store_names[name] for name in saved)])
        """The tensors of the store that a checkpoint holds. The others come from the source again."""
        self.size_bytes = sum(tensor.size_bytes for tensor in self._tensors.values())
        self._tied_tables = [
            name for name in tables if self._store_names[name] in map(self._store_names.get, self._whole)
        ]
        if start:
            self._check_start(start, tables)

    @property
    def base_is_original(self) -> bool:
        """Whether switching the adapters off gives the model that the run began with, however long it has trained."""
        return self.names == self.factors.keys() and not (self.start and self.start.is_trained)

    def initialize(self, store: Store, seed: int) -> None:
        """The starting adapter's factors. Without one, as peft does: A as a linear layer's weight, and B zero."""
        if self.start:
            for name, key in self.factors.items():
                write_slices(store, name, self.start.slices(key))
            return
        generator = torch.Generator().manual_seed(seed)
        for name in self._layers:
            a, b = (_store_name(name, factor) for factor in FACTORS)
            values = torch.empty(self._tensors[a].shape)
            store.write(a, nn.init.kaiming_uniform_(values, a=math.sqrt(5), generator=generator))
            store.write(b, torch.zeros(self._tensors[b].shape))

    def groups(self, store: Store, also: Collection[str] = ()) -> list[TensorGroup]:
        """The content of peft's weight file. It `also` gets these frozen tensors, as the store holds them."""
        specs = {name: store.layout.entries[self._store_names[name]].spec for name in also if name not in self._whole}
        tensors = self._tensors | {name: FileTensor(PREFIX + name, s.shape, s.dtype) for name, s in specs.items()}
        return [
            TensorGroup([tensor], partial(store.read, self._store_names[name], tensor.dtype))
            for name, tensor in tensors.items()
        ]

    def write_config(self, folder: Path, base: str | None, revision: str | None) -> None:
        config = copy.deepcopy(self.config)
        config.base_model_name_or_path, config.revision, config.inference_mode = base, revision, True
        config.save_pretrained(str(folder))

    def merged(self, weights: Weights) -> dict[str, Callable[[torch.dtype], Iterator[Tensor]]]:
        """For each tensor that differs from the base's, a function that yields it as consecutive flat slices."""
        whole = {name: partial(weights.read, self._store_names[name]) for name in (*self._whole, *self._tied_tables)}
        layers = self._layers.items()
        return whole | {adapted_name(name, layer): partial(self._merge, weights, name) for name, layer in layers}

    def expert_layout(self) -> str:
        """How the installed peft arranges the factors of fused experts. Empty without any."""
        layers = [layer for layer in self._layers.values() if adapts_weight(layer) and layer.get_param().ndim == 3]
        return " ".join(sorted({"BA" if b_comes_first(layer) else "AB" for layer in layers}))

    def _merge(self, weights: Weights, name: str, dtype: torch.dtype) -> Iterator[Tensor]:
        """W + scaling * B @ A, in fp32, a few rows of one matrix at a time."""
        layer = self._layers[name]
        spec = weights.layout.entries[adapted_name(name, layer)].spec
        left, right = low_rank_pair(layer, *(read_whole(weights, _store_name(name, factor)) for factor in FACTORS))
        matrices = zip(left, right, strict=True) if left.ndim == 3 else [(left, right)]
        columns = spec.shape[-1]
        pairs = [(part, whole) for rows, whole in matrices for part in rows.split(max(1, SLICE_ELEMENTS // columns))]
        blocks = recut(weights.read(spec.name, spec.dtype), [len(part) * columns for part, _ in pairs])
        for block, pair in zip(blocks, pairs, strict=True):
            yield torch.addmm(block.view(-1, columns), *pair, alpha=layer.scaling[ADAPTER]).to(dtype).view(-1)

    @staticmethod
    def _form(name: str, tensor: Tensor) -> FileTensor:
        return FileTensor(
            PREFIX + name, tuple(tensor.shape), torch.float32 if tensor.is_floating_point() else tensor.dtype
        )

    def _check_start(self, start: SavedAdapter, tables: Mapping[str, Tensor]) -> None:
        """Refuse an adapter whose tensors are not just those that its config describes. peft would pass over that."""

        def refusal(cause: str) -> UsageError:
            return UsageError(
                f"the adapter {start.name!r} {cause}: use the model that it was trained on. "
                f"If an older peft or transformers saved it, load it with peft and save it again"
            )

        version = start.config.get("peft_version")
        for layer in self._layers.values():
            if (
                adapts_weight(layer)
                and layer.get_param().ndim == 3
                and b_came_first(layer, version) != b_comes_first(layer)
            ):
                raise UsageError(
                    f"the adapter {start.name!r} is from peft {version or 'before 0.18'}, which arranges the factors "
                    f"of experts otherwise than the installed one: merge it with that peft, and use the merged model"
                )
        expected = {tensor.name.removeprefix(PREFIX): tensor.shape for tensor in self._tensors.values()}
        # Tables that only the run's new tokens make it train are not in the adapter.
        listed = start.settings.get("modules_to_save", ())
        optional = {name for name in tables if not is_named(name.rpartition(".")[0], listed)}
        if missing := sorted(expected.keys() - start.shapes.keys() - optional):
            if missing[0].replace("language_model.", "") in start.shapes:
                raise UsageError(
                    f"the adapter {start.name!r} is for the language model alone, as AutoModelForCausalLM loads it: "
                    f"save that model with save_pretrained, and use it as the base"
                )
            raise refusal(f"lacks {missing[0]}")
        for name, shape in start.shapes.items():
            if name not in expected:
                raise refusal(f"has {name}, for which this model has no place")
            shorter = name in tables and shape[1:] == expected[name][1:] and shape < expected[name]
            if shape != expected[name] and not shorter:
                raise refusal(f"has {name} in the shape {list(shape)}, and this model needs {list(expected[name])}")


def write_slices(store: Store, name: str, slices: Iterable[Tensor]) -> None:
    """Fill a tensor from its start, as far as the slices reach."""
    start = 0
    for part in slices:
        store.write(name, part, start)
        start += part.numel()


def _store_name(layer_name: str, factor: str) -> str:
    return f"{layer_name}.{factor}.{ADAPTER}.weight"


def recut(slices: Iterator[Tensor], sizes: Iterable[int]) -> Iterator[Tensor]:
    """Cut consecutive flat slices anew, into fp32 copies of these sizes."""
    rest = torch.empty(0)
    for size in sizes:
        block, filled = torch.empty(size), 0
        while filled < size:
            rest = rest if len(rest) else next(slices)
            count = min(size - filled, len(rest))
            block[filled : filled + count], rest = rest[:count], rest[count:]
            filled += count
        yield block
