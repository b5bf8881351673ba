"""Counting what became of a data set's rows, and telling the user."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from horizon.config import TrainingArguments
from horizon.data.row import Finding
from horizon.errors import UsageError

logger = logging.getLogger(__name__)

KEPT, CUT, SPLIT, CHAT, TEXT, IMAGES = "kept", "cut", "split", "chat", "text", "images"
NO_TARGET, IMAGE_CUT, TOO_LONG = "with no token to train on", "with an image past max_length", "longer than max_length"
PIECES, KEPT_TOKENS, CUT_TOKENS = "pieces", "kept tokens", "cut tokens"
_DROPPED = (NO_TARGET, IMAGE_CUT, TOO_LONG)
_CUT_SHARE_TO_WARN = 0.05
_MOST_WARNINGS = 20


@dataclass
class Tally:
    """The counts of some rows, and what was found in them."""

    counts: Counter[str] = field(default_factory=Counter)
    """By `KEPT`, `CUT` and the like, and by each finding's problem."""
    first: dict[str, tuple[str, Finding]] = field(default_factory=dict)
    """For each problem, where it was first found, and the finding there."""

    def add(self, counts: Mapping[str, int], findings: Sequence[Finding], where: str) -> None:
        """Count one row. A problem counts once, however often the row has it."""
        for name, count in counts.items():
            self.counts[name] += count
        if findings:
            self.counts.update({finding.problem for finding in findings})
            for finding in findings:
                self.first.setdefault(finding.problem, (where, finding))

    def to_json(self) -> Any:
        return [self.counts, list(self.first.values())]

    @classmethod
    def from_json(cls, saved: Any) -> "Tally":
        counts, first = saved
        return cls(Counter(counts), {finding[0]: (where, Finding(*finding)) for where, finding in first})


def summary(counts: Counter[str], args: TrainingArguments) -> str:
    reasons = ", ".join(f"{counts[reason]:,} {reason}" for reason in _DROPPED if counts[reason])
    limit = f" to max_length {args.max_length:,}" if counts[CUT] else ""
    split = f", {counts[SPLIT]:,} split into {counts[PIECES]:,} rows" if counts[SPLIT] else ""
    dropped = f"{sum(counts[reason] for reason in _DROPPED):,} dropped" + (f" ({reasons})" if reasons else "")
    lost = f"; cutting loses {_cut_tokens(counts)}" if counts[CUT_TOKENS] else ""
    return f"{counts[KEPT]:,} kept, {counts[CUT]:,} of them cut{limit}{split}, {dropped}{lost}"


def report(subject: str, tally: Tally, args: TrainingArguments) -> set[str]:
    """Log the counts and the findings, or refuse the rows. Returns the problems that were warned of."""
    counts = tally.counts
    if not counts:
        raise UsageError(f"{subject}: there are none. Check the data, and any split or eval_split.")
    if not counts[KEPT]:
        raise UsageError(
            f"{subject}: no rows are left; {summary(counts, args)}. "
            f"Raise max_length (now {args.max_length}), or check that the rows have replies or labels."
        )
    logger.info("%s: %s.", subject, summary(counts, args))
    reported: set[str] = set()
    report_losses(subject, tally, args, reported)
    return reported


def report_losses(subject: str, tally: Tally, args: TrainingArguments, reported: set[str]) -> None:
    """Refuse the rows, or warn of each problem that is not in `reported` yet, and add it there."""
    counts = tally.counts

    def sentence(where: str, finding: Finding) -> str:
        count = counts[finding.problem]
        rows = f"{count:,} rows, first at {where}" if count > 1 else f"1 row, at {where}"
        return f"{subject}: {finding.problem} ({rows}: {finding.detail}). {finding.fix}"

    for where, finding in tally.first.values():
        if finding.refuses and not args.allow_dropped_content:
            raise UsageError(f"{sentence(where, finding)}, or set allow_dropped_content: true.")
    new = [problem for problem in tally.first if problem not in reported]
    reported.update(new)
    for problem in new[:_MOST_WARNINGS]:
        logger.warning("%s.", sentence(*tally.first[problem]))
    if len(new) > _MOST_WARNINGS:
        logger.warning("%s: %d more such warnings are not shown.", subject, len(new) - _MOST_WARNINGS)
    if CUT not in reported and counts[CUT_TOKENS] > _CUT_SHARE_TO_WARN * (counts[CUT_TOKENS] + counts[KEPT_TOKENS]):
        reported.add(CUT)
        fix = "long_rows: split for plain text and token rows" if args.long_rows == "truncate" else "long_rows: drop"
        logger.warning(
            "%s: cutting to max_length %s loses %s. Raise max_length, or set %s.",
            *(subject, f"{args.max_length:,}", _cut_tokens(counts), fix),
        )


def _cut_tokens(counts: Counter[str]) -> str:
    total = counts[CUT_TOKENS] + counts[KEPT_TOKENS]
    return f"about {counts[CUT_TOKENS]:,} of {total:,} tokens ({counts[CUT_TOKENS] / total:.0%})"
