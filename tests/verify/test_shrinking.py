import pytest
import torch
from transformers import AutoConfig

from horizon.config import TrainingArguments
from horizon.model.skeleton import auto_class
from horizon.verify.compare import verify
from horizon.verify.shrinking import shrink


def shrunk(model_type, **changes):
    return shrink(AutoConfig.for_model(model_type, **changes))


def outline(config):
    """The tensors' names without their layer numbers, and the number of parameters."""
    with torch.device("meta"):
        model = auto_class(config).from_config(config)
    names = {tuple(part for part in name.split(".") if not part.isdigit()) for name, _ in model.named_parameters()}
    return names, model.num_parameters()


@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v3", "jamba", "qwen3_vl", "zamba2", "llava"])
def test_a_full_size_model_becomes_tiny_and_keeps_every_kind_of_tensor(model_type):
    config = AutoConfig.for_model(model_type)
    before = config.to_dict()
    tiny = shrink(config)
    assert config.to_dict() == before
    (names, count), (real_names, real_count) = outline(tiny), outline(config)
    assert names == real_names
    assert count < 10**7 and real_count > 10**9


def test_a_model_of_120_billion_parameters_is_checked():
    assert verify(AutoConfig.for_model("gpt_oss"), TrainingArguments(), flat=True, images=False).ok


def test_windows_caps_and_grouped_heads_still_have_an_effect():
    tiny = shrunk("gemma2")
    assert set(tiny.layer_types) == {"sliding_attention", "full_attention"} and tiny.sliding_window < 8
    assert tiny.final_logit_softcapping == tiny.attn_logit_softcapping == 1.0
    assert tiny.num_attention_heads > tiny.num_key_value_heads and tiny.tie_word_embeddings


def test_a_kind_of_layer_that_comes_late_is_kept():
    tiny = shrunk("qwen2", use_sliding_window=True, max_window_layers=10)
    assert set(tiny.layer_types) == {"sliding_attention", "full_attention"} and tiny.num_hidden_layers < 32


def test_shared_keys_and_wider_heads_are_kept():
    tiny = shrunk("gemma4_text", num_kv_shared_layers=12)
    assert set(tiny.layer_types[-tiny.num_kv_shared_layers :]) == {"sliding_attention", "full_attention"}
    assert len({layer.head_dim for layer in tiny.per_layer_config}) == 2


def test_multipliers_and_the_router_loss_are_kept():
    tiny = shrunk("granitemoe", logits_scaling=6.0, output_router_logits=True, router_aux_loss_coef=0.3)
    assert (tiny.logits_scaling, tiny.output_router_logits, tiny.router_aux_loss_coef) == (6.0, True, 0.3)
    assert tiny.num_local_experts > tiny.num_experts_per_tok > 1


def test_a_rope_that_rescales_keeps_its_type():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
    config = AutoConfig.for_model("phi3", rope_parameters=rope, max_position_embeddings=131072)
    assert shrink(config).rope_parameters["rope_type"] == "longrope"
    assert verify(config, TrainingArguments(), flat=True, images=False).ok
