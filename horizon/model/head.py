"""The loss head, run on chunks of target tokens so that the full logits never exist."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from horizon.data.batch import IGNORED

_Operation = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
ChunkGradient = Callable[[slice, Tensor], tuple[Tensor, Tensor, Tensor]]
"""From some targets and their logits: each one's log-probability, whether it is the likeliest, and the gradient."""


class LogitsProbe(Tensor):
    """A stand-in for the logits, which records what the model's forward does to them after the head.

    Replaying the record on each chunk keeps soft caps and multipliers exactly as the model wrote them.
    """

    operations: list[_Operation]
    """Shared by a probe and all that derive from it."""
    position: int
    """Which value of the replay this is: 0 for the head's output, n for the result of the nth operation."""

    @staticmethod
    def wrap(tensor: Tensor, operations: list[_Operation]) -> "LogitsProbe":
        probe = tensor.as_subclass(LogitsProbe)
        probe.operations, probe.position = operations, len(operations)
        return probe

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor) and func is not Tensor.__setitem__:
                return result
            operations = next(leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, cls)).operations
            operations.append((func, *pytree.tree_map_only(cls, lambda probe: _Value(probe.position), (args, kwargs))))
            return result if result is None else cls.wrap(result, operations)

    def detached_copy(self) -> "LogitsProbe":
        """One that can be replayed after the pass, when any parameters that it read are no longer bound."""
        operations = pytree.tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), self.operations)
        probe = LogitsProbe.wrap(torch.empty(0), operations)
        probe.position = self.position
        return probe

    def replay(self, logits: Tensor) -> Tensor:
        values = [logits]
        for func, *arguments in self.operations:
            args, kwargs = pytree.tree_map_only(_Value, lambda value: values[value.position], arguments)
            values.append(func(*args, **kwargs))
        return values[self.position]


@dataclass(frozen=True)
class _Value:
    """A reference to a probe, among a recorded operation's arguments."""

    position: int


@dataclass
class Targets:
    """The positions whose next token is a target."""

    positions: Tensor
    """Flat indices into [rows, length]."""
    tokens: Tensor

    @staticmethod
    def of(labels: Tensor, device: torch.device) -> "Targets":
        following = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED).flatten()
        positions = (following != IGNORED).nonzero().squeeze(1)
        return Targets(positions.to(device, non_blocking=True), following[positions].to(device, non_blocking=True))


