"""Every example in the manual runs as written, in a folder where each name that it uses stands for something tiny."""

import argparse
import ast
import importlib.util
import os
import re
import runpy
import shlex
import sys
import tomllib
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import horizon.train.trainer
from benchmarks import throughput
from horizon.cli import main
from horizon.config import load_recipe
from horizon.dp import Ranks
from tests.data.conftest import scratch  # noqa: F401
from tests.data.samples import talk, tokenizer, write_jsonl
from tests.helpers import tiny_model
from tests.manual import EXAMPLES, PAGES, ROOT, examples

BASE = {"model_name_or_path": "model", "output_dir": "runs/base", "num_train_epochs": 1, "use_cpu": True}
"""What a page's recipe leaves out."""
PLACEHOLDERS = {"[key=value ...]": "seed=1", " N ": " 2 ", " H ": " 2 ", " ...": " script.py"}
DRAWINGS = {"architecture.md", "checkpoints.md"}
"""Each of these pages has one block that is not code."""


def each(language):
    found = [example for example in EXAMPLES if example.language == language]
    return pytest.mark.parametrize("example", found, ids=lambda each: f"{each.page}: {each.text.splitlines()[0]}")


def write_model(folder, model_type="qwen3"):
    words = tokenizer()
    tiny_model(model_type, num_hidden_layers=1, vocab_size=len(words), layer_types=None).save_pretrained(folder)
    words.save_pretrained(folder)


def write_recipe(text, **changes):
    recipe = BASE | (YAML(typ="safe").load(text) or {}) | changes
    if "dataset_name" not in recipe:
        recipe.setdefault("datasets", ["data/train.jsonl"])
    if "disk_path" in recipe.get("offload", {}):
        recipe["offload"]["disk_path"] = "."
    YAML(typ="safe").dump(recipe, Path("recipe.yaml"))
    # A folder takes precedence over the Hub model of the same name.
    write_model(recipe["model_name_or_path"], "qwen3_moe" if "experts" in text else "qwen3")
    if "teacher_model_name_or_path" in recipe:
        write_model(recipe["teacher_model_name_or_path"])
    write_jsonl("data/labelled.jsonl", [talk(n) | {"label": n < 2} for n in range(4)])
    for name in ("train", "chats"):
        write_jsonl(f"data/{name}.jsonl", map(talk, range(4)))
    write_jsonl("data/pairs.jsonl", [{"prompt": f"{n} is", "chosen": " so.", "rejected": " not."} for n in range(4)])
    write_jsonl("data/prompts.jsonl", [{"prompt": talk(n)["messages"][:1], "answer": n} for n in range(4)])
    Path("rewards.py").write_text(examples("grpo.md", "python")[0])
    Path("data/answers.csv").write_text("question,answer\nWhy?,Because.\n")
    write_jsonl("owner/name/rows.jsonl", map(talk, range(10)))
    Path("owner/name/README.md").write_text("---\nconfigs:\n- config_name: subset\n  data_files: rows.jsonl\n---\n")


def status_of(*words):
    with pytest.raises(SystemExit) as stop:
        main(list(words))
    return stop.value.code


def run_horizon(words, page, patch):
    if len(words) == 1 and words != ["init"]:  # The text only names the command.
        words = [*words, "--help"]
    elif words[0] != "init":
        # The check before packing takes seconds, and the recipe's own test runs it.
        write_recipe(next(iter(examples(page, "yaml")), ""), packing=False)
    # Each further rank would spend ten seconds on imports. tests/dp/test_launch.py starts real ones.
    patch.setattr(horizon.train.trainer, "join", lambda *_: Ranks())
    if "runs/adapter" in " ".join(words):
        assert status_of("train", "recipe.yaml", "use_peft=true", "output_dir=runs/adapter") == 0
    if words[0] == "report" and "--help" not in words:
        assert status_of("train", "recipe.yaml", f"output_dir={words[1]}") == 0
    assert status_of(*words) == 0


