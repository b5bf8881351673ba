"""A run's LoRA settings, and how they change the skeleton.

Note [Names under an adapter]
peft moves an adapted module to `base_layer`. Its tensors keep their old names in the skeleton's state dict, and so
in the store, where loading and exporting find them as if there were no adapter.

Note [Saved modules]
peft trains a copy of each of `modules_to_save`. Here the module itself trains, since nothing needs the original. A
copy is no longer tied, so saving the embedding or the head of a tied model gives the head a weight of its own. The
two stay tied if an adapter has `ensure_weight_tying`, or if they train only for the sake of new tokens.
"""

import copy
import logging
import warnings
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from horizon.config import TrainingArguments
from horizon.config.arguments import lora_target_pattern
from horizon.errors import UsageError, first_paragraph
from horizon.model.adapted_weights import ADAPTER, adapts_weight, take_over_forward
from horizon.model.adapters import FACTORS, adapted_layers, adapted_name, is_adapted, is_named, saved_modules
from horizon.model.saved_adapter import starting_adapter
from horizon.model.token_tables import token_tables

logger = logging.getLogger(__name__)

PEFT_KEYS = {
    "lora_r": "r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "use_rslora": "use_rslora",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
}
"""For each of Horizon's keys, its name in a `LoraConfig`."""
_FUSED_NAMES = {
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), "gate_up_proj"),
    **dict.fromkeys(("down_proj", "w2"), "down_proj"),
    "gate": "gate.weight",
}
"""What peft adapts, in some models, for the names that experts and routers had while they were linear modules."""


