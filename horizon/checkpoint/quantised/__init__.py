"""Quantised releases, read as the ordinary model that dequantising them gives."""

from horizon.checkpoint.quantised.config import dequantised_json, readable_form, refuse_quantised, remove_quantisation
from horizon.checkpoint.quantised.form import QuantisedForm, QuantisedRelease

__all__ = [
    "QuantisedForm",
    "QuantisedRelease",
    "dequantised_json",
    "readable_form",
    "refuse_quantised",
    "remove_quantisation",
]