def parse_torchrun(words, page, patch):
    from torch.distributed.run import get_args_parser

    options = get_args_parser().parse_args(words)
    if options.module:
        assert options.training_script == "horizon"
        run_horizon(options.training_script_args, page, patch)


def parse_accelerate(words, *_):
    from accelerate.commands.launch import launch_command_parser

    assert words[0] == "launch"
    launch_command_parser().parse_args(words[1:])


def parse_script(words, _, patch):
    """A script is stopped once its own parser has taken the arguments: benchmarks take long, and write results."""
    path, *arguments = [importlib.util.find_spec(words[1]).origin, *words[2:]] if words[0] == "-m" else words
    if "parse_args(" not in (ROOT / path).read_text():
        assert not arguments
        return
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, *_):
        options = parse(parser, arguments)
        if Path(path).stem == "throughput":
            throughput.plan_jobs(parser, options)
        sys.exit("parsed")

    patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    patch.setattr(sys, "path", [*sys.path])
    with pytest.raises(SystemExit, match="parsed"):
        runpy.run_path(str(ROOT / path), run_name="__main__")


def check_install(words, *_):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    command, target = words
    named = re.fullmatch(r"\.(?:\[(.+)\])?", target)
    assert command == "install" and named
    assert set(named[1].split(",") if named[1] else ()) <= set(extras)


PROGRAMS = {
    "horizon": run_horizon,
    "torchrun": parse_torchrun,
    "accelerate": parse_accelerate,
    "python": parse_script,
    "pip": check_install,
}


@each("sh")
def test_a_command_works(example, monkeypatch):
    line = example.text
    for placeholder, value in PLACEHOLDERS.items():
        line = line.replace(placeholder, value)
    program, *words = shlex.split(line.removeprefix(".venv/bin/"), comments=True)
    if "/" in program:  # These install packages. tests/test_package.py runs the quick start's own commands.
        assert os.access(ROOT / program, os.X_OK)
    else:
        PROGRAMS[program](words, example.page, monkeypatch)


@each("yaml")
def test_a_recipe_trains(example):
    write_recipe(example.text)
    assert status_of("train", "recipe.yaml") == 0
    assert list(Path(load_recipe("recipe.yaml").output_dir).glob("*model.safetensors"))


@each("python")
def test_python_runs(example):
    """tests/objectives/test_custom.py and tests/objectives/test_dpo.py also hold the custom losses to plain PyTorch."""
    write_model("model")
    names = {"model": "model", "rows": [talk(n) | {"weight": 0.5, "advantage": n - 1.5} for n in range(4)]}
    exec(example.text, names)
    if "save_model()" in example.text:
        assert list(Path(names["trainer"].args.output_dir).glob("*model.safetensors"))


def test_no_block_goes_untested():
    pages = [example.page for example in EXAMPLES if example.language not in ("sh", "yaml", "python")]
    assert sorted(pages) == sorted(DRAWINGS), "Mark the block as sh, yaml or python"


def test_a_checkpoint_holds_what_its_drawing_shows():
    write_recipe(*examples("preference-tuning.md", "yaml"))
    assert status_of("train", "recipe.yaml") == 0
    _, *lines = examples("checkpoints.md", "text")[0].splitlines()
    names = [name for line in lines for name in line.strip().partition("  ")[0].split(", ") if name != "..."]
    checkpoint = next(Path("runs").glob("*/checkpoint-*"))
    assert names and [name for name in names if not list(checkpoint.glob(name))] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_messages_that_troubleshooting_quotes_exist():
    nodes = (node for path in ROOT.glob("horizon/**/*.py") for node in ast.walk(ast.parse(path.read_bytes())))
    texts = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quotes = re.findall(r'"([^"]+)"', (ROOT / "docs/troubleshooting.md").read_text())
    assert quotes and [quote for quote in quotes if any(part.strip() not in texts for part in quote.split("..."))] == []
