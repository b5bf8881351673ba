"""Planning generation: how many rows are generated at once, and which weights stay on the device meanwhile.

Rows and weights compete for the same memory. More rows share each upload, and more weights make it shorter.
"""

import heapq
from dataclasses import dataclass

from horizon.model.attention import own_attention
from horizon.model.blueprint import Blueprint
from horizon.model.span_attention import step_attention
from horizon.plan.hardware import Hardware
from horizon.plan.memory import USABLE_SHARE
from horizon.store import Unit

_MAX_ROWS = 1024
_MAX_PREFILL_ROWS = 64
_GPU_PREFILL_TOKENS, _CPU_PREFILL_TOKENS = 8192, 2048
"""Of one batch of prompts. Larger ones are no faster."""
_PREFILL_SHARE = 1 / 6
"""The most of the budget that reading prompts takes, unless the longest needs more by itself."""
_GPU_WORKSPACE_BYTES = 256 << 20
_COLUMN_MULTIPLE = 16
_BYTES_PER_LOGIT, _BYTES_PER_SORTED_LOGIT = 20, 64
_LAUNCH_SECONDS = 5e-4
"""An estimate of the time to launch one block's kernels, which a pass that streams cannot leave to a CUDA graph."""
_STREAMING_PENALTY = 1.1
"""So that a plan which streams loses a near tie."""
_GOLDEN_RATIO = 0.6180339887


@dataclass(frozen=True)
class CacheSize:
    """What a model caches for each token and for each row, in all its layers and in the largest."""

    token_bytes: int
    layer_token_bytes: int
    state_bytes: int
    layer_state_bytes: int


@dataclass(frozen=True)
class Request:
    """One rank's part of a call to generate."""

    replies: int
    distinct_prompts: int
    longest_prompt: int
    max_new_tokens: int
    sorts: bool


@dataclass(frozen=True)
class GenerationPlan:
    """The sizes and the placement for one call to generate."""

    rows: int
    width: int
    """The cache's columns."""
    prefill_rows: int
    prefill_tokens: int
    """The most prompts, and tokens with padding, that are read in one batch."""
    resident_units: frozenset[str]
    streamed_bytes: int = 0
    """What is uploaded for each step."""
    device_bytes: int = 0


