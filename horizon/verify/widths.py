"""Making every size in a configuration tiny, by the role that its name gives it. The layers stay as they are."""

import itertools
import re
from collections.abc import Callable
from typing import Any

from transformers import PreTrainedConfig

ConfigDict = dict[str, Any]

VOCABULARY = 256
TEXT_TOKENS = range(3, 200)
"""Special tokens are moved out of this range."""
IMAGE_SIDE_PATCHES = 4

_HEADS = 4
_HIDDEN_KEYS = ("hidden_size", "d_model", "n_embd", "embed_dim", "emb_dim")
_HEADS_KEYS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads")
_POSITIONS = 128
_POSITIONS_KEYS = ("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", "context_length")
_TOKEN = re.compile(r"token_(id|ids|index)$|^im_\w+_id$")
_LIMITS = {
    # Whatever a model does only to long rows must happen to the short rows of a check.
    r".*window(_size|_length|_len)?|local_attention|attention_chunk_size|floor_scale": 6,
    r"(mamba_)?chunk_size|block_size|index_topk|rel_extent": 8,
    r"original_max_position_embeddings": 16,
    r".*(softcap|soft_cap).*|swiglu_limit": 1,
    r"(.*_)?(state_size|d_state|rank)|(.*_)?multiple_of": 16,
    r"(num|n|moe_num)_(local_|routed_)?experts|zero_expert_num": 8,
    r"num_experts_per_tok(en)?|top_k_experts|moe_(k|top_?k)": 2,
    r"(mamba_)?(n|o|num_expert)_?groups?|index_(topk_blocks|block_size|kpool)": 2,
    # With few heads an indexer's scores tie, and which key wins then depends on the padding.
    r"index_n_heads": 32,
    r"topk_group": 1,
    r"mm_tokens_per_image": 4,
    r".*vocab.*|codebook_size|num_embeddings": VOCABULARY,
}
_WIDTH = re.compile(
    r"(hidden|intermediate|embed|embedding|ffn|feed_forward|input|output|proj)_(size|dim)|hidden_dim|_channels?$"
    r"|^(d_model|n_embd|n_inner|d_inner|dff|dim_ff|dim|lru_width|mamba_d_ssm)$|(emb|mlp|expert|projection|codebook)_dim$"
)
_HEAD_DIM = re.compile(r"head_?(dim|size)$|d_head$|dim_head$|^kv_channels$")


