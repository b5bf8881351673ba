"""Tiny tokenizers and rows for the data tests."""

import importlib.util
import itertools
import json
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from horizon.config import TrainingArguments
from horizon.data import prepare

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_trl = importlib.util.find_spec("trl")
STOCK = {path.stem: path for path in sorted(Path(_trl.origin).parent.glob("chat_templates/*.jinja"))} if _trl else {}


def stock(name):
    if name not in STOCK:
        pytest.skip("needs the templates in trl's package")
    return STOCK[name].read_text(encoding="utf-8")


def tokenizer(template=CHATML, *, adds_bos=False, eos="</s>", **options):
    """Bytes, a few merges that can cross a boundary, and a special token for each tag of the template."""
    merges = [("Ċ", "Ċ"), ("Ġ", "a"), ("Ġ", "b")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", eos, *sorted(set(re.findall(r"<[^<>\s'\"{}]+>", template or "")))])
    if adds_bos:
        bos = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=template, **options
    )


def arguments(**settings):
    return TrainingArguments(output_dir="out", **settings)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def talk(index=0):
    return {"messages": [user(f"Question {index}?"), assistant(f"Answer {index}.")]}


def write_jsonl(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def encode(tok, row, **settings):
    return prepare(arguments(**{"max_length": None} | settings), tok, None, [row]).train[0]


def trained(tok, row):
    """The text of each stretch of targets."""
    stretches = itertools.groupby(row.labels.tolist(), lambda label: label != -100)
    return [tok.decode(list(ids)) for target, ids in stretches if target]


def tokens(rows):
    return [(row.input_ids.tolist(), row.labels.tolist()) for row in rows]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
