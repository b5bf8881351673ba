"""A streamed model, and the one engine that runs it. Start at `model.py`, then read `engine.py`."""
