"""Writes a recipe as YAML in Horizon's keys."""

import io
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import SafeRepresenter

from horizon.config.arguments import TrainingArguments
from horizon.config.foreign import LORA_KEYS
from horizon.config.recipe import Recipe
from horizon.config.schema import as_bool
from horizon.config.stages import idle_keys


class _Representer(SafeRepresenter):
    """Scalars that YAML 1.1 reads as YAML 1.2 does. It would take `2e-05` for text, and `no` for false."""

    def represent_float(self, data: Any) -> Any:
        mantissa, mark, exponent = repr(data).partition("e")
        text = f"{mantissa}{'' if '.' in mantissa else '.0'}{mark}{exponent}"
        return self.represent_scalar("tag:yaml.org,2002:float", text)

    def represent_str(self, data: Any) -> Any:
        quoted = isinstance(as_bool(data), bool) or not data.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", data, style='"' if quoted else None)

    def ignore_aliases(self, data: Any) -> bool:
        return True


_Representer.add_representer(float, _Representer.represent_float)
_Representer.add_representer(str, _Representer.represent_str)


def recipe_text(recipe: Recipe) -> str:
    """The keys that the recipe or its tool's defaults set, in the order of docs/recipe.md."""
    args, fields = recipe.args, type(recipe.args).model_fields
    changed = args.model_dump(exclude_defaults=True)
    settings = {
        key: changed.get(key, value)
        for key, value in args
        if key in args.model_fields_set and (key in changed or not (value is None or fields[key].default_factory))
    }
    settings |= recipe.command.model_dump(exclude_defaults=True)
    if recipe.chat_template:
        settings["chat_template"] = recipe.chat_template
    return yaml_text(settings)


def resolved_settings(args: TrainingArguments) -> dict[str, Any]:
    """Every key that applies, defaults included, so that it means the same to a release with other defaults."""
    fields = TrainingArguments.model_fields
    values = args.model_dump(include=set(fields), warnings=False)
    for key in ("datasets", "eval_datasets"):
        values[key] = [spec.model_dump(exclude_defaults=True) for spec in getattr(args, key)]
    values["offload"] = {key: _with_unit(key, value) for key, value in args.offload if value is not None}
    idle = set(idle_keys(args.stage))
    if not args.use_peft:
        idle.update(LORA_KEYS)
    elif args.adapter_name_or_path:  # The adapter's own config gives the unset ones.
        idle.update(set(LORA_KEYS) - args.model_fields_set)
    # A blank is left out, unless it turns a default off.
    blank = {key for key, value in values.items() if value in ([], {}) or value is fields[key].default is None}
    idle = {key for key in idle if values[key] == fields[key].default}
    derived = {f"{job}_steps" for job in ("eval", "save") if values[f"{job}s_per_epoch"]}
    return {key: value for key, value in values.items() if key not in idle | blank | derived}


def _with_unit(key: str, value: Any) -> Any:
    return f"{value >> 30}GiB" if key.endswith("_memory") and not value % 2**30 else value


def yaml_text(settings: dict[str, Any]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer, yaml.default_flow_style, yaml.width = _Representer, False, 2**30
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.indent(mapping=2, sequence=4, offset=2)
    text = io.StringIO()
    yaml.dump(settings, text)
    return text.getvalue()
