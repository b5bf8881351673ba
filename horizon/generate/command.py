"""`horizon generate`: finding the model, reading the prompts and writing the replies."""

import dataclasses
import json
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from horizon.checkpoint.repository import Repository
from horizon.checkpoint.source import Source
from horizon.config import TrainingArguments
from horizon.data.files import kind_of, read_file
from horizon.data.processor import configure
from horizon.data.row import Record
from horizon.data.shapes import CHAT_EXTRAS
from horizon.errors import HorizonError, UsageError
from horizon.generate.frozen import FrozenModel, frozen_blueprint
from horizon.generate.gate import check_model
from horizon.generate.limits import check_request
from horizon.generate.sampling import Reply, Sampling
from horizon.generate.text import Text, is_chat
from horizon.model.saved_adapter import ADAPTER_CONFIG, SavedAdapter

_COMPILED_TOKENS = 500_000
"""An estimate of the new tokens that it takes to repay compiling."""
_PROMPT_KEYS = ("prompt", "messages", "input_ids")
_REPLY_KEYS = ("reply", "reply_ids", "reply_log_probabilities")


def rows_of(prompts: Sequence[str]) -> list[Record]:
    return [Record({"prompt": prompt}, f"Prompt {index}") for index, prompt in enumerate(prompts)]


def read_rows(path: Path) -> list[Record]:
    if not path.is_file() or kind_of(path) != ".jsonl":
        raise UsageError(f"--input {path} is not a file that ends in .jsonl: give one, with an object on each line")
    if not (rows := list(read_file(path))):
        raise UsageError(f"{path} has no rows: give an object with a prompt on each line")
    for row in rows:
        if not isinstance(row.values, Mapping) or all(row.values.get(key) is None for key in _PROMPT_KEYS):
            raise UsageError(f"{row.where}: there is no prompt. Give an object with prompt, messages or input_ids.")
        if isinstance(mask := row.values.get("attention_mask"), list) and 0 in mask:
            raise UsageError(f"{row.where}: the model would read the padding. Remove that, and `attention_mask`.")
        if taken := [key for key in _REPLY_KEYS if key in row.values]:
            raise UsageError(f"{row.where}: the reply would replace the row's own `{taken[0]}`. Rename that.")
    return rows


@contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """It is made before any weights load, and removed again after a failure or a signal."""
    try:
        file = path.open("xb")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name another file with --output.") from None
    try:
        with _exiting_on_signals(), file:
            yield file
    except BaseException:
        path.unlink()
        raise


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """By default SIGTERM and SIGHUP end Python at once, with no clean-up. One that is ignored or handled stays so."""
    with ExitStack() as undo:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
                undo.callback(signal.signal, number, signal.SIG_DFL)
        yield


def write_rows(file: BinaryIO, rows: Sequence[Record], replies: Sequence[Reply]) -> None:
    try:
        for row, reply in zip(rows, replies, strict=True):
            added = zip(_REPLY_KEYS, (reply.text, reply.ids, reply.log_probabilities), strict=True)
            # Half a character, in a column that was only passed through, is written as the escape that it was.
            line = json.dumps({**row.values, **dict(added)}, ensure_ascii=False) + "\n"
            file.write(line.encode(errors="backslashreplace"))
        file.flush()
    except OSError as error:
        raise HorizonError(f"The replies could not be written: {error.strerror}") from error


def generate(
    model: str,
    base: str | None,
    args: TrainingArguments,
    rows: Sequence[Record],
    sampling: Sampling,
    seed: int,
    stop_tokens: Sequence[str] | None,
    *,
    raw: bool,
    load_in_4bit: bool = False,
) -> list[Reply]:
    """Everything that can refuse the prompts comes before the weights load."""
    if len(rows) * sampling.max_new_tokens < _COMPILED_TOKENS:
        args = args.model_copy(update={"torch_compile": False})
    source, args = _find(model, base, args)
    blueprint = frozen_blueprint(source, args.model_copy(update={"load_in_4bit": load_in_4bit}))
    configure(args, source.processor)
    text = Text(source, blueprint)
    prompts, rests = zip(*(_divide(row, as_chat=text.has_chat_template and not raw) for row in rows), strict=True)
    ids = text.encode_all(prompts, rests)
    stop_ids = text.stop_ids(stop_tokens or None, chats=any(map(is_chat, prompts)))
    check_request(blueprint, ids, sampling)
    check_model(blueprint)
    with closing(FrozenModel(source, blueprint)) as frozen:
        replies = frozen.generate(ids, dataclasses.replace(sampling, stop_ids=stop_ids), [seed])
    return [text.with_text(reply, stop_ids) for reply in replies]


def _divide(row: Record, *, as_chat: bool) -> tuple[Any, Record]:
    """The row's prompt, and the row without the columns that went into that."""
    rest = dict(row.values)
    prompt = rest.pop(key := next(key for key in _PROMPT_KEYS if rest.get(key) is not None))
    if key == "prompt" and isinstance(prompt, str) and as_chat:
        prompt = [{"role": "user", "content": prompt}]
    if key == "messages" or is_chat(prompt):
        extras = [name for name in rest if name.strip().lower() in CHAT_EXTRAS]
        prompt = {"messages": prompt} | {name: rest.pop(name) for name in extras}
    return prompt, row._replace(values=rest)


def _find(model: str, base: str | None, args: TrainingArguments) -> tuple[Source, TrainingArguments]:
    adapter = SavedAdapter(model) if base else _adapter_at(model, args.trust_remote_code)
    if adapter is None:
        return Source(model, args), args
    revision = None if base else adapter.config.get("revision")
    if not (base := base or adapter.config.get("base_model_name_or_path")):
        raise UsageError(f"the adapter {model!r} does not say what its base is: name it with --base")
    try:
        Repository(base, revision, args.trust_remote_code)
    except UsageError as error:
        raise UsageError(f"the adapter's base cannot be found, so name it with --base ({error})") from error
    given = {key: getattr(args, key) for key in args.model_fields_set}
    args = TrainingArguments(**given, adapter_name_or_path=adapter.name, model_revision=revision)
    return Source(base, args), args


def _adapter_at(name: str, trust_remote_code: bool) -> SavedAdapter | None:
    """None if it is a whole model. If it is neither, the complaint is the one about a model."""
    try:
        Repository(name, None, trust_remote_code)
    except UsageError as error:
        try:
            return SavedAdapter(name)
        except UsageError:
            if (Path(name).expanduser() / ADAPTER_CONFIG).is_file():
                raise
            raise error from None
    return None
