"""Which documents go together: in a packed sequence, and in a batch."""

import bisect
import heapq
import math
from collections.abc import Sequence

import numpy as np

BATCH_COST_TOKENS = 256
"""What one more batch costs in launches, as a number of padding tokens that would take as long."""


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Indices of whole documents, in sequences of at most `capacity` tokens. The longest are placed first."""
    sequences: list[list[int]] = []
    room: list[tuple[int, int]] = []  # (free tokens, sequence), sorted
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect.bisect_left(room, (lengths[index], 0))
        if place == len(room):
            free, sequence = capacity, len(sequences)
            sequences.append([])
        else:
            free, sequence = room.pop(place)
        sequences[sequence].append(index)
        if free > lengths[index]:
            bisect.insort(room, (free - lengths[index], sequence))
    return sorted(map(sorted, sequences))


def flat_groups(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Few groups of about equal totals, none over `max_tokens` unless it is a single document."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    alone = [[index] for index in order if lengths[index] >= max_tokens]
    order = order[len(alone) :]
    if not order:
        return alone
    tight = [[order[place] for place in group] for group in best_fit([lengths[i] for i in order], max_tokens)]
    # Each document goes to the lightest group. That evens them out, but can overflow where best fit does not.
    even: list[list[int]] = [[] for _ in tight]
    totals = [(0, group) for group in range(len(tight))]
    for index in order:
        total, group = totals[0]
        even[group].append(index)
        heapq.heapreplace(totals, (total + lengths[index], group))
    return alone + [sorted(group) for group in (even if max(totals)[0] <= max_tokens else tight)]


def padded_width(length: int) -> int:
    """One of eight sizes for each doubling, so that padded batches have few shapes and little more padding."""
    grain = max(8, 1 << length.bit_length() >> 4)
    return -(-length // grain) * grain


def padded_groups(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """The cut of the rows, longest first, that costs least in padding and in batches."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    count = len(order)
    if count and lengths[order[0]] == lengths[order[-1]]:
        groups = math.ceil(count / max(max_tokens // lengths[0], 1))
        return [group.tolist() for group in np.array_split(order, groups)]
    cost = np.zeros(count + 1)  # of the rows from here on
    taken = [0] * count
    sizes = np.arange(1.0, count + 1)
    # Too small to outweigh a token, this breaks ties in favour of equal batches.
    overhead = BATCH_COST_TOKENS + (sizes / (count + 1)) ** 2
    for start in reversed(range(count)):
        width = lengths[order[start]]
        most = min(max(max_tokens // width, 1), count - start)
        options = sizes[:most] * width + overhead[:most] + cost[start + 1 : start + 1 + most]
        taken[start] = int(options.argmin()) + 1
        cost[start] = options[taken[start] - 1]
    cuts = [0]
    while cuts[-1] < count:
        cuts.append(cuts[-1] + taken[cuts[-1]])
    return [order[start : start + taken[start]] for start in cuts[:-1]]
