"""From a step's rows to this rank's batches."""

from collections.abc import Callable, Iterable

from horizon.data import Step
from horizon.data.batch import Batch
from horizon.data.batching import Batching, Group, count_tokens
from horizon.dp import Ranks
from horizon.objectives import Totals
from horizon.train.failures import raise_together


class Batcher:
    """Shares a step's rows out among the ranks, and lays out this rank's. It remembers the last step that it did."""

    def __init__(self, batching: Batching, ranks: Ranks, check_flat_collator: Callable[[], None]) -> None:
        self.batching, self._ranks, self._check_flat_collator = batching, ranks, check_flat_collator
        self._last: tuple[Step | None, int, list[Batch] | Exception] = None, 0, []

    def lay_out(self, step: Step, max_tokens: int) -> list[Batch]:
        batches = self.lay_out_ahead(step, max_tokens)
        raise_together(self._ranks, batches if isinstance(batches, Exception) else None)
        assert isinstance(batches, list)
        if self.batching.data.collator is not None and any(batch.flat for batch in batches):
            self._check_flat_collator()
        return batches

    def lay_out_ahead(self, step: Step, max_tokens: int) -> list[Batch] | Exception:
        """The same while another step is running, which a failure must not cost. `lay_out` raises it later."""
        if self._last[0] is not step or self._last[1] != max_tokens:
            try:
                self._last = step, max_tokens, self._collate(step, max_tokens)
            except Exception as error:
                self._last = step, max_tokens, error
        return self._last[2]

    def totals(self, batches: Iterable[Batch]) -> Totals:
        """Over all ranks."""
        counts = [(len(batch.columns), batch.targets) for batch in batches]
        return Totals(*self._ranks.sum(sum(rows for rows, _ in counts), sum(targets for _, targets in counts)))

    def own_groups(self, step: Step) -> dict[int, Group]:
        """This rank's share of the step, by each group's place in it."""
        groups = self.batching.groups(step.micro_batches)
        return {number: groups[number] for number in self._ranks.partition([count_tokens(rows) for rows in groups])}

    def _collate(self, step: Step, max_tokens: int) -> list[Batch]:
        groups, ranks = self.own_groups(step), self._ranks
        own, batches = list(groups), self.batching.batches(list(groups.values()), max_tokens)
        for index, batch in enumerate(batches):
            batch.number = own[index] if self.batching.micro_batches == "keep" else index * ranks.size + ranks.rank
        return batches
