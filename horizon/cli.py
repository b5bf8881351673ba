"""The `horizon` command. Each command imports torch only once its recipe is known to be right."""

import json
import os
import shlex
import sys
from contextlib import closing, nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from horizon.config import Offload, TrainingArguments
from horizon.config.arguments import CommandSettings
from horizon.config.notes import describe_translation, log_notes
from horizon.config.recipe import read_recipe
from horizon.config.schema import RecipeError
from horizon.config.versions import explaining_imports
from horizon.config.writing import recipe_text
from horizon.errors import HorizonError, UsageError
from horizon.train.console import printable, setup_logging
from horizon.train.signals import StopRequests

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
# Options that the command does not declare are overrides.
recipe_command = app.command(context_settings={"ignore_unknown_options": True})

Recipe = Annotated[Path, typer.Argument(metavar="RECIPE", help="A YAML file of settings.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Settings that replace the recipe's; `--key value` works too."),
]


def _show_version(asked: bool) -> None:
    if asked:
        print(version("horizon-train"))
        raise typer.Exit


@app.callback()
def _horizon(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")] = False,
) -> None:
    """Fully fine-tune a large language model from host RAM."""


@app.command()
def init(directory: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write them.")] = Path()) -> None:
    """Write a starter recipe.yaml and its sample data."""
    starter = Path(__file__).with_name("starter")
    names = ["data/train.jsonl", "data/eval.jsonl", "recipe.yaml"]
    try:
        for name in reversed(names):
            if (directory / name).exists():
                raise UsageError(f"{directory / name} exists already. Name another folder: horizon init DIR")
        (directory / "data").mkdir(parents=True, exist_ok=True)
        for name in names:
            with (directory / name).open("xb") as file:
                file.write((starter / name).read_bytes())
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename}: {error.strerror}. Name another folder.") from None
    enter = "" if directory == Path() else f"cd {shlex.quote(str(directory))} && "
    print(printable(f"Wrote {directory / 'recipe.yaml'} and its data. Next: {enter}horizon train recipe.yaml"))


@recipe_command
def convert(recipe: Recipe, overrides: Overrides = None) -> None:
    """Print a recipe of Axolotl, LLaMA-Factory or TRL in Horizon's keys, and say what changed."""
    _check_order(recipe)
    read = read_recipe(recipe, overrides or ())
    print(printable(describe_translation(read.translation, read.args)), file=sys.stderr)
    # A recipe is UTF-8, whatever the terminal's encoding.
    sys.stdout.buffer.write(recipe_text(read).encode())


@recipe_command
def train(recipe: Recipe, overrides: Overrides = None) -> None:
    """Train a model, and save it in output_dir."""
    args, command = _load(recipe, overrides, needs=("model_name_or_path", "datasets"))
    if (args.eval_strategy != "no" or args.eval_on_start) and not (args.eval_datasets or args.eval_split):
        raise UsageError("The recipe asks for evaluation, but gives no data for it. Set eval_datasets or eval_split.")
    os.environ.update(command.env)
    from transformers import EarlyStoppingCallback

    from horizon.train.trainer import Trainer

    patience = command.early_stopping_patience
    with closing(Trainer(args=args, callbacks=[EarlyStoppingCallback(patience)] if patience else None)) as trainer:
        trainer.train()
        with StopRequests():  # A signal must not cut the export short.
            trainer.save_model()


@recipe_command
def plan(
    recipe: Recipe,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    cores: Annotated[int | None, typer.Option(min=1, help="The cores of another machine.")] = None,
    data: Annotated[bool, typer.Option("--data", help="Tokenise the data, and plan for its real lengths.")] = False,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="A card, such as rtx4090, a100 or h100.")] = None,
    disk_size: Annotated[str | None, typer.Option(metavar="SIZE", help="Free at disk_path, such as 2TB.")] = None,
    disk_speed: Annotated[str | None, typer.Option(metavar="RATE", help="That disk's speed, such as 3GB/s.")] = None,
) -> None:
    """Predict memory, disk and speed, without loading any weights."""
    args, _ = _load(recipe, overrides, needs=("model_name_or_path", "datasets") if data else ("model_name_or_path",))
    from horizon.plan.forecast import describe, forecast
    from horizon.plan.machine import OtherMachine
    from horizon.verify.gate import may_run_flat

    report = forecast(
        args, cores, may_run_flat if data else None, OtherMachine.from_options(gpu, disk_size, disk_speed)
    )
    print(json.dumps(report, indent=2) if as_json else describe(report))


@recipe_command
def preview(
    recipe: Recipe,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=1, help="How many rows to show.")] = 3,
) -> None:
    """Show tokenised rows, with the trained tokens marked."""
    args, _ = _load(recipe, overrides, needs=("model_name_or_path", "datasets"))
    from horizon import data
    from horizon.checkpoint.source import Source

    assert args.model_name_or_path is not None
    source = Source(args.model_name_or_path, args)
    prepared = data.prepare(args, source.processor, source.config).train
    assert prepared is not None
    data.preview(args, source.processor, prepared, count=rows)


@recipe_command
def verify(recipe: Recipe, overrides: Overrides = None) -> None:
    """Check the loss and every gradient against plain transformers."""
    args, _ = _load(recipe, overrides, needs=("model_name_or_path",))
    from horizon.verify.gate import verify_recipe

    print(printable(verify_recipe(args)))


