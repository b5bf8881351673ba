"""The boundary with Hugging Face transformers. Start at `blueprint.py`, then read `template.py`.

`horizon/stream/__init__.py` defines the words unit, slot, site and wave.
"""
