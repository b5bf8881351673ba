"""What the layers that mix tokens, attention and scans, are told of a batch, and which kernels they may use."""

from collections.abc import Collection
from typing import Any

import torch
from transformers import PreTrainedModel

from horizon.data.batch import Batch
from horizon.model import attention, kernel_checks, scans, traits
from horizon.model.documents import Documents


class Mixing:
    """One model's, on one device, where the `trusted` kinds of kernel have passed their checks."""

    def __init__(
        self, model: PreTrainedModel, device: torch.device, trusted: Collection[str], *, full_determinism: bool
    ) -> None:
        self.always: dict[str, Any] = {"plain_scans": True} if any(map(scans.could_call_fla, model.modules())) else {}
        """The arguments of every pass, also of one with a cache. See Note [Scan functions]."""
        self._device = device
        self._has_tiles, self._has_scan_kernel = kernel_checks.ATTENTION in trusted, kernel_checks.SCAN in trusted
        self._scans = any(map(scans.is_delta_net, model.modules()))
        self._same_masks = full_determinism and traits.drops_attention(model.config)
        covered = self._has_tiles or not any(heads.needs_tiles for heads in attention.all_heads(model))
        self._attends_in_graph = (
            attention.kernels_run(device, model.dtype) and attention.suits_kernels(model) and covered
        )

    def leaves_graph(self, *, flat: bool) -> bool:
        """Whether some layer runs its documents in buckets, which no compiled graph can hold."""
        return (flat and not self._attends_in_graph) or (self._scans and not self._has_scan_kernel)

    def arguments(self, batch: Batch) -> dict[str, Any]:
        """For the model's forward, which hands them on to every layer."""
        arguments = dict(self.always)
        if batch.flat:
            options = {"has_kernel": self._has_tiles, "each_alone": self._same_masks}
            arguments["documents"] = Documents(batch.lengths, self._device, **options)
        if self._scans:
            rows, width = batch.labels.shape
            lengths = batch.lengths if batch.flat else [width] * rows
            arguments["scanned"] = scans.ScannedDocuments(lengths, self._device, has_kernel=self._has_scan_kernel)
        return arguments
