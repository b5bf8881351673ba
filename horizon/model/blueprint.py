"""All that is known of a run before any weight exists: where it computes, its units, and what they cost."""

import copy
import functools
import logging
from collections.abc import Collection

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from horizon.config import TrainingArguments
from horizon.config.arguments import disables_dropout, teacher_arguments
from horizon.config.versions import warn_if_untested
from horizon.errors import UsageError
from horizon.model import kernel_checks, traits
from horizon.model.adapters import Adapters, has_dropout, saved_modules
from horizon.model.costs import model_costs
from horizon.model.device import choose_device, may_fuse, uses_bf16
from horizon.model.fp8 import check_fp8
from horizon.model.freezing import freeze
from horizon.model.lora import Lora
from horizon.model.quantised_base import FindPackings, Packings
from horizon.model.skeleton import build_skeleton
from horizon.model.token_tables import has_new_tokens, table_tensors
from horizon.model.units import find_sites, plan_units
from horizon.store.layout import Layout, StateFormat, Unit
from horizon.store.packing import NF4

logger = logging.getLogger(__name__)


class Blueprint:
    """A model without weights: its skeleton, its device and precision, the layout of its store, and its costs."""

    def __init__(
        self,
        config: PreTrainedConfig,
        args: TrainingArguments,
        frozen: Collection[str] = (),
        *,
        other_gpu: bool = False,
        packings: FindPackings = lambda: None,
        teacher: PreTrainedConfig | None = None,
        teacher_packings: FindPackings = lambda: None,
    ) -> None:
        """With `other_gpu`, the run is only planned, for a GPU that need not be this machine's."""
        self.args, self._frozen, self.packings = args, frozen, packings
        self.config = _with_router_loss(config, args.router_aux_loss_coef)
        if disables_dropout(args):
            traits.turn_off_dropout(self.config)
        warn_if_untested(torch=torch.__version__, transformers=transformers.__version__)
        self.device = choose_device(args, check=not other_gpu)
        self.on_gpu = self.device.type == "cuda"
        self.bf16 = bool(args.bf16) if other_gpu else uses_bf16(self.device, args.bf16)
        self.fused = may_fuse(self.device, args.torch_compile)
        """Whether blocks may be compiled."""
        if args.fp8 and not other_gpu:
            check_fp8(self.device, self.bf16)
        new_tokens = bool(args.added_tokens) and has_new_tokens(config)
        self._lora = Lora(args, new_tokens=new_tokens) if args.use_peft else None
        self.skeleton = self.build_skeleton()
        if new_tokens and (fixed := [name for name, t in table_tensors(self.skeleton).items() if not t.requires_grad]):
            raise UsageError(
                f"added_tokens has new tokens, whose rows must train, but {fixed[0]} is frozen: unfreeze it"
            )
        if not (args.offload.master_weights or self.bf16):
            raise UsageError("offload.master_weights: false keeps the weights in bf16: set bf16: true, or remove it")
        state_format = StateFormat(args.optim == "adamw_8bit", args.offload.master_weights)
        self.layout = self._plan_units().with_state(state_format)
        if not self.layout.trainable:
            raise UsageError("Every parameter of the model is frozen, so there is nothing to train")
        self.adapters = Adapters(self.skeleton, self._lora.start) if self._lora else None
        if self._lora:
            self._lora.warn_of_overruled_keys(self.skeleton, self._build_plain)
            self._warn_of_another_precision()
        if args.stage == "grpo" and args.beta and not (self.adapters and self.adapters.base_is_original):
            self.layout.reference_bytes = self.layout.weight_bytes
        self.teacher: FrozenBlueprint | None = (
            None if teacher is None else self._build_teacher(teacher, teacher_packings)
        )
        if self.teacher:
            self.layout.reference_bytes = self.teacher.layout.weight_bytes
        self.costs = model_costs(self.skeleton)
        self.random = traits.is_random(self.config) or has_dropout(self.skeleton)
        """Whether a training pass draws random numbers."""
        self.needs_mask = traits.has_router_loss(self.config)
        """Whether padding would count towards the loss unless it is masked."""

    @functools.cached_property
    def trusted_kernels(self) -> frozenset[str]:
        """The kinds of Triton kernel that the model may use here. They are checked, unless an earlier run did that."""
        return kernel_checks.trusted_kernels(self.skeleton, self.device)

    @property
    def lacks_kernels(self) -> bool:
        """Whether this machine's GPU runs plain torch where a kernel would need less memory."""
        return self.on_gpu and not kernel_checks.needed_kernels(self.skeleton) <= self.trusted_kernels

    @property
    def text_units(self) -> list[Unit]:
        """The units that a pass over text visits, in order. The resident unit and any vision tower are left out."""
        tower = {block.name for block in self.costs.blocks if block.in_tower}
        return [unit for unit in self.layout.units[1:] if unit.name not in tower]

    def flops_per_token(self, row_tokens: float) -> float:
        """What MFU counts of a training step, with any teacher's forward."""
        teacher_flops = self.teacher.costs.forward_flops_per_token(row_tokens) if self.teacher else 0
        return self.costs.flops_per_token(row_tokens) + teacher_flops

    def build_skeleton(self) -> PreTrainedModel:
        model = self._build_plain()
        if self._lora:
            self._lora.apply(model)
        # As in peft, a saved module trains although the model that was passed in is frozen.
        freeze(model, () if self._lora else self._frozen, self.args)
        for module in model.modules() if disables_dropout(self.args) else ():
            # Some dropout modules have a rate that does not come from the config.
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        return model

    def _plan_units(self) -> Layout:
        """A frozen matrix stays in its release's form. If it has none, `load_in_4bit` gives it one."""
        blocks = [site for site in find_sites(self.skeleton) if site.kind == "block"]
        if all(weight.requires_grad for site in blocks for weight in site.module.parameters()):
            return plan_units(self.skeleton)
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        nf4 = NF4 if self.args.load_in_4bit else None
        forms = self.packings() or Packings({}, nf4, nf4)
        found = (pair for site in blocks for pair in forms.in_block(site.name, site.module))
        # A reference freezes the saved modules too, and must still begin as the very model that trains.
        saved = (
            {id(p) for part in saved_modules(self.skeleton).values() for p in part.parameters()} if self._lora else ()
        )
        packed = {id(weight): form for weight, form in found if weight.dtype == dtype and id(weight) not in saved}
        return plan_units(self.skeleton, packed)

    def _warn_of_another_precision(self) -> None:
        if self.layout.has_packed:
            return
        if self.args.load_in_4bit:
            logger.warning("load_in_4bit has no effect, since this model has no frozen layer that it applies to.")
        elif self.adapters and (start := self.adapters.start) and start.trained_in_4_bits:
            logger.warning(
                "The adapter %r was trained on a base in NF4, which this one is not. For the model that trained, "
                "set load_in_4bit: true, or pass --load-in-4bit.",
                start.name,
            )

    def _build_teacher(self, config: PreTrainedConfig, packings: FindPackings) -> "FrozenBlueprint":
        """It computes as the student does, whose device and compiler have been checked."""
        args = teacher_arguments(self.args).model_copy(update={"bf16": self.bf16})
        teacher = Blueprint(config, args, other_gpu=True, packings=packings)
        teacher.device, teacher.on_gpu, teacher.fused = self.device, self.on_gpu, self.fused
        return FrozenBlueprint(teacher)

    def _build_plain(self) -> PreTrainedModel:
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        with torch.random.fork_rng(devices=[]):
            return build_skeleton(self.config, dtype, trust_remote_code=self.args.trust_remote_code)


class FrozenBlueprint(Blueprint):
    """The same model with nothing to train, so that its store holds only the weights that the device reads."""

    def __init__(self, trained: Blueprint) -> None:
        vars(self).update(vars(trained))
        self.skeleton = self.build_skeleton()
        self.layout = self._plan_units()

    def build_skeleton(self) -> PreTrainedModel:
        return super().build_skeleton().requires_grad_(False)


def _with_router_loss(config: PreTrainedConfig, coefficient: float | None) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    text = config.get_text_config()
    if coefficient is not None and hasattr(text, "output_router_logits"):
        if coefficient and not hasattr(text, "router_aux_loss_coef"):
            raise UsageError(f"'{config.model_type}' has no router_aux_loss_coef to set: remove that key")
        text.output_router_logits, text.router_aux_loss_coef = bool(coefficient), coefficient
    return config
