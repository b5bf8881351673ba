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
from horizon.store.files import FileTensor


@dataclass(frozen=True)
class Conversion:
    """A rearrangement that needs whole tensors, such as a transposition."""

    skeleton: PreTrainedModel
    converter: WeightConverter
    key: str
    patterns: tuple[str, ...]
    """The converter's pattern that each file tensor matched."""

    def to_memory(self, tensors: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        return self._run(copy.deepcopy(self.converter), self.key, zip(self.patterns, tensors, strict=True))

    def to_file(self, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """The results are known by their order: their names are the usual ones, which the source's need not be."""
        reverse = self.converter.reverse_transform()
        keys, patterns = zip(*map(reverse.rename_source_key, tensors), strict=True)
        return list(self._run(reverse, keys[0], zip(patterns, tensors.values(), strict=True)).values())

    def _run(self, converter: Any, key: str, inputs: Iterable[tuple[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        for pattern, tensor in inputs:
            converter.add_tensor(key, key, pattern, tensor)
        results = converter.convert(key, model=self.skeleton, config=self.skeleton.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


@dataclass(frozen=True)
class Route:
    """File tensors and what they become. With no conversion, they are one tensor in memory when laid end to end."""

    tensors: tuple[FileTensor, ...]
    shapes: dict[str, tuple[int, ...]]
    """By name in memory. Empty for a tensor that the model class ignores."""
    conversion: Conversion | None = None


def store_names(skeleton: PreTrainedModel) -> dict[str, str]:
    """The name under which the store keeps each tensor: tied tensors share the first of theirs."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in skeleton.state_dict(keep_vars=True).items()}


def find_routes(skeleton: PreTrainedModel, tensors: Iterable[FileTensor]) -> list[Route]:
    """Match file tensors to the model as `from_pretrained` does, from their names and shapes alone."""
    transforms = get_model_conversion_mapping(skeleton)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state, prefix = skeleton.state_dict(), skeleton.base_model_prefix
    routes = []
    converted: dict[str, list[tuple[str, FileTensor]]] = defaultdict(list)
    for tensor in sorted(tensors, key=lambda tensor: dot_natural_key(tensor.name)):
        key, pattern = rename_source_key(tensor.name, renamings, converters, prefix, state)
        if key not in state and tensor.name in state:
            key, pattern = tensor.name, None
        if key not in state:
            routes.append(Route((tensor,), {}))
        elif pattern is None:
            routes.append(Route((tensor,), {key: tensor.shape}))
        else:
            converted[key].append((pattern, tensor))
    for key, matches in converted.items():
        try:
            routes.append(_converted_route(skeleton, by_pattern[matches[0][0]], key, matches, tuple(state[key].shape)))
        except (RuntimeError, ValueError, LookupError) as error:
            raise UsageError(
                f"the tensors that make up {key} ({matches[0][1].name} and {len(matches) - 1} more) cannot be "
                f"converted to it and back: check that the weight files belong to this config"
            ) from error
    return routes


def _converted_route(
    skeleton: PreTrainedModel,
    converter: WeightConverter,
    key: str,
    matches: list[tuple[str, FileTensor]],
    shape: tuple[int, ...],
) -> Route:
    matches = sorted(matches, key=lambda match: converter.source_patterns.index(match[0]))
    patterns, tensors = zip(*matches, strict=True)
    converter = copy.deepcopy(converter)

    def convert_shapes() -> tuple[Conversion, dict[str, torch.Tensor]]:
        conversion = Conversion(skeleton, converter, key, patterns)
        return conversion, conversion.to_memory([torch.empty(tensor.shape, device="meta") for tensor in tensors])

    # A transposition that applies only to a wrong shape would never apply on the way back, so decide it now.
    if getattr(converter.operations[-1], "check_dims", False):
        transposition = converter.operations.pop()
        before = convert_shapes()[1][key].shape if converter.operations else tensors[0].shape
        if before != shape:
            transposition.check_dims = False
            converter.operations.append(transposition)
    if not converter.operations:
        return Route(tensors, {key: shape})
    if _stacks_experts(converter) and len({tensor.dtype for tensor in tensors}) == 1:
        lists = [[tensor for matched, tensor in matches if matched == pattern] for pattern in dict.fromkeys(patterns)]
        experts = list(zip(*lists, strict=True))
        # Unpacking fails unless all experts are alike.
        ((rows, columns),) = {
            (sum(part.shape[0] for part in parts), each.shape[1:]) for parts in experts for each in parts
        }
        return Route(tuple(part for parts in experts for part in parts), {key: (len(experts), rows, *columns)})
    conversion, results = convert_shapes()
    # Finding out at the first save that the model cannot be written back would lose the run.
    squeezed_shapes = [tuple(size for size in tensor.shape if size != 1) for tensor in tensors]
    if [back.squeeze().shape for back in conversion.to_file(results)] != squeezed_shapes:
        raise ValueError("the reverse conversion gives other shapes")
    return Route(tensors, {name: tuple(result.shape) for name, result in results.items()}, conversion)


def _stacks_experts(converter: WeightConverter) -> bool:
    """Whether it only lays each expert's matrices end to end. These tensors are too large to convert whole."""
    steps = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    if len(converter.source_patterns) == 1:
        return steps == [(MergeModulelist, 0)]
    return steps == [(MergeModulelist, 0), (Concatenate, 1)]


def usual_file_tensors(skeleton: PreTrainedModel, model: PreTrainedModel | None) -> list[FileTensor]:
    """What `save_pretrained` would write for `model`, or for a new model like the skeleton."""
    state = (skeleton if model is None else model).state_dict()
    names = store_names(skeleton)
    # Of tied tensors, files hold the one that the others are tied to.
    tied = skeleton.get_expanded_tied_weights_keys(all_submodels=True)
    kept: dict[str, str] = {}
    for name in sorted(names, key=lambda name: name in tied):
        kept.setdefault(names[name], name)
    empty = {name: torch.empty(state[name].shape, dtype=state[name].dtype, device="meta") for name in kept.values()}
    # A loaded model remembers the conversions that its files needed, and is saved by undoing just those.
    skeleton._weight_conversions = getattr(model, "_weight_conversions", None)
    reverted = revert_weight_conversion(skeleton, empty)
    return [FileTensor(name, tuple(tensor.shape), tensor.dtype) for name, tensor in reverted.items()]
