"""Writes docs/recipe.md from the declared settings. Usage: .venv/bin/python scripts/recipe_reference.py"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from horizon.config import DatasetSpec, Offload, TrainingArguments, foreign, recipe
from horizon.config.arguments import CommandSettings
from horizon.config.schedules import SCHEDULE_ARGUMENTS
from horizon.config.stages import STAGES
from horizon.config.tools import TOOLS, sampling, shared
from horizon.config.tools import axolotl_datasets as entries
from horizon.config.tools.axolotl_prompts import PROMPT_TYPES
from horizon.config.translation import Tool

# Each section runs from its key to the next section's, in the order of declaration.
SECTIONS = {
    "model_name_or_path": "Model",
    "datasets": "Data",
    "beta": "Preference tuning, with `stage: dpo`",
    "reward_funcs": "Reinforcement learning, with `stage: grpo`",
    "desirable_weight": "Labelled replies, with `stage: kto`",
    "teacher_model_name_or_path": "Distillation, with `stage: distill`",
    "per_device_train_batch_size": "Steps",
    "optim": "Optimizer",
    "bf16": "Computation",
    "eval_strategy": "Evaluation",
    "output_dir": "Saving",
    "logging_strategy": "Logging",
}

PAGE = """\
<!-- Written by scripts/recipe_reference.py from horizon/config/. Change those, and run it again. -->
# Recipes

A recipe is a YAML 1.2 file of the keys below. `horizon.TrainingArguments` takes the same keys in Python.
Names and defaults are those of `transformers.TrainingArguments`, and of TRL where transformers has none.
Unlike TRL, Horizon trains on only the assistant's tokens of a chat, and computes in bf16 only on a GPU, by default.
Paths are relative to the working directory. An unknown key, a repeated key or a wrong value is refused before
anything loads, and all of a recipe's problems are reported together.

```yaml
model_name_or_path: Qwen/Qwen3-14B
datasets:
  - path: data/train.jsonl
max_length: 4096
packing: true
output_dir: runs/qwen3-14b
learning_rate: 1e-5
offload:
  gpu_memory: 24GiB
```

## Overrides

Words after the recipe replace its values: `horizon train recipe.yaml max_steps=100`.

| Form | Example |
|---|---|
| `key=value`, `--key value`, `--key=value` | `--learning_rate 2e-5` |
| `--key`, for true | `--packing` |
| One part of a value | `offload.gpu_memory=20GiB`, `datasets.0.split=test` |
| A list or a mapping, in YAML | `'datasets=[a.jsonl, b.jsonl]'` |
| `null`, to unset | `max_length=null` |

The command exits with status 2 for a mistake in its input, 1 for a run that cannot go on, 130 after Ctrl-C and 143
after SIGTERM.

{keys}

## Keys of the command

`horizon train` acts on these. From Python, pass transformers' `EarlyStoppingCallback`, and set `os.environ`.

{command}

`chat_template` may hold a template's Jinja text, in place of `chat_template_path`. A run keeps that text in a file
under `~/.cache/horizon`, or under `XDG_CACHE_HOME`.

## Recipes of other trainers

