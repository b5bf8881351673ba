"""Quantised releases, read as the ordinary model that dequantising them gives."""

from horizon.checkpoint.quantised.config import dequantised_json, readable_form, refuse_quantised, remove_quantisation
from horizon.checkpoint.quantised.form import QuantisedForm, QuantisedRelease, QuantisedWeight

__all__ = [
    "QuantisedForm",
    "QuantisedRelease",
    "QuantisedWeight",
    "dequantised_json",
    "readable_form",
    "refuse_quantised",
    "remove_quantisation",
]