def narrow(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of the configuration with tiny widths, vocabulary and windows."""
    settings = config.to_dict()
    text = settings.get("text_config") or settings
    if "spatial_merge_size" in (settings.get("vision_config") or {}):
        for rope in _ropes(text):
            rope.setdefault("mrope_section", [1, 1, 1])  # The model's own default suits only its real heads.
    moved_tokens: dict[int, int] = {}

    def move_token(token: int) -> int:
        if token < TEXT_TOKENS.start:
            return token
        return moved_tokens.setdefault(token, TEXT_TOKENS.stop + len(moved_tokens))

    return rebuild(config, _narrow(settings, {}, _head_dim(text), move_token))


def rebuild(config: PreTrainedConfig, settings: ConfigDict) -> PreTrainedConfig:
    """A configuration of the same class from `settings`. Its constructor derives the dependent settings again."""
    for name in config.sub_configs:
        # Some sub-configurations put these two in to_dict(), but reject them in from_dict().
        for key in ("_name_or_path", "output_attentions"):
            (settings.get(name) or {}).pop(key, None)
    return type(config).from_dict(settings)


def _ropes(text: ConfigDict) -> list[ConfigDict]:
    """The rotary settings: one dict for the model, or one for each type of layer."""
    rope = text.get("rope_parameters") or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]


def _head_dim(text: ConfigDict) -> int:
    """The least size whose rotated part is whole pairs, and equally many for each of an image's three axes."""
    channels = 6 if any("mrope_section" in rope for rope in _ropes(text)) else 2
    fractions = [rope.get("partial_rotary_factor") or 1 for rope in _ropes(text)]
    return next((size for size in range(16, 65, 8) if all(int(size * f) % channels == 0 for f in fractions)), 16)


def _narrow(settings: ConfigDict, outer: ConfigDict, head_dim: int, move_token: Callable[[int], int]) -> ConfigDict:
    """`outer` holds the settings of the enclosing configurations, which rope and per-layer settings refer to."""
    scope = settings if "model_type" in settings else settings | outer
    result: ConfigDict = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            result[key] = _narrow(value, scope, head_dim, move_token)
        elif isinstance(value, list | tuple):
            result[key] = [_resize(str(key), each, scope, head_dim, move_token) for each in value]
        else:
            result[key] = _resize(str(key), value, scope, head_dim, move_token)
    _fit_state_space(settings, result, head_dim)
    _fit_rope(result, head_dim)
    _fit_images(settings, result)
    return result


def _resize(key: str, value: Any, scope: ConfigDict, head_dim: int, move_token: Callable[[int], int]) -> Any:
    if type(value) not in (int, float) or value <= 0:
        return value
    if _TOKEN.search(key):
        return move_token(value)
    if key.endswith("vocab_size"):
        return value if key.endswith("type_vocab_size") else VOCABULARY
    if key in _POSITIONS_KEYS:
        return _POSITIONS
    for pattern, limit in _LIMITS.items():
        if re.fullmatch(pattern, key):
            return min(value, type(value)(limit))
    if isinstance(value, float):
        return value
    if re.search(r"heads(_per_layer)?$|^n_head$|^num_query_groups$", key):
        return _head_count(key, value, scope)
    if key == "rotary_dim":
        return head_dim // 2
    if _HEAD_DIM.search(key):
        return _head_size(key, value, scope, head_dim)
    if key == "query_pre_attn_scalar":
        return head_dim
    if _WIDTH.search(key) and value >= 8:
        return _width(key, value, scope, _HEADS * head_dim)
    return value


def _head_count(key: str, count: int, scope: ConfigDict) -> int:
    """Four heads, or at most two where the real model has fewer key-value heads than query heads."""
    partner = key.replace("key_value", "attention").replace("key_heads", "value_heads")
    queries = _first(scope, _HEADS_KEYS if partner == key else (partner, *_HEADS_KEYS))
    shared = re.search(r"key_value|kv|key_heads|query_groups", key) and count < (queries or 0)
    return min(count, 2) if shared else _HEADS


def _head_size(key: str, size: int, scope: ConfigDict, head_dim: int) -> int:
    parts = [scope.get("qk_rope_head_dim") or 0, scope.get("qk_nope_head_dim") or 0]
    if key in ("head_dim", "qk_head_dim") and all(parts) and size == sum(parts):
        return 2 * head_dim
    # Some layers have wider heads than the rest, and some have values narrower than their keys.
    usual = scope.get("head_dim") or size
    if key in ("head_dim", "global_head_dim") and size > usual:
        return 2 * head_dim
    return head_dim // 2 if key == "v_head_dim" and size < usual else head_dim


def _width(key: str, width: int, scope: ConfigDict, hidden: int) -> int:
    """The tiny hidden size, or a small multiple of it. Equal widths stay equal, also in a vision tower."""
    real_hidden = _first(scope, _HIDDEN_KEYS) or width
    if key in ("word_embed_proj_dim", "embedding_size") and width != real_hidden:
        return hidden // 2  # The model then projects between the two.
    multiple, rest = divmod(width, real_hidden)
    exact = not rest and multiple <= 8 and not re.match(r"out_|text_|projection_dim", key)
    return hidden * multiple if exact else hidden


def _fit_state_space(real: ConfigDict, tiny: ConfigDict, head_dim: int) -> None:
    """Set a state-space layer's number of heads so that they fill its inner width."""
    expansion = _first(real, ("mamba_expand", "expand"))
    if expansion and (hidden := _first(tiny, _HIDDEN_KEYS)):
        inner = tiny.get("mamba_d_ssm") or int(expansion * hidden)
        for key in real.keys() & {"mamba_n_heads", "n_mamba_heads", "mamba_num_heads", "num_heads"}:
            tiny[key] = inner // head_dim


def _fit_rope(tiny: ConfigDict, head_dim: int) -> None:
    """Resize the lists that have an entry, or a count, for each pair of rotated channels."""
    pairs = int(head_dim * (tiny.get("partial_rotary_factor") or 1)) // 2
    for key in tiny.keys() & {"short_factor", "long_factor"}:
        tiny[key] = list(itertools.islice(itertools.cycle(tiny[key]), pairs))
    for key in tiny.keys() & {"mrope_section", "xdrope_section"}:
        each, rest = divmod(pairs, len(tiny[key]))
        tiny[key] = [each + rest] + [each] * (len(tiny[key]) - 1)


def _fit_images(real: ConfigDict, tiny: ConfigDict) -> None:
    if real.get("image_grid_pinpoints"):
        tiny["image_grid_pinpoints"] = [[tiny["vision_config"]["image_size"]] * 2]
    if not (patch := real.get("patch_size")):
        return
    if real.get("image_size"):
        side = IMAGE_SIDE_PATCHES * (patch if isinstance(patch, int) else patch[0])
        tiny["image_size"] = side if isinstance(real["image_size"], int) else [side, side]
    if real.get("window_size") and real.get("spatial_merge_size"):
        tiny["window_size"] = patch * real["spatial_merge_size"]  # In pixels.


def _first(settings: ConfigDict, keys: tuple[str, ...]) -> Any:
    return next((settings[key] for key in keys if isinstance(settings.get(key), int | float)), None)