class GenerationPlanner:
    """Chooses the plan that is predicted to finish soonest, if every reply runs to its limit."""

    def __init__(self, blueprint: Blueprint, hardware: Hardware, cache: CacheSize) -> None:
        self._hardware, self._cache, self._costs = hardware, cache, blueprint.costs
        self._element_bytes = 2 if blueprint.bf16 else 4
        self._fixed_bytes = blueprint.layout.units[0].weight_bytes + _GPU_WORKSPACE_BYTES * hardware.on_gpu
        self._fixed_bytes += blueprint.layout.expanded_bytes
        self._blocks = self._costs.text_blocks
        names = {block.name for block in self._blocks}
        tables = [unit for unit in blueprint.text_units if unit.name not in names]
        # The tables come first, since streaming one would need a larger slot. Any first part of the blocks in this
        # order is spread evenly through the model, so that the link is busy while the resident ones run.
        blocks = [unit for unit in blueprint.text_units if unit.name in names]
        self._units = tables + sorted(blocks, key=lambda unit: unit.index * _GOLDEN_RATIO % 1)
        config = blueprint.config.get_text_config()
        masked = step_attention(blueprint.skeleton) == own_attention(blueprint.skeleton)
        latent_width = self._costs.heads * getattr(config, "qk_head_dim", 0)
        self._expanded_width = 4 * latent_width or 3 * self._costs.attention_width * masked
        """The elements that attention makes of each cached token, if it repeats or decompresses the keys and values."""

    def choose(self, request: Request, budget_bytes: int) -> GenerationPlan:
        """The smallest plan if none fits."""
        usable_bytes = int(USABLE_SHARE * budget_bytes)
        limits = {min(round(2 ** (step / 8)), _MAX_ROWS) for step in range(8 * _MAX_ROWS.bit_length())}
        rounds = sorted({-(-request.replies // limit) for limit in limits})
        plans = [self._plan(request, -(-request.replies // count), usable_bytes) for count in rounds]
        fitting = [plan for plan in plans if self.fits(plan, budget_bytes)]
        return min(fitting, key=lambda plan: self._seconds(plan, request), default=plans[-1])

    @staticmethod
    def fits(plan: GenerationPlan, budget_bytes: int) -> bool:
        return plan.device_bytes <= USABLE_SHARE * budget_bytes

    def _plan(self, request: Request, rows: int, usable_bytes: int) -> GenerationPlan:
        width = request.longest_prompt + request.max_new_tokens
        if rows < request.replies:
            width += width // 8  # The cache then has to be moved left only this seldom. See Note [One column].
        width += -width % _COLUMN_MULTIPLE
        prompts = min(rows, request.distinct_prompts, _MAX_PREFILL_ROWS)
        tokens = _GPU_PREFILL_TOKENS if self._hardware.on_gpu else _CPU_PREFILL_TOKENS
        tokens = min(tokens, prompts * request.longest_prompt)
        while tokens > 1 and self._prefill_bytes(request, prompts, tokens) > _PREFILL_SHARE * usable_bytes:
            prompts, tokens = -(-prompts // 2), tokens // 2
        tokens = max(tokens, request.longest_prompt)
        taken = (
            self._fixed_bytes + self._prefill_bytes(request, prompts, tokens) + rows * self._row_bytes(request, width)
        )
        streamed = self._streamed(usable_bytes - taken)
        resident = frozenset(unit.name for unit in self._units if unit not in streamed)
        streamed_bytes = sum(unit.weight_bytes for unit in streamed)
        return GenerationPlan(
            rows, width, prompts, tokens, resident, streamed_bytes, taken + self._weight_bytes(streamed)
        )

    def _streamed(self, room_bytes: int) -> set[Unit]:
        streamed = set(self._units)
        for unit in self._units:
            if self._weight_bytes(streamed - {unit}) <= room_bytes:
                streamed.remove(unit)
        return streamed

    def _weight_bytes(self, streamed: set[Unit]) -> int:
        slots = heapq.nlargest(2, (unit.weight_bytes for unit in streamed))
        return sum(unit.weight_bytes for unit in self._units if unit not in streamed) + sum(slots)

    def _row_bytes(self, request: Request, width: int) -> int:
        """Its cache, and its part in a step. Placing a prompt, and moving left, each copy one layer's cache."""
        cache = self._cache
        column_bytes = cache.token_bytes + cache.layer_token_bytes + self._expanded_width * self._element_bytes
        logits_bytes = self._costs.vocabulary * (_BYTES_PER_SORTED_LOGIT if request.sorts else _BYTES_PER_LOGIT)
        states_bytes = cache.state_bytes + 4 * cache.layer_state_bytes
        # Twice, as a CUDA graph keeps its own memory while other rows draw their first tokens.
        return width * column_bytes + states_bytes + 2 * logits_bytes + self._activation_bytes(0)

    def _prefill_bytes(self, request: Request, prompts: int, tokens: int) -> int:
        """A batch of prompts has a cache of its own, until all their replies have rows."""
        prompt_bytes = self._cache.state_bytes + 3 * self._costs.vocabulary * self._element_bytes
        token_bytes = self._cache.token_bytes + self._activation_bytes(request.longest_prompt)
        mask_bytes = (prompts > 1) * request.longest_prompt * (1 + self._element_bytes)
        adapted_bytes = max(block.adapted_elements for block in self._blocks) * self._element_bytes
        return prompts * prompt_bytes + tokens * (token_bytes + mask_bytes) + adapted_bytes

    def _activation_bytes(self, keys: int) -> int:
        """Of one token in one block. Eager attention also makes scores for so many keys, in fp32 and in a copy."""
        scores_bytes = self._costs.eager_attention * self._costs.heads * keys * (4 + 2 * self._element_bytes)
        return max(block.kept for block in self._blocks) * self._element_bytes + scores_bytes

    def _seconds(self, plan: GenerationPlan, request: Request) -> float:
        """For each new token of all the replies."""
        hardware = self._hardware
        flops = plan.rows * (sum(block.flops for block in self._blocks) + self._costs.head_flops)
        moved_bytes = sum(unit.weight_bytes + 2 * unit.expanded_bytes for unit in self._units)
        weights_seconds = moved_bytes / hardware.memory_bytes_per_second
        cached_tokens = request.longest_prompt + request.max_new_tokens / 2
        cache_bytes = plan.rows * (cached_tokens * self._cache.token_bytes + 2 * self._cache.state_bytes)
        seconds = max(flops / hardware.flops, weights_seconds) + cache_bytes / hardware.memory_bytes_per_second
        if plan.streamed_bytes:
            upload_seconds = plan.streamed_bytes / hardware.link_bytes_per_second
            seconds = _STREAMING_PENALTY * max(seconds, upload_seconds, _LAUNCH_SECONDS * len(self._blocks))
        return seconds * -(-request.replies // plan.rows)
