"""How tensors in files map to tensors in memory. The only file that uses transformers' internal weight conversion."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from horizon.errors import UsageError
from horizon.store import Layout
from horizon.store.files import FileTensor


@dataclass(frozen=True)
class Conversion:
    """One of transformers' weight conversions that needs whole tensors in memory, such as a transposition."""

    skeleton: PreTrainedModel
    converter: WeightConverter
    key: str
    patterns: tuple[str, ...]
    """The converter's pattern that each file tensor matched."""

    def to_memory(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        return self._convert(copy.deepcopy(self.converter), self.key, zip(self.patterns, tensors, strict=True))

    def to_file(self, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """The file tensors, in the order of `patterns`. Their names are left out: the source may use other ones."""
        reverse = self.converter.reverse_transform()
        keys, patterns = zip(*map(reverse.rename_source_key, tensors), strict=True)
        return list(self._convert(reverse, keys[0], zip(patterns, tensors.values(), strict=True)).values())

    def _convert(self, converter: Any, key: str, inputs: Iterable[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        for pattern, tensor in inputs:
            converter.add_tensor(key, key, pattern, tensor)
        results = converter.convert(key, model=self.skeleton, config=self.skeleton.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


@dataclass(frozen=True)
class TensorMapping:
    """A group of tensors in files, and the tensors of the model's state dict that they become.

    Without a `conversion`, the file tensors laid end to end are the bytes of one tensor of the model.
    """

    tensors: tuple[FileTensor, ...]
    shapes: dict[str, tuple[int, ...]]
    """By name in the state dict. Empty for a tensor that the model class ignores."""
    conversion: Conversion | None = None

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)

    def verbatim_name(self, layout: Layout, store_names: Mapping[str, str]) -> str | None:
        """The store's weight whose bytes are exactly those of the file tensors, if there is one."""
        if self.conversion is not None or not self.shapes:
            return None
        name = store_names[next(iter(self.shapes))]
        spec = layout.entries[name].spec
        return name if spec.dtype == self.tensors[0].dtype and not spec.packing else None


def store_names(skeleton: PreTrainedModel) -> dict[str, str]:
    """For each name in the state dict, the name that the store uses. Tied tensors share the first of their names."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in skeleton.state_dict(keep_vars=True).items()}


def find_mappings(skeleton: PreTrainedModel, tensors: Iterable[FileTensor]) -> list[TensorMapping]:
    """Match file tensors to the model as `from_pretrained` does, from their names and shapes alone."""
    transforms = get_model_conversion_mapping(skeleton)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state, prefix = skeleton.state_dict(), skeleton.base_model_prefix
    mappings = []
    converted: dict[str, list[tuple[str, FileTensor]]] = defaultdict(list)
    for tensor in sorted(tensors, key=lambda tensor: dot_natural_key(tensor.name)):
        key, pattern = rename_source_key(tensor.name, renamings, converters, prefix, state)
        if key not in state and tensor.name in state:
            key, pattern = tensor.name, None
        if key not in state:
            mappings.append(TensorMapping((tensor,), {}))
        elif pattern is None:
            mappings.append(TensorMapping((tensor,), {key: tensor.shape}))
        else:
            converted[key].append((pattern, tensor))
    for key, matches in converted.items():
        try:
            mappings.append(
                _converted_mapping(skeleton, by_pattern[matches[0][0]], key, matches, tuple(state[key].shape))
            )
        except (RuntimeError, ValueError, LookupError) as error:
            raise UsageError(
                f"the tensors that make up {key} ({matches[0][1].name} and {len(matches) - 1} more) cannot be "
                f"converted to it and back: check that the weight files belong to this config"
            ) from error
    return mappings


def _converted_mapping(
    skeleton: PreTrainedModel,
    converter: WeightConverter,
    key: str,
    matches: list[tuple[str, FileTensor]],
    shape: tuple[int, ...],
) -> TensorMapping:
    matches = sorted(matches, key=lambda match: converter.source_patterns.index(match[0]))
    patterns, tensors = zip(*matches, strict=True)
    converter = copy.deepcopy(converter)

    def convert_shapes() -> tuple[Conversion, dict[str, torch.Tensor]]:
        conversion = Conversion(skeleton, converter, key, patterns)
        return conversion, conversion.to_memory([torch.empty(tensor.shape, device="meta") for tensor in tensors])

    # With `check_dims`, transformers transposes only a tensor whose shape is wrong. On export the shape is right, so
    # the transposition would not be undone. Decide now whether these files need it, and then apply it both ways.
    if getattr(converter.operations[-1], "check_dims", False):
        transposition = converter.operations.pop()
        before = convert_shapes()[1][key].shape if converter.operations else tensors[0].shape
        if before != shape:
            transposition.check_dims = False
            converter.operations.append(transposition)
    if not converter.operations:
        return TensorMapping(tensors, {key: shape})
    if _stacks_experts(converter) and len({tensor.dtype for tensor in tensors}) == 1:
        lists = [[tensor for matched, tensor in matches if matched == pattern] for pattern in dict.fromkeys(patterns)]
        experts = list(zip(*lists, strict=True))
        # Unpacking fails unless all experts are alike.
        ((rows, columns),) = {
            (sum(part.shape[0] for part in parts), each.shape[1:]) for parts in experts for each in parts
        }
        return TensorMapping(tuple(part for parts in experts for part in parts), {key: (len(experts), rows, *columns)})
    conversion, results = convert_shapes()
    # Check the reverse conversion now: if it failed at the first save, the training so far would be lost.
    squeezed_shapes = [tuple(size for size in tensor.shape if size != 1) for tensor in tensors]
    if [back.squeeze().shape for back in conversion.to_file(results)] != squeezed_shapes:
        raise ValueError("the reverse conversion gives other shapes")
    return TensorMapping(tensors, {name: tuple(result.shape) for name, result in results.items()}, conversion)


def _stacks_experts(converter: WeightConverter) -> bool:
    """Whether it only lays the experts' matrices end to end. Those are too large to convert whole, and need not be."""
    operations = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    if len(converter.source_patterns) == 1:
        return operations == [(MergeModulelist, 0)]
    return operations == [(MergeModulelist, 0), (Concatenate, 1)]


def file_name(skeleton: PreTrainedModel, name: str) -> str:
    """The name that `save_pretrained` gives a tensor of a new model, if it writes that tensor as it is."""
    skeleton._weight_conversions = None
    return next(iter(revert_weight_conversion(skeleton, {name: skeleton.state_dict()[name]})))


def default_file_tensors(skeleton: PreTrainedModel, model: PreTrainedModel | None) -> list[FileTensor]:
    """What `save_pretrained` would write for `model`, or for a new model like the skeleton."""
    state = (skeleton if model is None else model).state_dict()
    names = store_names(skeleton)
    # Files hold one tensor of each tied group: the one that the others are tied to.
    tied = skeleton.get_expanded_tied_weights_keys(all_submodels=True)
    kept: dict[str, str] = {}
    for name in sorted(names, key=lambda name: name in tied):
        kept.setdefault(names[name], name)
    empty = {name: torch.empty(state[name].shape, dtype=state[name].dtype, device="meta") for name in kept.values()}
    # A loaded model remembers the conversions that its files needed, and is saved by undoing just those.
    skeleton._weight_conversions = getattr(model, "_weight_conversions", None)
    reverted = revert_weight_conversion(skeleton, empty)
    return [FileTensor(name, tuple(tensor.shape), tensor.dtype) for name, tensor in reverted.items()]
