"""The `args` that a trainer was given, in whichever form."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from horizon.config import TrainingArguments
from horizon.config.arguments import hub_settings
from horizon.config.dataclass_arguments import read_dataclass


class GivenArguments:
    """Horizon's own `TrainingArguments`, or the translation of a script's dataclass, which follows its changes."""

    def __init__(
        self, given: Any, model: Any, defaults: Mapping[str, Any], overrides: Mapping[str, Any] | None = None
    ) -> None:
        """`defaults` are for the keys that a dataclass has no field for. With `overrides`, `args` is a copy."""
        self._bf16_model = isinstance(model, PreTrainedModel) and model.dtype == torch.bfloat16
        self._defaults, self._overrides = defaults, dict(overrides or {})
        self._dataclass = None if isinstance(given, TrainingArguments) else given
        if self._dataclass is not None:
            self.args = self._translate()
        else:
            changes = {key: value for key, value in self._overrides.items() if value != getattr(given, key)}
            self.args = given.model_copy() if changes else given
            for key, value in changes.items():
                setattr(self.args, key, value)
        self._translated = self.args.model_dump()

    @property
    def pushes_on_save(self) -> bool:
        return bool(self._dataclass and self._dataclass.push_to_hub)

    def carry_changes(self, args: TrainingArguments) -> None:
        """transformers' trainer keeps the script's very object, so a script may go on changing that."""
        if self._dataclass is None or self._state == vars(self._dataclass):
            return
        now = self._translate()
        before, self._translated = self._translated, now.model_dump()
        args.__dict__.update({key: value for key, value in now if self._translated[key] != before[key]})
        hub_settings(args).update(hub_settings(now))

    def _translate(self) -> TrainingArguments:
        values = read_dataclass(self._dataclass, bf16_model=self._bf16_model)
        args = TrainingArguments(**{**self._defaults, **values, **self._overrides})
        self._state = dict(vars(self._dataclass))
        return args