class Lora:
    """The settings that TRL would give peft, or those of the adapter that the run goes on from."""

    def __init__(self, args: TrainingArguments, *, new_tokens: bool) -> None:
        self._args, self._new_tokens = args, new_tokens
        self.start = starting_adapter(args)
        self._asked = {name: getattr(args, key) for key, name in PEFT_KEYS.items()}
        self._asked |= {name: self._asked[name] or None for name in ("target_parameters", "modules_to_save")}
        # peft takes "all-linear" only as a string, and any other string as a regular expression.
        if pattern := "all-linear" if args.lora_target_modules == ["all-linear"] else lora_target_pattern(args):
            self._asked["target_modules"] = pattern
        self._settings = self.start.settings if self.start else self._asked

    def apply(self, model: PreTrainedModel) -> None:
        """Freeze the skeleton, adapt its layers, and unfreeze the modules that train whole."""
        tables = token_tables(model)
        try:
            config = _inject(model, self._settings)
        except (ValueError, TypeError) as error:
            raise self._refusal_by_peft(model, error) from error
        layers = adapted_layers(model)
        for name, layer in layers.items():
            self._check_layer(name, layer, tables.values())
            for factor in FACTORS:
                getattr(layer, factor).to(_weight_of(layer).dtype)
            if not name.endswith(".base_layer"):
                _keep_names(layer)
                if adapts_weight(layer):
                    take_over_forward(layer)
        if not self.start:
            _check_spelling(self._asked, model)
        self._settle_tables(model, tables, config)
        for name, module in saved_modules(model).items():
            if any(map(is_adapted, module.modules())):
                raise UsageError(f"{name} would be both adapted and trained whole: {self._fix('name it only once')}")
            for parameter in module.parameters():
                parameter.requires_grad_(parameter.is_floating_point())

    def warn_of_overruled_keys(self, adapted: PreTrainedModel, build_plain: Callable[[], PreTrainedModel]) -> None:
        """Recipes that were converted from other tools state those tools' defaults, so this is no refusal."""
        if not self.start:
            return
        config, given = adapted.peft_config[ADAPTER], self._args.model_fields_set & PEFT_KEYS.keys()
        differing = {
            key for key in given if _plain(self._asked[PEFT_KEYS[key]]) != _plain(getattr(config, PEFT_KEYS[key]))
        }
        # Names can be written in many ways, so what they match decides.
        saved = saved_modules(adapted)
        names = self._args.lora_modules_to_save
        if names and all(any(is_named(name, [wanted]) for name in saved) for wanted in names):
            extra = {name for name in saved if not is_named(name, names)}
            differing -= {"lora_modules_to_save"} if extra <= token_tables(adapted).keys() else set()
        if targets := differing & {"lora_target_modules", "lora_target_parameters"}:
            settings = self._settings | {PEFT_KEYS[key]: self._asked[PEFT_KEYS[key]] for key in targets}
            differing -= targets if _matches(build_plain(), settings) == adapted_layers(adapted).keys() else set()
        for key in sorted(differing):
            logger.warning(
                "%s is %s, but the adapter has %s, which is used. To change it, merge the adapter and start a new one.",
                *(key, getattr(self._args, key), str(_plain(getattr(config, PEFT_KEYS[key])))[:200]),
            )

    def _settle_tables(self, model: PreTrainedModel, tables: dict[str, nn.Module], config: Any) -> None:
        """Add the tables that must train to `modules_to_save`, and untie the head. See Note [Saved modules]."""
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        inside = {part for module in saved_modules(model).values() for part in module.modules()}
        pair = [name for name, table in tables.items() if table in (head, embedding)]
        trained, wanted = head in inside or embedding in inside, list(tables) if self._new_tokens else []
        tied = head.weight is embedding.weight
        if tied and not self._stays_tied([f"{name}.weight" for name in pair], trained):
            if len(model.get_expanded_tied_weights_keys(all_submodels=True)) > 1:
                raise UsageError(
                    f"'{model.config.model_type}' ties more than its head, so that cannot have a weight of its own: "
                    f"{self._fix('remove the embedding and the head from lora_modules_to_save')}"
                )
            head.weight, tied = nn.Parameter(torch.empty_like(head.weight), requires_grad=False), False
        wanted += pair if tied and trained else []
        if more := [name for name in dict.fromkeys(wanted) if tables[name] not in inside]:
            config.modules_to_save = [*(config.modules_to_save or ()), *more]
        # peft's tied head has no bias. Two equal copies compute the same.
        config.ensure_weight_tying = tied and bool(wanted) and head.bias is None

    def _stays_tied(self, names: list[str], trained: bool) -> bool:
        if self.start and self.start.shapes.keys() >= set(names):
            may_be = not trained or self._settings.get("ensure_weight_tying", False)
            return may_be and self.start.same_values(*names)
        return not trained

    def _check_layer(self, name: str, layer: Any, tables: Collection[nn.Module]) -> None:
        import peft

        base = layer.get_base_layer()
        if base in tables or not (type(layer) is peft.tuners.lora.Linear or adapts_weight(layer)):
            fix = "set lora_target_modules to names such as [q_proj, v_proj], and list others in lora_modules_to_save"
            raise UsageError(
                f"Horizon adapts linear projections and experts, but not the head, embeddings or convolutions such as "
                f"{name}: {self._fix(fix)}"
            )
        if isinstance(base, nn.Linear) and "Router" in type(base).__name__:  # peft takes its result for a projection's.
            fix = "set lora_target_modules to names such as [q_proj, v_proj]"
            raise UsageError(f"peft cannot adapt the router {name}: {self._fix(fix)}")
        has_parts = any(True for child in base.children() for _ in child.parameters())
        if adapts_weight(layer) and (has_parts or isinstance(base, nn.Linear | nn.Embedding | nn.Conv1d)):
            fix = "remove it from lora_target_parameters. Linear projections go in lora_target_modules"
            raise UsageError(f"{adapted_name(name, layer)} is not a weight of experts or a router: {self._fix(fix)}")

    def _refusal_by_peft(self, model: PreTrainedModel, error: Exception) -> UsageError:
        cause = first_paragraph(error).split(". ")[0][:200].rstrip(".")
        if "lora_dropout" in cause:
            return UsageError(
                f"LoRA on the experts of '{model.config.model_type}' cannot have dropout: "
                + self._fix("set lora_dropout: 0, or set lora_target_modules to [q_proj, k_proj, v_proj, o_proj]")
            )
        fix = "set lora_target_modules to names of its projections, such as [q_proj, v_proj]"
        fix += ", or to all-linear" * (self._args.lora_target_modules != ["all-linear"])
        if self._args.lora_target_parameters or self._args.lora_modules_to_save:
            fix = "check lora_target_modules, lora_target_parameters and lora_modules_to_save"
        if self.start:
            fix = f"check that {self.start.name!r} is an adapter of this model"
        return UsageError(f"peft cannot adapt '{model.config.model_type}' ({cause}): {fix}")

    def _fix(self, of_keys: str) -> str:
        return f"merge {self.start.name!r} with peft, and use the merged model" if self.start else of_keys