@app.command()
def merge(
    adapter: Annotated[str, typer.Argument(metavar="ADAPTER", help="A LoRA adapter's folder or Hub id.")],
    output: Annotated[Path, typer.Argument(metavar="OUTPUT", help="The folder for the merged model.")],
    base: Annotated[str | None, typer.Option(metavar="MODEL", help="The base, if not the adapter's own.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a model that Horizon saved there.")] = False,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the base's own code.")] = False,
    load_in_4bit: Annotated[bool, typer.Option("--load-in-4bit", help="Round the base to NF4 first.")] = False,
) -> None:
    """Merge a LoRA adapter into its base, without holding the model in memory."""
    from horizon.checkpoint.merge import merge_adapter

    merge_adapter(
        adapter, output, base, overwrite=overwrite, trust_remote_code=trust_remote_code, load_in_4bit=load_in_4bit
    )


@app.command()
def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="The folder or Hub id of a model or a LoRA adapter.")],
    prompts: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT ...]", help="What to reply to.")] = None,
    input_file: Annotated[Path | None, typer.Option("--input", help="JSON lines, each with a prompt.")] = None,
    output: Annotated[Path | None, typer.Option(help="A new file for the replies, as JSON lines.")] = None,
    max_new_tokens: Annotated[int, typer.Option(help="The most tokens in a reply.")] = 256,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 1.0,
    top_p: Annotated[float, typer.Option(help="Draw from the likeliest tokens that make up this share.")] = 1.0,
    top_k: Annotated[int, typer.Option(help="Draw from so many of the likeliest tokens. 0 is all.")] = 0,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same replies.")] = 0,
    stop: Annotated[list[str] | None, typer.Option(metavar="TOKEN", help="In place of the model's own.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue each text, without the chat template.")] = False,
    chat_template_path: Annotated[
        str | None, typer.Option(metavar="FILE", help="A Jinja file, or a chat model, whose template to use.")
    ] = None,
    base: Annotated[str | None, typer.Option(metavar="MODEL", help="An adapter's base, if not its own.")] = None,
    load_in_4bit: Annotated[bool, typer.Option("--load-in-4bit", help="Keep the weights in NF4.")] = False,
    gpu_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The most to use, such as 20GiB.")] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Compute on the CPU.")] = False,
    bf16: Annotated[bool | None, typer.Option("--bf16/--fp32", help="By default, bf16 on a GPU.")] = None,
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="Run the model's own code.")] = False,
) -> None:
    """Sample replies from a model or an adapter that need not fit on the GPU."""
    if bool(prompts) == bool(input_file):
        raise UsageError("Give prompts after the model or a file of them with --input, and not both.")
    try:
        offload = Offload(gpu_memory=gpu_memory)  # type: ignore[arg-type]
    except UsageError:
        raise UsageError(f"--gpu-memory cannot be {gpu_memory!r}: give a number with its unit, such as 20GiB") from None
    from horizon.generate import Sampling, command

    sampling = Sampling(max_new_tokens, temperature, top_p, top_k)
    rows = command.read_rows(input_file) if input_file else command.rows_of(prompts or [])
    args = TrainingArguments(
        use_cpu=cpu,
        bf16=bf16,
        trust_remote_code=trust_remote_code,
        chat_template_path=chat_template_path,
        offload=offload,
    )
    with command.new_file(output) if output else nullcontext(sys.stdout.buffer) as file:
        replies = command.generate(model, base, args, rows, sampling, seed, stop, raw=raw, load_in_4bit=load_in_4bit)
        if input_file or output:
            command.write_rows(file, rows, replies)
        else:
            print(*("\t".join(map(printable, (reply.text or "").split("\t"))) for reply in replies), sep="\n\n")


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN [RUN ...]", help="Each run's output_dir.")],
    output: Annotated[Path | None, typer.Option(help="The file to write, in place of one in the first RUN.")] = None,
) -> None:
    """Write one self-contained HTML page of a run's loss, speed, memory and recipe, or compare several runs."""
    from horizon.report import write_report

    print(printable(f"Wrote {write_report(runs, output)}"))


def _check_order(recipe: Path) -> None:
    if str(recipe).startswith("-"):
        raise UsageError(f"Expected a recipe in place of {recipe}. Put the recipe first, and overrides after it.")


def _load(
    recipe: Path, overrides: list[str] | None, needs: tuple[str, ...]
) -> tuple[TrainingArguments, CommandSettings]:
    _check_order(recipe)
    read = read_recipe(recipe, overrides or ())
    if unset := [key for key in needs if not getattr(read.args, key)]:
        raise RecipeError(
            *(f"{recipe} does not set {key}. Add it there, or pass {key}=... after the recipe." for key in unset)
        )
    log_notes(read.translation, read.args)
    return read.arguments(), read.command


def main(arguments: list[str] | None = None) -> None:
    setup_logging()
    try:
        # typer gives status 130 for Ctrl-C inside a command.
        with explaining_imports():
            app(arguments, prog_name="horizon")
    except HorizonError as error:
        for problem in error.args if isinstance(error, RecipeError) else [str(error)]:
            print(f"Error: {printable(' '.join(problem.splitlines()))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
