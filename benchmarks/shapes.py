"""The shapes of well-known models, to be filled with random weights."""

from copy import deepcopy
from typing import Any

_KEYS = (
    "model_type",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
    "tie_word_embeddings",
)
SHAPES: dict[str, tuple[Any, ...]] = {
    "qwen3-4b": ("qwen3", 2560, 9728, 36, 32, 8, 151936, True),
    "qwen2.5-7b": ("qwen2", 3584, 18944, 28, 28, 4, 152064, False),
    "qwen3-8b": ("qwen3", 4096, 12288, 36, 32, 8, 151936, False),
    "qwen3-14b": ("qwen3", 5120, 17408, 40, 40, 8, 151936, False),
    "qwen3-32b": ("qwen3", 5120, 25600, 64, 64, 8, 151936, False),
    "qwen2.5-72b": ("qwen2", 8192, 29568, 80, 64, 8, 152064, False),
    "olmoe-7b": ("olmoe", 2048, 1024, 16, 16, 16, 50304, False),
    "qwen3.5-4b": ("qwen3_5_text", 2560, 9216, 32, 16, 4, 248320, True),
    "qwen3-30b-a3b": ("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, False),
    "gpt-oss-20b": ("gpt_oss", 2880, 2880, 24, 64, 8, 201088, False),
    "gemma3-4b": ("gemma3_text", 2560, 10240, 34, 8, 4, 262208, True),
    "gemma4": ("gemma4_text", 2304, 9216, 30, 8, 4, 262144, True),
    "tiny": ("qwen3", 128, 384, 2, 2, 1, 512, True),
}
_HEAD_DIM = 128
_BY_MODEL_TYPE: dict[str, dict[str, Any]] = {
    "olmoe": {"num_experts": 64, "num_experts_per_tok": 8, "output_router_logits": False},
    "qwen3_5_text": {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 32},
    "qwen3_moe": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "gpt_oss": {"head_dim": 64, "num_local_experts": 32, "num_experts_per_tok": 4},
    "gemma3_text": {"head_dim": 256, "sliding_window": 1024},
    "gemma4_text": {"head_dim": 256, "vocab_size_per_layer_input": 262144},
}


def model_config(name: str, layers: int | None = None, hidden: int | None = None) -> Any:
    """A bf16 config. With `hidden`, the MLP and the number of heads grow or shrink in proportion."""
    # Imported here, so that a process that only lists the names does not wait for torch.
    from transformers import AutoConfig

    shape = dict(zip(_KEYS, SHAPES[name], strict=True))
    if layers is not None:
        shape["num_hidden_layers"] = layers
    if hidden is not None:
        scale = hidden / shape["hidden_size"]
        group = shape["num_attention_heads"] // shape["num_key_value_heads"]
        shape["hidden_size"] = hidden
        shape["intermediate_size"] = max(1, round(shape["intermediate_size"] * scale / 128)) * 128
        shape["num_key_value_heads"] = max(1, round(shape["num_key_value_heads"] * scale))
        shape["num_attention_heads"] = group * shape["num_key_value_heads"]
    special = {"head_dim": _HEAD_DIM} | _BY_MODEL_TYPE.get(shape["model_type"], {})
    return AutoConfig.for_model(**shape, **special, dtype="bfloat16", use_cache=False)


def first_layer_only(config: Any) -> Any:
    shallow = deepcopy(config)
    shallow.num_hidden_layers = 1
    if getattr(config, "layer_types", None):
        shallow.layer_types = config.layer_types[:1]
    return shallow


def random_model(config: Any, device: Any, attention: str = "sdpa") -> Any:
    """In bf16, drawn on `device`, and the same at every call."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(deepcopy(config), dtype=torch.bfloat16, attn_implementation=attention)


def count_parameters(config: Any, *, blocks_only: bool = False) -> tuple[int, int]:
    """All parameters, and those that a token is multiplied by: no lookup table, no idle expert."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    head = model.get_output_embeddings().weight
    if blocks_only:
        model = model.get_decoder().layers
    total = sum(parameter.numel() for parameter in model.parameters())
    tables = (module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding))
    idle = sum(table.numel() for table in tables if table is not head)
    if experts := sum(parameter.numel() for name, parameter in model.named_parameters() if ".experts." in name):
        count = getattr(config, "num_local_experts", None) or config.num_experts
        idle += experts // count * (count - config.num_experts_per_tok)
    return total, total - idle


def operations_per_token(config: Any, active_parameters: int, row_length: float) -> float:
    """What MFU counts: one forward and one backward pass, causal attention, and no recomputation."""
    operations: float = 6 * active_parameters
    for index, kind in enumerate(getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers):
        layer = config.per_layer_config[index]
        reach = {"linear_attention": 0, "sliding_attention": getattr(layer, "sliding_window", 0)}.get(kind, row_length)
        reach = min(reach, row_length)
        mean_keys = reach * (1 - reach / (2 * row_length))
        operations += 12 * layer.num_attention_heads * layer.head_dim * mean_keys
    return operations
