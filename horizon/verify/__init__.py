"""Checking the engine against plain transformers, on a tiny model of the user's architecture. Start at `gate.py`."""