def _inject(model: PreTrainedModel, settings: dict[str, Any]) -> Any:
    """Gives the `LoraConfig`, in which peft has resolved the targets."""
    import peft  # Importing it takes a second, which runs without LoRA are spared.

    # peft warns when it sets fan_in_fan_out for GPT-2.
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        config = peft.LoraConfig(task_type="CAUSAL_LM", **copy.deepcopy(settings) | {"ensure_weight_tying": False})
        peft.inject_adapter_in_model(config, model, ADAPTER, low_cpu_mem_usage=True)
    # See Note [Saved modules]. peft had to be told of them, since it adapts nothing inside one.
    originals = set()
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if isinstance(child, peft.utils.ModulesToSaveWrapper):
                setattr(parent, name, child.original_module)
                originals.add(child.original_module)
    # Older releases take any ending of a name, so that `norm` also saves `input_layernorm`.
    config, saved = model.peft_config[ADAPTER], saved_modules(model)
    if more := [name for name, module in model.named_modules() if module in originals and name not in saved]:
        config.modules_to_save = [*config.modules_to_save, *more]
    return config


def _matches(model: PreTrainedModel, settings: dict[str, Any]) -> set[str]:
    try:
        _inject(model, settings)
    except (ValueError, TypeError):
        return set()
    return set(adapted_layers(model))


def _plain(value: Any) -> Any:
    return (sorted(value) or None) if isinstance(value, list | set) else value


def _weight_of(layer: Any) -> Tensor:
    return layer.get_param() if adapts_weight(layer) else layer.base_layer.weight


def _keep_names(layer: Any) -> None:
    """See Note [Names under an adapter]."""
    base = layer.get_base_layer()
    path = next(name for name, module in layer.named_modules() if module is base)
    keys = list(base.state_dict())

    def rename(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
        for key in keys:
            state[prefix + key] = state.pop(f"{prefix}{path}.{key}")

    layer.register_state_dict_post_hook(rename)


def _check_spelling(asked: dict[str, Any], model: PreTrainedModel) -> None:
    """peft fails only if no name at all matches, so a misspelt one would go unnoticed."""
    layers, saved = adapted_layers(model), saved_modules(model)
    weights = [adapted_name(name, layer) for name, layer in layers.items() if adapts_weight(layer)]
    inside = [f"{name}.{part}".rstrip(".") for name, module in saved.items() for part, _ in module.named_modules()]

    def found(target: str, names: Collection[str]) -> bool:
        return any(is_named(name, [target]) for name in names)

    for target in asked["target_modules"] if isinstance(asked["target_modules"], list) else ():
        fused = _FUSED_NAMES.get(target.rpartition(".")[2])
        if not (found(target, [*layers, *inside]) or (fused and found(fused, weights))):
            raise UsageError(f"lora_target_modules names {target!r}, which is no projection of this model: remove it")
    for target in asked["target_parameters"] or ():
        if not found(target, weights):
            stacked = [name for name, tensor in model.state_dict().items() if tensor.ndim == 3 and "expert" in name]
            fix = f"its experts have names such as {stacked[0]}" if stacked else "it has no fused experts, so remove it"
            raise UsageError(f"lora_target_parameters names {target!r}, which is no weight of this model: {fix}")
    for target in asked["modules_to_save"] or ():
        if not found(target, saved):
            raise UsageError(
                f"lora_modules_to_save names {target!r}, which is no module of this model: "
                f"its embedding and head are {' and '.join(token_tables(model))}"
            )
