"""The public trainer and its loop. Start at `trainer.py`, which builds the parts, and `loop.py`, which steps them."""
