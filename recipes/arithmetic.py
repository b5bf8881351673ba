"""The reward of arithmetic.yaml. Run this file to write that recipe's prompts into data/arithmetic/."""

import itertools
import json
import random
import re
from pathlib import Path

HELD_OUT_PAIRS = 64


def correct(completions, answer, **kwargs):
    """1 if the last number in the reply is the answer, and 0 otherwise."""
    numbers = [re.findall(r"-?\d+(?:\.\d+)?", completion[0]["content"]) for completion in completions]
    return [float(found[-1:] == [str(wanted)]) for found, wanted in zip(numbers, answer, strict=True)]


def row(a, b):
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}]
    return {"prompt": prompt, "answer": a + b}


def write_data(folder):
    """A pair of numbers that is held out is not trained on in either order."""
    pairs = list(itertools.combinations(range(2, 30), 2))
    random.Random(0).shuffle(pairs)
    folder.mkdir(parents=True, exist_ok=True)
    for name, chosen in (("eval", pairs[:HELD_OUT_PAIRS]), ("train", pairs[HELD_OUT_PAIRS:])):
        rows = [row(*ordered) for pair in chosen for ordered in (pair, pair[::-1])]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))


if __name__ == "__main__":
    write_data(Path("data/arithmetic"))
