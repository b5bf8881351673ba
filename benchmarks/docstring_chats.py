"""Chat rows of real English that need no download: the standard library's docstrings, as answers."""

import ast
import math
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path

_QUESTIONS = (
    "What does {name} do?",
    "Explain {name} from Python's standard library.",
    "Write the documentation of {name}.",
    "I came across {name} in some code that I have to maintain. What should I know about it?",
    "Describe {name} to a programmer who has never used it, and mention anything that is easy to get wrong.",
)
_MEDIAN_WORDS, _MOST_WORDS = 32, 300
"""Of an answer. Most of an instruction set's answers are a few sentences, and some are a page."""


def chats(count: int) -> list[dict[str, list[dict[str, str]]]]:
    """The same for one version of Python. Answers have log-normal lengths, and none comes twice."""
    generator = random.Random(0)
    names = {text: name for name, text in _docstrings()}
    unused = [(len(text.split()), text) for text in names]
    if count > len(unused):
        raise ValueError(f"The standard library has {len(unused)} docstrings, and {count} rows are needed")
    generator.shuffle(unused)
    rows = []
    for _ in range(count):
        words = min(_MOST_WORDS, generator.lognormvariate(math.log(_MEDIAN_WORDS), 0.9))
        _, answer = unused.pop(min((abs(size - words), index) for index, (size, _) in enumerate(unused))[1])
        question = generator.choice(_QUESTIONS).format(name=names[answer])
        rows.append({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})
    return rows


def _docstrings() -> Iterator[tuple[str, str]]:
    """Names, and their prose on one line."""
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.parse(path.read_bytes()).body:
            for part in (node, *(node.body if isinstance(node, ast.ClassDef) else ())):
                if isinstance(part, ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(part)):
                    owner = "" if part is node else f"{node.name}."
                    if prose := " ".join(text.partition(">>>")[0].split()):
                        yield f"{path.stem}.{owner}{part.name}", prose
