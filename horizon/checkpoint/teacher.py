"""Finding a run's teacher, and checking that its token ids mean what the student's do."""

import itertools
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from horizon.checkpoint.repository import Repository
from horizon.checkpoint.source import Source
from horizon.config import TrainingArguments
from horizon.config.arguments import teacher_arguments
from horizon.data.row import brief
from horizon.errors import UsageError
from horizon.model.saved_adapter import ADAPTER_CONFIG

logger = logging.getLogger(__name__)

_PROBES = ("Hello, World! It's 12345.", " two  spaces\n\n\tand a tab ", "e\u0301 \ufb01 \u4f60\u597d \U0001f642")
"""Texts on which the usual normalisers and ways to split words disagree."""


def find_teacher(args: TrainingArguments, given: Any = None) -> Any:
    """The one `given` in Python, or else the recipe's. None if the stage has no teacher."""
    teacher = args.teacher_model_name_or_path if given is None else given
    if teacher is None and args.stage == "distill":
        raise UsageError("stage: distill needs a teacher: set teacher_model_name_or_path")
    if teacher is not None and args.stage != "distill":
        raise UsageError("teacher_model is for distillation: set stage: distill, or remove it")
    if isinstance(teacher, str | os.PathLike) and _is_adapter(Path(teacher).expanduser()):
        raise UsageError(f"The teacher {os.fspath(teacher)!r} is an adapter: make a model of it with `horizon merge`")
    return teacher


def _is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file()


def teacher_source(args: TrainingArguments, given: Any) -> Source | None:
    teacher = find_teacher(args, given)
    return None if teacher is None else Source(teacher, teacher_arguments(args))


def teacher_files(args: TrainingArguments) -> Repository | None:
    """For planning, which needs no weights."""
    name = find_teacher(args)
    return None if name is None else Repository(name, args.teacher_model_revision, args.trust_remote_code)


def check_tokenizers(student: Source, teacher: Source) -> None:
    """Chat templates and the roles of special tokens may differ, since the student's make every row."""
    ours, theirs = (getattr(each.processor, "tokenizer", each.processor) for each in (student, teacher))
    if ours is not None and theirs is not None:
        if difference := next(_differences(ours, theirs), None):
            raise UsageError(f"The tokenizers differ: {difference}. Choose a teacher with the student's tokenizer")
        return
    lacking = "teacher" if theirs is None else "student"
    if student.has_new_tokens:
        raise UsageError(
            f"The {lacking} has no tokenizer to show that the teacher knows added_tokens: save one in its folder"
        )
    sizes = [each.config.get_text_config().vocab_size for each in (student, teacher)]
    if sizes[0] != sizes[1]:
        raise UsageError(
            f"The student has {sizes[0]:,} token ids and the teacher {sizes[1]:,}, and the {lacking} has no tokenizer "
            "to show that the rest is padding: save one in its folder"
        )
    logger.warning("The %s has no tokenizer, so check yourself that both models give each id one meaning.", lacking)


def _differences(student: Any, teacher: Any) -> Iterator[str]:
    def described(subject: str, ours: Any, theirs: Any) -> str:
        ours, theirs = ("nothing" if value is None else brief(value) for value in (ours, theirs))
        return f"{subject} is {ours} for the student and {theirs} for the teacher"

    ours, theirs = ({index: token for token, index in each.get_vocab().items()} for each in (student, teacher))
    for index in sorted(ours.keys() | theirs.keys()):
        if ours.get(index) != theirs.get(index):
            yield described(f"id {index}", ours.get(index), theirs.get(index))
    for number, merges in enumerate(itertools.zip_longest(_merges(student), _merges(teacher)), 1):
        if merges[0] != merges[1]:
            yield described(f"merge {number}", *merges)
    for text in _PROBES:
        if student.encode(text) != teacher.encode(text):
            yield described(f"the text {text!a}", student.encode(text), teacher.encode(text))


def _merges(tokenizer: Any) -> list[Any]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return json.loads(backend.to_str())["model"].get("merges", []) if backend else []
