"""Printing rows as the model will see them."""

import itertools
import re
from typing import Any

from horizon.config import TrainingArguments
from horizon.config.stages import STAGES
from horizon.data.batch import IGNORED
from horizon.data.row import Row
from horizon.data.rowsets import Rows, RowStream
from horizon.data.shapes import LABEL
from horizon.data.tally import summary

_OPEN, _CLOSE = "[[", "]]"
# Control characters would be obeyed by the terminal, and the others reorder the text around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_REPEATED_TAG = re.compile(r"(<[^<>\s]+>)\1{8,}")
"""An image's tokens, which are shown as <image>*64."""


def preview(args: TrainingArguments, processor: Any, rows: Rows | RowStream, count: int = 3) -> None:
    """Print the first `count` rows, with the trained tokens in double brackets."""
    tokenizer = getattr(processor, "tokenizer", processor)
    if STAGES[args.stage].rows == "prompts":
        print("These are the prompts. Only the replies that the run samples for them are trained.")
    elif args.lmbda:
        print(f"Replies are {_OPEN}in double brackets{_CLOSE}. In {args.lmbda:.0%} of steps the last is sampled anew.")
    else:
        print(f"Trained tokens are {_OPEN}in double brackets{_CLOSE}.")
    for number, row in enumerate(itertools.islice(rows, count), 1):
        titles = [f"Row {number}"] if row.rejected is None else [f"Pair {number}, chosen", f"Pair {number}, rejected"]
        if STAGES[args.stage].rows == "labelled":
            titles = [f"Row {number}, labelled {str(row.columns[LABEL]).lower()}"]
        for title, document in zip(titles, row.documents, strict=True):
            print(f"\n--- {title}: {len(document):,} tokens, {document.targets:,} trained ---")
            print(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], _bracketed(document, tokenizer)))
    subject = "Rows" if isinstance(rows, Rows) else "The stream's first rows"
    print(f"\n{subject}: {summary(rows.counts, args)}.")
    if isinstance(rows, Rows) and args.stage == "dpo":
        print(f"Training on {len(rows):,} pairs; the longest side has {rows.lengths.max():,} tokens.")
    elif isinstance(rows, Rows):
        tokens, longest = rows.lengths.sum(), rows.lengths.max()
        print(f"Training on {len(rows):,} rows of {tokens:,} tokens; the longest has {longest:,}.")


def _bracketed(row: Row, tokenizer: Any) -> str:
    pieces = []
    tokens = zip(row.input_ids.tolist(), row.labels.tolist(), strict=True)
    for trained, group in itertools.groupby(tokens, lambda token: token[1] != IGNORED):
        ids = [token for token, _ in group]
        text = " ".join(map(str, ids)) if tokenizer is None else tokenizer.decode(ids)
        if row.has_images:
            text = _REPEATED_TAG.sub(lambda run: f"{run[1]}*{len(run[0]) // len(run[1])}", text)
        pieces.append(f"{_OPEN}{text}{_CLOSE}" if trained else text)
    return (" " if tokenizer is None else "").join(pieces)
