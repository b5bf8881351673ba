"""The `offload` settings."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from horizon.config.schema import Bytes, Location, Settings, as_bool, parse_size
from horizon.errors import UsageError


def _off_auto_or_size(value: Any) -> Any:
    if value is None or as_bool(value) is False:
        return None
    try:
        return value if value == "auto" else parse_size(value)
    except ValueError:
        raise ValueError("expected auto, off, or a size such as 24GiB") from None


class Offload(Settings):
    """The `offload` settings: where the run keeps its tensors, and how much memory it may take."""

    gpu_memory: Bytes | None = Field(default=None, description="GPU budget, such as `24GiB`. Unset, what is free.")
    host_memory: Bytes | None = Field(default=None, description="Host budget, such as `120GiB`. Unset, what is free.")
    activations: Literal["auto", "keep", "attention", "recompute", "host", "disk"] = Field(
        default="auto",
        description="What waits for the backward pass: everything (`keep`), each block's input and attention output "
        "(`attention`), or its input alone, on the GPU (`recompute`), in host RAM (`host`) or at `disk_path` (`disk`). "
        "`auto` fits the budgets, and never takes the disk.",
    )
    master_weights: bool = Field(
        default=True, description="Keep fp32 master weights. If false, bf16 weights are rounded stochastically."
    )
    gpu_state: Annotated[Literal["auto"] | Bytes | None, BeforeValidator(_off_auto_or_size)] = Field(
        default=None,
        description="Let optimizer state stay on the GPU between steps, which speeds up small ones: as much as pays "
        "(`auto`), or at most this much, with its weights. After a GPU fault the run goes back to its last checkpoint.",
    )
    delivery: Literal["auto", "replicated", "sharded"] = Field(
        default="auto",
        description="With several ranks: each uploads all weights (`replicated`), or a part and gathers the rest.",
    )
    reduction: Literal["auto", "gpu", "host"] = Field(
        default="auto", description="With several ranks: where their gradients are summed."
    )
    disk_path: Location | None = Field(
        default=None, description="A folder on a fast disk, for the optimizer state that exceeds `host_memory`."
    )
    synchronous: bool = Field(default=False, description="Overlap nothing. Slower, with equal results; for debugging.")

    @model_validator(mode="after")
    def _check_disk(self) -> Self:
        if self.activations == "disk" and self.disk_path is None:
            raise UsageError("activations: disk needs a folder. Set offload.disk_path.")
        return self
