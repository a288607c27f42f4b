"""A model's structure, its weights' names, and what has been quantized in it."""
