"""Sampling replies from a streamed model. Start at `generator.py`, then read `rows.py` and `passes.py`.

The words of this package:
- row: a place for one reply in the batch that is being generated. A finished reply's row goes to a waiting one.
- prefill: the pass that reads a batch of prompts.
- step: the pass that adds one token to every row.
- resident: of a unit, that it stays on the device for the whole call.
"""

from horizon.generate.sampling import Reply, Sampling

__all__ = ["Reply", "Sampling"]
