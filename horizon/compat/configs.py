"""TRL's configs: dataclasses with its fields and defaults, so that argument parsers work on them."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers.training_args import ParallelMode

from horizon.config import TrainingArguments
from horizon.config.foreign import RENAMED
from horizon.config.schema import RecipeError, unknown_key
from horizon.config.translate import known_keys


@dataclass(init=False, repr=False)
class _Config(transformers.TrainingArguments):
    """What all have. Any other key of a recipe, such as `offload`, is taken too, and kept in `horizon_settings`."""

    logging_steps: float = 10
    bf16: bool | None = None
    torch_compile: bool | None = None
    model_init_kwargs: dict[str, Any] | str | None = None
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    dataset_num_proc: int | None = None
    max_length: int | None = 1024
    truncation_mode: str = "keep_start"
    padding_free: bool = False
    pad_to_multiple_of: int | None = None
    pad_token: str | None = None
    activation_offloading: bool = False

    def __init__(self, output_dir: str | None = None, **values: Any) -> None:
        known = known_keys(TrainingArguments.model_fields) | self._field_names()
        if unknown := [unknown_key(key, known) for key in values if key not in known]:
            raise RecipeError(*unknown)
        for each in dataclasses.fields(self):
            default = each.default if each.default_factory is dataclasses.MISSING else each.default_factory()
            setattr(self, each.name, default)
        # Older scripts have spellings such as max_seq_length, which must replace their field's default.
        renamed = {RENAMED[key]: value for key, value in values.items() if RENAMED.get(key) in self._field_names()}
        for key, value in (renamed | values | {"output_dir": output_dir}).items():
            setattr(self, key, value)
        self.__post_init__()

    def __post_init__(self) -> None:
        """Not the base class's, which would start accelerate, join its process group and look for DeepSpeed."""
        self.output_dir: str = vars(self)["output_dir"] or "trainer_output"
        self.distributed_state = None

    @property
    def horizon_settings(self) -> dict[str, Any]:
        """The attributes that are keys of a recipe, but no fields of this class."""
        keys = known_keys(TrainingArguments.model_fields) - self._field_names()
        return {key: value for key, value in vars(self).items() if key in keys}

    @property
    def process_index(self) -> int:
        return int(os.environ.get("RANK", 0))

    @property
    def local_process_index(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    @property
    def world_size(self) -> int:
        return int(os.environ.get("WORLD_SIZE", 1))

    @property
    def parallel_mode(self) -> ParallelMode:
        return ParallelMode.DISTRIBUTED if self.world_size > 1 else ParallelMode.NOT_PARALLEL

    @property
    def n_gpu(self) -> int:
        return int(torch.cuda.is_available() and not self.use_cpu)

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.local_process_index) if self.n_gpu else torch.device("cpu")

    @contextlib.contextmanager
    def main_process_first(self, local: bool = True, desc: str = "work") -> Iterator[None]:
        """The ranks meet only when the trainer is built, so each does this work at once."""
        yield

    def _field_names(self) -> set[str]:
        return {each.name for each in dataclasses.fields(self)}


@dataclass(init=False, repr=False)
class SFTConfig(_Config):
    """The settings of `SFTTrainer`."""

    learning_rate: float = 2e-5
    chat_template_path: str | None = None
    dataset_text_field: str = "text"
    dataset_kwargs: dict[str, Any] | str | None = None
    eos_token: str | None = None
    shuffle_dataset: bool = False
    packing: bool = False
    packing_strategy: str = "bfd"
    eval_packing: bool | None = None
    completion_only_loss: bool | None = None
    assistant_only_loss: bool = False
    loss_type: str = "nll"


@dataclass(init=False, repr=False)
class DPOConfig(_Config):
    """The settings of `DPOTrainer`."""

    learning_rate: float = 1e-6
    beta: float = 0.1
    loss_type: list[str] = field(default_factory=lambda: ["sigmoid"])
    loss_weights: list[float] | None = None
    label_smoothing: float = 0.0
    disable_dropout: bool = True
    precompute_ref_log_probs: bool = False
    precompute_ref_batch_size: int | None = None
    f_divergence_type: str = "reverse_kl"
    ld_alpha: float | None = None
    use_weighting: bool = False
    sync_ref_model: bool = False


@dataclass(init=False, repr=False)
class KTOConfig(_Config):
    """The settings of `KTOTrainer`."""

    learning_rate: float = 1e-6
    train_sampling_strategy: str = "sequential"
    beta: float = 0.1
    loss_type: str = "kto"
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    disable_dropout: bool = True
    precompute_ref_log_probs: bool = False
    precompute_ref_batch_size: int | None = None
    sync_ref_model: bool = False


@dataclass(init=False, repr=False)
class GRPOConfig(_Config):
    """The settings of `GRPOTrainer`. Those of TRL's that Horizon never acts on are taken too, but are no fields."""

    learning_rate: float = 1e-6
    max_length: int | None = None
    remove_unused_columns: bool = False
    shuffle_dataset: bool = True
    disable_dropout: bool = False
    num_generations: int = 8
    num_generations_eval: int | None = None
    max_completion_length: int = 512
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generation_kwargs: dict[str, Any] | str | None = None
    chat_template_kwargs: dict[str, Any] | str | None = None
    use_vllm: bool = False
    beta: float = 0.0
    num_iterations: int = 1
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    importance_sampling_level: str = "token"
    reward_weights: list[float] | None = None
    multi_objective_aggregation: str = "sum_then_normalize"
    scale_rewards: str = "group"
    loss_type: str = "dapo"
    mask_truncated_completions: bool = False
    sync_ref_model: bool = False
    top_entropy_quantile: float = 1.0
    entropy_coef: float = 0.0
    use_bias_correction_kl: bool = True
    log_completions: bool = False
    num_completions_to_print: int | None = None
