"""The user's reward functions: finding them, calling them as TRL does, and checking what they return."""

import asyncio
import importlib
import inspect
import math
import re
import sys
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from horizon.config import TrainingArguments
from horizon.data.row import brief
from horizon.errors import HorizonError, UsageError, first_paragraph
from horizon.objectives.custom import check_metric_name

RewardFunction = Callable[..., Any]
"""From `prompts`, `completions`, `completion_ids` and the rows' columns, to a number or None for each reply."""

_OWN_METRICS = re.compile(
    "loss|reward|reward_std|frac_reward_zero_std|kl|entropy|samples|(completions|clip_ratio|sampling)/.*"
)


@dataclass
class Scores:
    """What the reward functions made of some replies."""

    rewards: np.ndarray
    """float64 [replies, functions], with NaN where a function does not apply."""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """What they passed to `log_metric`."""
    extras: list[dict[str, str]] = field(default_factory=list)
    """What they passed to `log_extra`, for each reply."""


class Rewards:
    """A run's reward functions, with their names and weights."""

    def __init__(self, args: TrainingArguments, given: Any) -> None:
        """`given` is a function or a dotted name, or a list of them. It replaces `args.reward_funcs`."""
        listed = args.reward_funcs if given is None else given if isinstance(given, list | tuple) else [given]
        if not listed:
            raise UsageError("stage: grpo needs a reward: set reward_funcs, or pass reward_funcs to the Trainer")
        self._functions = [_checked(_imported(each) if isinstance(each, str) else each) for each in listed]
        names = [name_of(function) for function in self._functions]
        self.names = [name if names.count(name) == 1 else f"{name}_{n}" for n, name in enumerate(names, 1)]
        self.metric_names = [f"rewards/{name}/{figure}" for name in self.names for figure in ("mean", "std")]
        if args.reward_weights is not None and len(args.reward_weights) != len(names):
            raise UsageError(
                f"reward_weights has {len(args.reward_weights)} entries, and reward_funcs {len(names)}: "
                "give one for each"
            )
        self.weights = np.array(args.reward_weights or [1.0] * len(names))
        # One loop for the whole run, since an asynchronous client belongs to the loop that first used it.
        self._loop = asyncio.new_event_loop()
        weakref.finalize(self, self._loop.close)

    def score(self, arguments: Mapping[str, list[Any]], trainer_state: Any) -> Scores:
        """`arguments` has a list for each keyword, with a value for each reply."""
        count, metrics = len(arguments["completions"]), defaultdict[str, list[float]](list)
        extras = defaultdict[str, list[Any]](list)
        options = {
            "trainer_state": trainer_state,
            "log_metric": lambda name, value: metrics[_free_name(name, self.metric_names)].append(float(value)),
            "log_extra": lambda column, values: extras[str(column)].extend(values),
        }
        results = {}
        for name, function in zip(self.names, self._functions, strict=True):
            with naming_failures(f"The reward function {name}"):
                # Copies, since a function that changed a row in place would change it for every later epoch.
                results[name] = function(**{key: copies(values) for key, values in arguments.items()} | options)
        if waiting := {name: result for name, result in results.items() if inspect.isawaitable(result)}:
            with ThreadPoolExecutor(1) as thread:  # This thread may be running a notebook's loop.
                results |= thread.submit(self._loop.run_until_complete, _awaited(waiting)).result()
        rewards = np.array([_as_numbers(name, results[name], count) for name in self.names]).T
        shown = [{key: str(values[i]) for key, values in extras.items() if i < len(values)} for i in range(count)]
        return Scores(rewards, dict(metrics), shown)


@contextmanager
def naming_failures(subject: str) -> Iterator[None]:
    """For a call of the user's code. The command prints no traceback, so the message says where it failed."""
    try:
        yield
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        # A reward may run a reply's code, whose exit() must not pass for the end, or await a task that was cancelled.
        frames = traceback.extract_tb(error.__traceback__)[2:]
        place = f" at {Path(frames[0].filename).name}, line {frames[0].lineno}" if frames else ""
        raise HorizonError(f"{subject} raised {type(error).__name__}{place}: {first_paragraph(error)}") from error


