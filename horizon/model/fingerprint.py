"""A digest of a model's architecture, its tensors' names and shapes, and a sample of their values.

Checkpoints store it, so it must stay the same from release to release. It uses the tensors as files hold them, since
their form in memory changes with transformers.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
import xxhash
from transformers import PreTrainedConfig, PreTrainedModel

from horizon.model.conversion import Route
from horizon.model.repository import Repository
from horizon.store.files import FileTensor, bytes_of, flat_slices

_SAMPLED_TENSORS = 512
_SAMPLED_ELEMENTS = 64
"""From the middle of each sampled tensor."""
_ARCHITECTURE_KEYS = ("num_attention_heads", "num_experts_per_tok", "hidden_act", "rms_norm_eps", "sliding_window")
"""Settings that change the mathematics but no shape. A whole config would differ between transformers versions."""


def fingerprint_of_files(config: PreTrainedConfig, repository: Repository) -> str:
    tensors, files = _by_name(repository.tensors()), repository.weights
    samples = {
        tensor.name: files[tensor.name].read(tensor.name, tensor.numel // 2, _SAMPLED_ELEMENTS).float()
        for tensor in _sampled(tensors)
    }
    return _digest(config, tensors, samples)


def fingerprint_of_model(config: PreTrainedConfig, routes: Sequence[Route], model: PreTrainedModel | None) -> str:
    """A config without a model has no values to sample: its weights are the run's own."""
    tensors = _by_name(tensor for route in routes for tensor in route.tensors)
    return _digest(config, tensors, {} if model is None else dict(_model_samples(model, routes, _sampled(tensors))))


def checksum_of_model(model: PreTrainedModel) -> str:
    """A hash of every weight, where a fingerprint only samples them. It is never stored."""
    checksum = xxhash.xxh3_64()
    for tensor in model.state_dict().values():
        for part in flat_slices(tensor):
            checksum.update(bytes_of(part.cpu().contiguous()))
    return checksum.hexdigest()


def _by_name(tensors: Iterable[FileTensor]) -> list[FileTensor]:
    return sorted(tensors, key=lambda tensor: tensor.name)


def _sampled(tensors: Sequence[FileTensor]) -> set[FileTensor]:
    stride = -(-len(tensors) // _SAMPLED_TENSORS)
    return set(tensors[:: stride or 1])


def _model_samples(
    model: PreTrainedModel, routes: Sequence[Route], sampled: set[FileTensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    state = model.state_dict()
    for route in routes:
        values = {name: state[name] for name in route.shapes}
        if route.conversion is not None:
            parts = route.conversion.to_file(values)
        else:
            parts = values.popitem()[1].reshape(-1).split([tensor.numel for tensor in route.tensors])
        for tensor, part in zip(route.tensors, parts, strict=True):
            if tensor in sampled:
                middle = part.reshape(-1)[tensor.numel // 2 :][:_SAMPLED_ELEMENTS]
                yield tensor.name, middle.to("cpu", torch.float32, copy=True)


def _digest(config: PreTrainedConfig, tensors: Sequence[FileTensor], samples: Mapping[str, torch.Tensor]) -> str:
    text = config.get_text_config().to_dict()
    rope = text.get("rope_parameters") or {}
    architecture = [config.model_type, rope.get("rope_theta"), rope.get("factor"), *map(text.get, _ARCHITECTURE_KEYS)]
    digest = xxhash.xxh3_128(json.dumps(architecture).encode())
    digest.update(json.dumps([[tensor.name, tensor.shape] for tensor in tensors]).encode())
    for name in sorted(samples):
        digest.update(samples[name].numpy().tobytes())
    return digest.hexdigest()
