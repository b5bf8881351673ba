"""What a teacher's pass leaves for the student's: its head's input, which gives its logits a chunk at a time."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from horizon.data.batch import Batch
from horizon.data.row import Row
from horizon.model.head import HeadPass, LogitsProbe
from horizon.model.losses import HeadLoss, HeadOutput


class TeacherStates(HeadLoss):
    """The teacher's hidden states at each target of this rank's rows. They wait in host memory.

    It is filled by standing in for the loss in the teacher's pass. Every copy is on the device's current stream, as
    the compute of both models is, and the host never reads the states. So nothing here has to wait.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """The head's parameters, in the teacher's store."""
        self._head_on_host = weight, bias
        self._head: tuple[Tensor, Tensor | None] | None = None
        self._probe: LogitsProbe | None = None
        self._states: dict[Row, Tensor] = {}

    def __call__(self, head: HeadPass, batch: Batch) -> HeadOutput:
        states = head.target_states()
        on_host = torch.empty(states.shape, dtype=states.dtype, pin_memory=states.is_cuda)
        on_host.copy_(states, non_blocking=True)
        counts = [row.targets for row in batch.rows]
        self._states.update(zip(batch.rows, on_host.split(counts), strict=True))
        if self._probe is None:
            self._probe = head.probe.detached_copy()
        nothing = torch.zeros((), device=states.device)
        return HeadOutput(nothing, nothing, None)

    def logits_of(self, batch: Batch, device: torch.device) -> Callable[[slice], Tensor]:
        """A function from a stretch of the student's batch's targets to the teacher's logits for them."""
        if self._head is None:
            weight, bias = self._head_on_host
            self._head = weight.to(device, non_blocking=True), bias if bias is None else bias.to(device)
        (weight, bias), probe, parts = self._head, self._probe, [self._states[row] for row in batch.rows]
        assert probe is not None
        states = parts[0].new_empty((batch.targets, parts[0].shape[1]), device=device)
        for place, part in zip(states.split([len(part) for part in parts]), parts, strict=True):
            place.copy_(part, non_blocking=True)
        return lambda chunk: probe.replay(nn.functional.linear(states[chunk], weight, bias)[None])[0]

    def free_head(self) -> None:
        """Its copy on the device, which `logits_of` makes again."""
        self._head = None
