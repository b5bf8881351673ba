"""An install and a home that cannot be written to. Files stand where folders are needed, which stops even root."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from horizon.store import machine

ROOT = Path(__file__).parents[2]
PROGRAM = """
import horizon
from tests.helpers import random_rows, tiny_config
args = horizon.TrainingArguments(output_dir="run", use_cpu=True, bf16=True, max_steps=2, optim="adamw_8bit")
trainer = horizon.Trainer(tiny_config("llama"), args, train_dataset=random_rows(8))
print(horizon.__file__, trainer.train().global_step)
"""


def test_it_trains_with_nowhere_to_cache(tmp_path):
    shutil.copytree(ROOT / "horizon", tmp_path / "horizon", ignore=shutil.ignore_patterns("__pycache__"))
    for package in tmp_path.glob("horizon/**/__init__.py"):
        package.with_name("__pycache__").touch()
    (tmp_path / "home").touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "NUMBA_", "HF_"))}
    environment |= {"HOME": str(tmp_path / "home"), "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout.split() == [str(tmp_path / "horizon/__init__.py"), "2"], done.stderr
    assert done.stderr.count("set NUMBA_CACHE_DIR") == 1


def test_triton_gets_a_folder_only_if_home_has_none(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)})
    machine.ensure_triton_cache()
    assert "TRITON_CACHE_DIR" not in os.environ
    os.environ["HOME"] = os.devnull
    machine.ensure_triton_cache()
    assert Path(os.environ["TRITON_CACHE_DIR"]).is_dir()


def test_a_user_with_no_home_remembers_nothing(monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert [machine.remembered("rates", [], compute) for compute in (lambda: 1, lambda: 2)] == [1, 2]
