"""Merges adapters into a float or a quantized base, so that their effect survives quantizing."""