Every command reads recipes of Axolotl, LLaMA-Factory, TRL and the alignment handbook as they are, and
[`horizon convert`](moving.md) prints the result. Each key is translated, dropped with a note, dropped with a warning
that says what differs, or refused. [Whose defaults apply](moving.md#whose-defaults) depends on the keys.

### Basic keys

These bring no defaults with them. Two spellings of one key must agree. An override replaces the recipe's value under
any spelling.

{spellings}

{converted}

An entry of `datasets` may use Axolotl's `type` (`alpaca`, `sharegpt`, `completion`, `chat_template`), `field`,
`field_messages`, `ds_type` and `message_property_mappings` (to `role` and `content`, or `from` and `value`), and TRL's
list of `columns`. In place of TRL's `fraction` and `data_dir`, use `weight` and `data_files`.

These have no effect, and are named in one note. `push_to_hub` and `dtype: float16` get a warning.

{harmless}

### Optimizers

{optimizers}

Any other optimizer is refused.

### Each tool's keys

In the tables below, a key is passed over when it is off: empty, `false` or 0, or the value in brackets where one is
given. Where a recipe turns LoRA off, the adapter's settings have no effect.

{tools}

### Keys for sampling

Outside `stage: grpo` and `stage: distill`, `top_p` and `top_k` have no effect, and these get a warning:
{differing}.
Under those, `shuffle_dataset: false` is `train_sampling_strategy: sequential`, and these are refused:
{refused}.

### Axolotl's data sets

{entries}

`roles` may list the usual words for each role, and `roles_to_train` the assistant.

## Limits

| What | Limit |
|---|---|
| Size of a recipe | {size_kib} KiB |
| Nesting | {depth} levels |
| Keys and values, counting what aliases repeat | {values:,} |
"""


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def code(value: Any) -> str:
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def codes(values: Iterable[Any]) -> str:
    return ", ".join(map(code, values))


def keys_table(settings: type[BaseModel], names: Iterable[str] | None = None) -> str:
    rows = []
    for name in names or settings.model_fields:
        field = settings.model_fields[name]
        default = "" if field.default is None or field.default_factory else code(field.default)
        literals = [kind for kind in (field.annotation, *get_args(field.annotation)) if get_origin(kind) is Literal]
        choices = f" One of {codes(get_args(literals[0]))}." if literals and len(get_args(literals[0])) > 1 else ""
        rows.append((code(name), "required" if field.is_required() else default, f"{field.description}{choices}"))
    return table(("Key", "Default", "Meaning"), rows)


def tool_section(tool: Tool) -> str:
    def listed(keys: str) -> str:
        return ", ".join(
            code(key) + (f" ({codes(tool.off[key])})" if tool.off.get(key) else "") for key in keys.split()
        )

    rows = [(code(key), f"{code(target)}.") for key, target in tool.renamed.items()]
    rows += [(listed(key), conversion.meaning) for key, conversion in tool.converted.items()]
    for verdict, reasons in (("No effect.", tool.dropped), ("Warning.", tool.differs), ("Refused:", tool.refused)):
        rows += [(listed(keys), f"{verdict} {reason}.") for reason, keys in reasons.items()]
    marked = f"Any of {codes(tool.markers.split())} marks a recipe as this tool's.\n\n" if tool.markers else ""
    return f"### {tool.name}\n\n{marked}{table(('Keys', 'Here'), rows)}"


def entries_table() -> str:
    pairs = f"{codes(entries.PAIR_TEMPLATES)}, a dot, and {codes(entries.PAIR_TYPES)}"
    rows = [
        (
            f"`type`: {codes(PROMPT_TYPES)}, or a mapping of fields and formats",
            "`format: alpaca`, in [Axolotl's prompt](moving.md#the-alpaca-prompt).",
        ),
        (
            f"`type`: {codes(kind for kind in entries.INSTRUCTION_TYPES if kind not in PROMPT_TYPES)}",
            "`format: alpaca`, in the model's template, with a warning.",
        ),
        (f"`type`: {pairs}. Under `rl`, the first part alone means `default`", "The `columns` of preference pairs."),
        ("`type`: `pretrain`", "`format: text`."),
        (codes(entries.COLUMNS), "`columns`."),
        ("`train_on_split`", "`split`."),
        ("`shards`", "A `weight` of one over that."),
        ("`chat_template`, `chat_template_jinja`", "As at the top level. All data sets share one template."),
        (codes(entries.DROPPED), "No effect."),
        *((codes(keys.split()), f"Warning. {text}.") for text, keys in entries.DIFFERS.items()),
    ]
    return table(("In an entry", "Here"), rows)


def own_defaults(stage: str) -> str:
    rows = [(code(key), "unset" if value is None else code(value)) for key, value in STAGES[stage].defaults.items()]
    return f"has defaults of its own:\n\n{table(('Key', f'Default under `stage: {stage}`'), rows)}"


def render() -> str:
    sections: list[list[str]] = []
    for name in TrainingArguments.model_fields:
        if name in SECTIONS:
            sections.append([])
        sections[-1].append(name)
    schedules = [(code(name), codes(arguments)) for name, arguments in SCHEDULE_ARGUMENTS.items()]
    also = "reads `beta`, `loss_type` and `disable_dropout` too, and"
    details = {
        SECTIONS["reward_funcs"]: f"[GRPO](grpo.md) {also} {own_defaults('grpo')}",
        SECTIONS["desirable_weight"]: f"[KTO](kto.md) {also} {own_defaults('kto')}",
        SECTIONS["teacher_model_name_or_path"]: "[Distillation](distillation.md) reads `beta`, `disable_dropout`, "
        "`log_completions`, `num_completions_to_print` and "
        f"GRPO's keys from `max_completion_length` to `chat_template_kwargs` too, and {own_defaults('distill')}",
        "Data": f"### An entry of `datasets` or `eval_datasets`\n\nA string is a path.\n\n{keys_table(DatasetSpec)}",
        "Optimizer": f"### Schedules\n\n{table(('`lr_scheduler_type`', '`lr_scheduler_kwargs`'), schedules)}",
        "Computation": f"### `offload`\n\n{keys_table(Offload)}",
    }
    parts = []
    for names in sections:
        title = SECTIONS[names[0]]
        parts += [f"## {title}", keys_table(TrainingArguments, names), details.get(title)]

    return PAGE.format(
        keys="\n\n".join(filter(None, parts)),
        command=keys_table(CommandSettings),
        spellings=table(("Key", "Also"), ((code(key), codes(rest.split())) for key, rest in foreign.SPELLINGS.items())),
        converted=table(("Key", "Meaning here"), ((code(key), text) for key, text in foreign.CONVERTED.items())),
        harmless=table(("Keys", "Why"), ((codes(keys.split()), why) for why, keys in foreign.HARMLESS_BECAUSE.items())),
        optimizers=table(
            ("`optim`", "Also"),
            [
                *((code(name), codes(others.split())) for name, others in shared.OPTIMIZERS.items()),
                ("`adamw_8bit`, with a warning", codes(shared.NEAR_8BIT)),
            ],
        ),
        tools="\n\n".join(map(tool_section, TOOLS)),
        differing=codes(sampling.DIFFERS_OUTSIDE_GRPO),
        refused=codes(sampling.REFUSED_UNDER_GRPO),
        entries=entries_table(),
        size_kib=recipe.MAX_RECIPE_BYTES // 1024,
        depth=recipe.MAX_DEPTH,
        values=recipe.MAX_VALUES,
    )


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/recipe.md").write_text(render(), encoding="utf-8")
