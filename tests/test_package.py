"""The package as it is installed: what it depends on, and the quick start from a built wheel."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parents[1]


def imported_modules():
    for path in ROOT.glob("horizon/**/*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


def distribution_name(requirement):
    return re.sub(r"[_.]", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def test_the_declared_dependencies_are_exactly_those_imported():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {distribution_name(each) for each in project["dependencies"] + project["optional-dependencies"]["fp8"]}
    # torch's GPU builds bring the one triton that they work with, and its other builds need none.
    modules = set(imported_modules()) - sys.stdlib_module_names - {"horizon", "triton"}
    installed = packages_distributions()
    providers = {module: set(map(distribution_name, installed.get(module, [module]))) for module in modules}
    assert [module for module, names in providers.items() if not names & declared] == []
    assert declared - set().union(*providers.values()) == set()


def test_the_starter_recipe_lowers_held_out_loss(tmp_path):
    """Outside the checkout, and with no compiler."""
    source, site, work = (tmp_path / name for name in ("source", "site", "work"))
    shutil.copytree(ROOT / "horizon", source / "horizon", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "import setuptools.build_meta as backend; backend.build_wheel('.')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(source.glob("*.whl"))).extractall(site)
    work.mkdir()

    def horizon(*arguments):
        environment = {key: value for key, value in os.environ.items() if key != "CC"}
        environment |= {"PYTHONPATH": str(site), "PATH": ""}
        command = [sys.executable, "-m", "horizon", *arguments]
        done = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    horizon("init")
    held_out = work / "data/eval.jsonl"
    held_out.write_text("".join(held_out.read_text().splitlines(keepends=True)[:4]))
    horizon("train", "recipe.yaml", "max_steps=3", "per_device_train_batch_size=3")

    assert list(site.glob("horizon/train/__pycache__/trainer*")) or sys.dont_write_bytecode
    output = work / "runs/starter"
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    first, *_, last = (entry["eval_loss"] for entry in history if "eval_loss" in entry)
    assert last < first - 0.1
    assert AutoModelForCausalLM.from_pretrained(output).num_parameters() == 134_515_008
    assert AutoTokenizer.from_pretrained(output).chat_template
