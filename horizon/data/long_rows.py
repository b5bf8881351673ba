"""Making rows fit max_length."""

import numpy as np

from horizon.data.batch import IGNORED
from horizon.data.row import TOKEN_TYPES, Row


def cut(row: Row, length: int) -> Row:
    inputs = {name: value[:length] if name in TOKEN_TYPES else value for name, value in row.inputs.items()}
    return Row(row.input_ids[:length], row.labels[:length], row.images, inputs, prompt_end=row.prompt_end)


def split(row: Row, length: int, prefix: list[int]) -> list[Row]:
    """Rows of at most `length` tokens, which each start with the special tokens of `prefix`, as `row` does.

    A row's first token is never a target, so each piece repeats the last token of the one before. Every target is then
    trained exactly once.
    """
    head = np.array(prefix if length > len(prefix) + 1 else [], np.int64)
    room = length - len(head)
    pieces = [Row(row.input_ids[:length], row.labels[:length].copy())]
    for start in range(length - 1, len(row) - 1, max(room - 1, 1)):
        ids, labels = row.input_ids[start : start + room], row.labels[start + 1 : start + room]
        pieces.append(Row(np.r_[head, ids], np.r_[np.full(len(head) + 1, IGNORED), labels]))
    return pieces
