"""Generating from one streamed model: sharing the prompts out, planning, and running the rows."""

import functools
import logging
from collections.abc import Mapping, Sequence

import torch

from horizon.dp import Ranks
from horizon.errors import HorizonError, LogitsError, UsageError
from horizon.generate.cache import RowCache, size_of
from horizon.generate.gate import check_model
from horizon.generate.limits import check_request
from horizon.generate.passes import Decoder, Prefill, prefill
from horizon.generate.rows import Prompt, Rows
from horizon.generate.sampling import Reply, Sampling
from horizon.plan import Hardware
from horizon.plan.generation import GenerationPlan, GenerationPlanner, Request
from horizon.stream.model import StreamedModel

logger = logging.getLogger(__name__)

_SHARE_AFTER_OOM = 0.7
_RECORDED_TOKENS = 8
"""Shorter replies would not repay recording a CUDA graph."""


class Generator:
    """Samples replies from the weights that are in a streamed model's store. It holds device memory only in a call."""

    def __init__(self, model: StreamedModel, hardware: Hardware, ranks: Ranks) -> None:
        self._model, self._hardware, self._ranks = model, hardware, ranks
        self._records_steps = model.blueprint.on_gpu and not model.blueprint.args.offload.synchronous
        self._budget_share = 1.0
        """It falls each time that the device runs out of memory."""
        self.last_plan: GenerationPlan | None = None

    def generate(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling, seed: Sequence[int], budget_bytes: int
    ) -> list[Reply]:
        """Every rank passes all the prompts, and gets all the replies. Equal prompts go to one rank."""
        check_request(self._model.blueprint, prompts, sampling)
        indices: dict[Prompt, list[int]] = {}
        for index, prompt in enumerate(prompts):
            indices.setdefault(tuple(map(int, prompt)), []).append(index)
        distinct = list(indices)
        own = self._ranks.partition([len(indices[each]) * (len(each) + sampling.max_new_tokens) for each in distinct])
        share = {distinct[index]: indices[distinct[index]] for index in own}
        try:
            with self._ranks.without_timeout():
                replies, failure = self._generate_share(share, sampling, seed, budget_bytes) if share else {}, None
        except LogitsError as error:
            replies, failure = {}, str(error)
        parts, failures = zip(*self._ranks.gather((replies, failure)), strict=True)
        if failure := next(filter(None, failures), None):
            raise LogitsError(failure)  # On all ranks, since it takes all to end a diverged run.
        replies = {index: reply for part in parts for index, reply in part.items()}
        return [replies[index] for index in range(len(prompts))]

    def _generate_share(
        self, indices: Mapping[Prompt, Sequence[int]], sampling: Sampling, seed: Sequence[int], budget_bytes: int
    ) -> dict[int, Reply]:
        count, longest = sum(map(len, indices.values())), max(map(len, indices))
        request = Request(count, len(indices), longest, sampling.max_new_tokens, sampling.sorts)
        while True:
            plan = self._plan(request, int(self._budget_share * budget_bytes))
            if self.last_plan is None:
                moved = f"{plan.streamed_bytes / 2**30:.3g} GiB of the weights stream for each token"
                where = moved if plan.streamed_bytes else "all the weights stay on the device"
                logger.info("Generating %d of %d replies at a time, while %s.", plan.rows, count, where)
            self.last_plan = plan
            try:
                return self._run(plan, indices, sampling, seed)
            except torch.OutOfMemoryError:
                self._budget_share *= _SHARE_AFTER_OOM
            smaller_gib = self._budget_share * budget_bytes / 2**30
            logger.warning("The GPU ran out of memory. Generating again, planned for %.1f GiB.", smaller_gib)

    @functools.cached_property
    def _sample(self) -> Prefill:
        """One token, read by the model, which shows what its layers cache. No configuration says that reliably."""
        self._model.finish_compiling()  # The check draws from torch's generator, which the compiler saves and restores.
        check_model(self._model.blueprint)
        try:
            with self._model.inference(frozenset()) as inference:
                return prefill(inference, [[0]])
        except torch.OutOfMemoryError as error:
            raise UsageError("The GPU has no room for even two of the model's layers: allow more memory") from error

    def _plan(self, request: Request, budget_bytes: int) -> GenerationPlan:
        planner = GenerationPlanner(self._model.blueprint, self._hardware, size_of(self._sample.cache))
        plan = planner.choose(request, budget_bytes)
        if not planner.fits(plan, budget_bytes):
            raise (UsageError if self._budget_share == 1 else HorizonError)(
                f"One reply of {request.max_new_tokens:,} tokens to a prompt of {request.longest_prompt:,} needs "
                f"{plan.device_bytes / 2**30:.3g} GiB on the device, which does not fit in {budget_bytes / 2**30:.3g}: "
                "ask for fewer new tokens, shorten the prompt, or allow more GPU memory"
            )
        return plan

    def _run(
        self, plan: GenerationPlan, indices: Mapping[Prompt, Sequence[int]], sampling: Sampling, seed: Sequence[int]
    ) -> dict[int, Reply]:
        blueprint = self._model.blueprint
        with self._model.inference(plan.resident_units) as inference:
            cache = RowCache(self._sample.cache, plan.rows, plan.width, blueprint.device)
            decoder = Decoder(inference, cache, self._sample.layer_of, sampling, compiled=blueprint.fused)
            # A graph holds the weights' addresses. If they stream, their upload takes longer than the launches anyway.
            if self._records_steps and not inference.streams_weights and sampling.max_new_tokens >= _RECORDED_TOKENS:
                self._records_steps = decoder.record_steps()
                if not self._records_steps:
                    logger.info("The model's forward waits for the GPU, so it generates without a CUDA graph.")
            return Rows(decoder, functools.partial(prefill, inference), plan, sampling, seed, indices).generate()
