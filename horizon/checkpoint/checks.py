"""Refusing a source that cannot be trained, from its tensors' names, shapes and dtypes alone."""

from collections.abc import Mapping, Sequence

from transformers import PreTrainedModel

from horizon.checkpoint.conversion import TensorMapping, store_names
from horizon.errors import UsageError


def check_model(skeleton: PreTrainedModel, model: PreTrainedModel) -> None:
    state, expected = model.state_dict(), skeleton.state_dict()
    if any(".base_layer." in name for name in state):
        raise UsageError("the model has peft's layers inside: pass the PeftModel to SFTTrainer, or a plain model")
    _check_shapes(skeleton, {name: tuple(tensor.shape) for name, tensor in state.items()})
    if differing := sorted(state.keys() ^ expected.keys()):
        raise UsageError(
            f"the model differs in {differing[0]} from the {type(skeleton).__name__} that its config describes: "
            f"pass a model with no modules added or replaced"
        )


def check_mappings(skeleton: PreTrainedModel, mappings: Sequence[TensorMapping]) -> None:
    state = skeleton.state_dict()
    for mapping in mappings:
        if any(name in state and state[name].is_floating_point() for name in mapping.shapes):
            for tensor in mapping.tensors:
                if not tensor.dtype.is_floating_point or tensor.dtype.itemsize < 2:
                    raise UsageError(
                        f"{tensor.name} is quantised ({tensor.dtype}), but lacks its scales or a quantization_config "
                        f"that describes it: use the model's unquantised release, or restore its files"
                    )
    _check_shapes(skeleton, {name: shape for mapping in mappings for name, shape in mapping.shapes.items()})


def _check_shapes(skeleton: PreTrainedModel, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse weights that would leave a parameter unfilled or that have a wrong shape."""
    state, names = skeleton.state_dict(), store_names(skeleton)
    for name, shape in shapes.items():
        if name in state and shape != state[name].shape:
            raise UsageError(
                f"{name} has the shape {list(shape)} in the weights and {list(state[name].shape)} by the config: "
                f"use the config that belongs to these weights"
            )
    filled = {names[name] for name in shapes if name in names}
    missing = [name for name, _ in skeleton.named_parameters() if names[name] not in filled]
    if missing:
        more = f" and {len(missing) - 1} more parameters" if len(missing) > 1 else ""
        raise UsageError(
            f"the weights lack {missing[0]}{more} of {type(skeleton).__name__}: "
            f"use a whole language model and the config that belongs to it"
        )
