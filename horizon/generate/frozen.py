"""A model that is loaded only to generate."""

import logging
from collections.abc import Sequence

from horizon.checkpoint.source import Source
from horizon.config import TrainingArguments
from horizon.dp import Ranks
from horizon.errors import UsageError
from horizon.generate.generator import Generator
from horizon.generate.sampling import Reply, Sampling
from horizon.model.blueprint import Blueprint, FrozenBlueprint
from horizon.model.device import choose_device, uses_bf16
from horizon.plan import detect_hardware
from horizon.store import Store
from horizon.stream.model import StreamedModel

logger = logging.getLogger(__name__)


def frozen_blueprint(source: Source, args: TrainingArguments) -> Blueprint:
    """One whose weights have no fp32 masters beside them."""
    bf16 = uses_bf16(choose_device(args), args.bf16)
    offload = args.offload.model_copy(update={"master_weights": not bf16})
    args = args.model_copy(update={"bf16": bf16, "offload": offload})
    blueprint = Blueprint(source.config, args, packings=source.packings)
    return blueprint if blueprint.adapters else FrozenBlueprint(blueprint)


class FrozenModel:
    """A streamed model whose store holds the weights alone, with no room for gradients or optimizer state."""

    def __init__(self, source: Source, blueprint: Blueprint) -> None:
        """`blueprint` is from `frozen_blueprint`."""
        layout, hardware = blueprint.layout, detect_hardware(blueprint.device, blueprint.args.offload)
        if layout.weight_bytes > hardware.host_bytes:
            raise UsageError(
                f"The weights take {layout.weight_bytes / 2**30:.3g} GiB of host memory, and "
                f"{hardware.host_bytes / 2**30:.3g} GiB is free: free more of it, or choose a smaller model"
            )
        self._budget_bytes = hardware.device_bytes or hardware.host_bytes - layout.weight_bytes
        logger.info("Loading the weights into %.1f GiB of host memory.", layout.weight_bytes / 2**30)
        self.model = StreamedModel(
            blueprint, lambda: Store(layout, pinned=blueprint.on_gpu, gradients=False, state_elements=0)
        )
        self.generator = Generator(self.model, hardware, Ranks())
        try:
            self.model.load(source)
        except BaseException:
            self.close()
            raise

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling, seed: Sequence[int]) -> list[Reply]:
        return self.generator.generate(prompts, sampling, seed, self._budget_bytes)

    def close(self) -> None:
        self.model.close()
