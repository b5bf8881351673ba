"""`trainer.model`, for scripts that expect a model where Horizon has a store."""

import copy
import os
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from horizon.errors import UsageError
from horizon.train.trainer import Trainer


class ModelView:
    """The parts of a model's interface that need no whole model in memory. Each reads the current weights."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._blueprint = trainer, trainer._setup.blueprint
        self.config = copy.deepcopy(trainer._setup.source.config)
        """A copy. Changing it changes neither the run nor its exports."""

    def save_pretrained(
        self, save_directory: str | os.PathLike, *, safe_serialization: bool = True, max_shard_size: Any = None
    ) -> None:
        """The options change nothing: the files are always safetensors, in Horizon's shards."""
        self._trainer._save_model(save_directory)

    def merge_and_unload(self) -> "ModelView":
        """As in peft, what is saved from now on is the merged model. The merging itself happens then."""
        if self._blueprint.adapters is None:
            raise UsageError("There is no adapter to merge: pass peft_config, or remove merge_and_unload()")
        self._trainer.args.lora_merge = True
        return self

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Copies in fp32, one at a time."""
        loaded = self._trainer._load_on_all_ranks()
        for name, entry in self._blueprint.layout.entries.items():
            yield name, loaded.store.master(name).requires_grad_(entry.spec.trainable)

    def parameters(self) -> Iterator[Tensor]:
        return (parameter for _, parameter in self.named_parameters())

    def num_parameters(self, only_trainable: bool = False) -> int:
        return self._blueprint.skeleton.num_parameters(only_trainable)

    def get_nb_trainable_parameters(self) -> tuple[int, int]:
        return self.num_parameters(only_trainable=True), self.num_parameters()

    def print_trainable_parameters(self) -> None:
        trainable, total = self.get_nb_trainable_parameters()
        print(f"Training {trainable:,} of {total:,} parameters ({trainable / total:.2%}).")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"trainer.model has no {name}, as Horizon keeps no whole model in memory: call trainer.save_model() and "
            "load that folder"
        )
