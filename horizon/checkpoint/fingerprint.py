"""A digest of a model's architecture, its tensors' names and shapes, and a sample of their values.

Checkpoints store it, so it must stay the same from release to release. It uses the tensors as files hold them, since
their form in memory changes with transformers.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence

import torch
import xxhash
from transformers import PreTrainedConfig, PreTrainedModel

from horizon.checkpoint.conversion import TensorMapping
from horizon.store.files import FileTensor, TensorReader, bytes_of, flat_slices

_SAMPLED_TENSORS = 512
_SAMPLED_ELEMENTS = 64
"""From the middle of each sampled tensor."""
_ARCHITECTURE_KEYS = ("num_attention_heads", "num_experts_per_tok", "hidden_act", "rms_norm_eps", "sliding_window")
"""Settings that change the mathematics but no shape. A whole config would differ between transformers versions."""


def fingerprint(
    config: PreTrainedConfig,
    mappings: Sequence[TensorMapping],
    files: Mapping[str, TensorReader],
    state: Mapping[str, torch.Tensor],
) -> str:
    """Values are sampled from the `files` or from a model's `state` dict. A source that is a config has neither."""
    tensors = sorted((tensor for mapping in mappings for tensor in mapping.tensors), key=lambda tensor: tensor.name)
    sampled = set(tensors[:: math.ceil(len(tensors) / _SAMPLED_TENSORS) or 1])
    text = config.get_text_config().to_dict()
    rope = text.get("rope_parameters") or {}
    architecture = [config.model_type, rope.get("rope_theta"), rope.get("factor"), *map(text.get, _ARCHITECTURE_KEYS)]
    digest = xxhash.xxh3_128(json.dumps(architecture).encode())
    digest.update(json.dumps([[tensor.name, tensor.shape] for tensor in tensors]).encode())
    samples = dict(_model_samples(state, mappings, sampled)) if state else {}
    for tensor in sampled if files else ():
        samples[tensor.name] = files[tensor.name].read(tensor.name, tensor.numel // 2, _SAMPLED_ELEMENTS).float()
    for name in sorted(samples):
        digest.update(samples[name].numpy().tobytes())
    return digest.hexdigest()


def checksum_of_model(model: PreTrainedModel) -> str:
    """A hash of every weight, where a fingerprint only samples them. It is never stored."""
    checksum = xxhash.xxh3_64()
    for tensor in model.state_dict().values():
        for part in flat_slices(tensor):
            checksum.update(bytes_of(part.cpu().contiguous()))
    return checksum.hexdigest()


def _model_samples(
    state: Mapping[str, torch.Tensor], mappings: Sequence[TensorMapping], sampled: set[FileTensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    for mapping in mappings:
        values = {name: state[name] for name in mapping.shapes}
        if mapping.conversion is not None:
            parts = mapping.conversion.to_file(values)
        else:
            parts = values.popitem()[1].reshape(-1).split([tensor.numel for tensor in mapping.tensors])
        for tensor, part in zip(mapping.tensors, parts, strict=True):
            if tensor in sampled:
                middle = part.reshape(-1)[tensor.numel // 2 :][:_SAMPLED_ELEMENTS]
                yield tensor.name, middle.to("cpu", torch.float32, copy=True)