def name_of(function: Any) -> str:
    """That of the function inside a `functools.partial`, or of a callable object's class."""
    while not hasattr(function, "__name__") and hasattr(function, "func"):
        function = function.func
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def by_column(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A list for each column, with None where a row lacks it."""
    keys = dict.fromkeys(key for row in rows for key in row if isinstance(key, str))
    return {key: [row.get(key) for row in rows] for key in keys}


def copies(values: list[Any]) -> list[Any]:
    """A group's replies share their row. Only plain containers are copied, as a column may hold anything."""
    return [_copy(value) for value in values]


def _copy(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    return copies(value) if type(value) is list else value


def _imported(dotted: str) -> Any:
    module_name, _, name = dotted.rpartition(".")
    if not (module_name and all(part.isidentifier() for part in dotted.split("."))):
        raise UsageError(
            f"reward_funcs has {brief(dotted)}, which names no function, and Horizon does not offer reward models: "
            "write MODULE.FUNCTION, such as rewards.correct for rewards.py in the working directory"
        )
    folder = str(Path.cwd())
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}.")
        fix = f"put {module_name.replace('.', '/')}.py in {folder}" if missing else "mend that module"
        cause = f"{type(error).__name__}: {first_paragraph(error)}"
        raise UsageError(f"reward_funcs has {dotted}, which cannot be imported ({cause}): {fix}") from error
    finally:
        sys.path.remove(folder)
    if not hasattr(module, name):
        raise UsageError(f"reward_funcs has {dotted}, but {module_name} has no {name}: correct the name")
    return getattr(module, name)


def _checked(function: Any) -> RewardFunction:
    if isinstance(function, torch.nn.Module):
        raise UsageError("Horizon does not offer reward models: pass a function that calls yours and gives its scores")
    if not callable(function):
        raise UsageError(f"reward_funcs has {brief(function)}, which cannot be called: pass a function")
    if not takes_any_keyword(function):
        raise UsageError(
            f"The reward function {name_of(function)} is also given arguments that it does not name: add **kwargs"
        )
    return function


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    try:
        return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return True  # It has no signature to read, so its first call will tell.


async def _awaited(waiting: dict[str, Any]) -> dict[str, Any]:
    async def wait_for(name: str) -> Any:
        with naming_failures(f"The reward function {name}"):
            return await waiting[name]

    results = await asyncio.gather(*map(wait_for, waiting), return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return dict(zip(waiting, results, strict=True))


def _free_name(name: Any, taken: Sequence[str]) -> str:
    if _OWN_METRICS.fullmatch(check_metric_name(name, "log_metric")) or name in taken:
        raise UsageError(f"log_metric cannot name a metric {name!r}, which is one of GRPO's own: rename it")
    return name


def _as_numbers(name: str, result: Any, count: int) -> list[float]:
    def refusal(given: str) -> UsageError:
        return UsageError(
            f"The reward function {name} gave {given}: return a list with a number for each reply, "
            "or None where it does not apply"
        )

    result = result.tolist() if hasattr(result, "tolist") else result
    if isinstance(result, Iterator):
        with naming_failures(f"The reward function {name}"):
            result = list(result)
    if not isinstance(result, Sequence) or isinstance(result, str | bytes):
        raise refusal(brief(result))
    if len(result) != count:
        raise refusal(f"{len(result)} values for {count} replies")
    numbers = []
    for index, value in enumerate(result):
        try:
            # Text is refused even where it spells a number: it is more likely the answer than its score.
            number = math.nan if value is None else math.inf if isinstance(value, str | bytes) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.inf
        if math.isinf(number):
            raise refusal(f"{brief(value)} for reply {index + 1}")
        numbers.append(number)
    return numbers