def log_probabilities(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's log-probability, and whether it is the likeliest."""
    scores = logits.gather(1, tokens[:, None]).squeeze(1).float() - logits.float().logsumexp(1)
    return scores, logits.argmax(1) == tokens


def log_probabilities_and_gradient(logits: Tensor, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same, and the gradient of `(weights * log-probabilities).sum()` with respect to the logits."""
    normalised = logits.float().log_softmax(1)
    is_target = torch.arange(logits.shape[1], device=logits.device) == tokens[:, None]
    gradient = (is_target.float() - normalised.exp()) * weights[:, None]
    return normalised.gather(1, tokens[:, None]).squeeze(1), logits.argmax(1) == tokens, gradient.to(logits.dtype)


def tempered_log_probabilities(logits: Tensor, tokens: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's log-probability at its temperature, and the entropy of the distribution that it came from."""
    normalised = (logits.float() / temperatures[:, None]).log_softmax(1)
    # A model may rule a token out with -inf, which times a probability of 0 is NaN.
    entropies = -(normalised.exp() * normalised.clamp(min=torch.finfo(torch.float32).min)).sum(1)
    return normalised.gather(1, tokens[:, None]).squeeze(1), entropies


def tempered_gradient(logits: Tensor, tokens: Tensor, weights: Tensor, temperatures: Tensor) -> tuple[Tensor, ...]:
    """`log_probabilities_and_gradient` at these temperatures, which divide in fp32 so as not to round twice."""
    scaled = logits.float() / temperatures[:, None]
    scores, correct, gradient = log_probabilities_and_gradient(scaled, tokens, weights / temperatures)
    return scores, correct, gradient.to(logits.dtype)


@dataclass
class HeadInput:
    """The head's input for one micro-batch: what the model's forward leaves for the loss."""

    hidden: Tensor
    probe: LogitsProbe
    targets: Targets
    router_loss: Tensor | None


class Head:
    """The model's linear head, and the kernels that turn its logits into log-probabilities."""

    def __init__(self, linear: nn.Linear, fuse: Callable[[Any], Any]) -> None:
        self.linear = linear
        self.score = _for_any_length(log_probabilities, fuse)
        self.score_with_gradient = _for_any_length(log_probabilities_and_gradient, fuse)
        self.tempered_score = _for_any_length(tempered_log_probabilities, fuse)
        self.tempered_score_with_gradient = _for_any_length(tempered_gradient, fuse)
        self.kernel_of = functools.cache(functools.partial(_for_any_length, fuse=fuse))
        """The same for another function of tensors that each have one entry for a target."""


class HeadPass:
    """One micro-batch at the head, whose weights are bound. `accumulator` gives the fp32 sum of a weight's gradient."""

    def __init__(
        self, head: Head, given: HeadInput, chunk_tokens: int, accumulator: Callable[[Tensor], Tensor]
    ) -> None:
        self._head, self.probe, self._accumulator, self.targets = head, given.probe, accumulator, given.targets
        self._given, self._chunk_tokens, self.kernel_of = given, chunk_tokens, head.kernel_of
        self._shape, self._rows = given.hidden.shape, given.hidden.detach().flatten(0, 1)
        starts = range(0, len(self.targets.tokens), chunk_tokens)
        self._chunks = [slice(start, start + chunk_tokens) for start in starts]
        self.correct = torch.zeros_like(self.targets.tokens, dtype=torch.bool)
        """Whether each target is the likeliest token. Either pass fills it in."""

    def with_targets(self, targets: Targets) -> "HeadPass":
        """The same micro-batch, for scoring other tokens of it."""
        return HeadPass(self._head, replace(self._given, targets=targets), self._chunk_tokens, self._accumulator)

    def forward(self) -> Tensor:
        """The log-probability of each target."""
        return self.forward_with(lambda chunk, logits: self._head.score(logits, self.targets.tokens[chunk]))

    @torch.no_grad()
    def forward_at(self, temperature: float) -> tuple[Tensor, Tensor]:
        """The log-probability of each target once the logits are divided by `temperature`, and the entropy there."""
        scores, entropies = (torch.empty(len(self.targets.tokens), device=self._rows.device) for _ in range(2))
        for chunk in self._chunks:
            scores[chunk], entropies[chunk] = self._head.tempered_score(
                self._logits(chunk), self.targets.tokens[chunk], torch.full_like(scores[chunk], temperature)
            )
        return scores, entropies

    @torch.no_grad()
    def forward_with(self, score: Callable[[slice, Tensor], tuple[Tensor, Tensor]]) -> Tensor:
        """`forward`, for a loss that reads each chunk's whole logits. It gives what `log_probabilities` does."""
        result = torch.empty(len(self.targets.tokens), device=self._rows.device)
        for chunk in self._chunks:
            result[chunk], self.correct[chunk] = score(chunk, self._logits(chunk))
        return result

    def backward(self, weights: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and the hidden states' gradient of their sum under `weights`."""

        def score(chunk: slice, logits: Tensor) -> Any:
            tokens = self.targets.tokens[chunk]
            if temperature == 1:
                return self._head.score_with_gradient(logits, tokens, weights[chunk])
            temperatures = torch.full_like(weights[chunk], temperature)
            return self._head.tempered_score_with_gradient(logits, tokens, weights[chunk], temperatures)

        return self.backward_with(score)

    @torch.no_grad()
    def backward_with(self, score: ChunkGradient) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and the hidden states' gradient of any loss of the logits."""
        weight, bias, targets = self._head.linear.weight, self._head.linear.bias, self.targets
        result, rows_gradient = torch.empty_like(targets.tokens, dtype=torch.float32), torch.zeros_like(self._rows)
        for parameter in () if self._chunks else self._head.linear.parameters():
            if parameter.requires_grad:
                self._accumulator(parameter)  # Without targets its gradient is zero, which AdamW still steps on.
        for chunk in self._chunks:
            inputs = self._rows[targets.positions[chunk]]
            result[chunk], self.correct[chunk], gradient = self._logits_gradient(
                inputs, functools.partial(score, chunk)
            )
            rows_gradient[targets.positions[chunk]] = gradient @ weight
            if weight.requires_grad:
                _add_matmul(self._accumulator(weight), gradient.T, inputs)
            if bias is not None and bias.requires_grad:
                self._accumulator(bias).add_(gradient.sum(0, dtype=torch.float32))
            del gradient  # or it would still be held while the next chunk's logits are made
        return result, rows_gradient.view(self._shape)

    def target_states(self) -> Tensor:
        """The head's input for each target."""
        return self._rows[self.targets.positions]

    def aligned(self, scores: Tensor) -> Tensor:
        """From one value for each target to [rows, length], aligned with the labels and zero elsewhere."""
        return scores.new_zeros(len(self._rows)).index_put((self.targets.positions + 1,), scores).view(self._shape[:-1])

    def _head_output(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self._head.linear.weight, self._head.linear.bias)[None]

    def _logits(self, chunk: slice) -> Tensor:
        return self.probe.replay(self._head_output(self._rows[self.targets.positions[chunk]]))[0]

    def _logits_gradient(self, inputs: Tensor, score: Callable[[Tensor], Any]) -> Any:
        raw = self._head_output(inputs)
        if not self.probe.operations:
            return score(raw[0])
        with torch.enable_grad():
            logits = self.probe.replay(raw.requires_grad_().clone())[0]  # a clone, since the model may work in place
        result, correct, gradient = score(logits)
        return result, correct, torch.autograd.grad(logits, raw, gradient)[0][0]


def _for_any_length(function: Callable[..., Any], fuse: Callable[[Any], Any]) -> Callable[..., Any]:
    """Let one compiled kernel serve chunks of every length."""
    fused = fuse(function)

    def call(*tensors: Tensor) -> Any:
        detached = [tensor.detach() for tensor in tensors]
        for tensor in detached:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        # The compiler would make a graph of its own for a length of one.
        return (fused if len(detached[0]) > 1 else function)(*detached)

    return call


def _add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
