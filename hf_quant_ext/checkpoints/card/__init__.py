"""The model card, and the facts that it states."""
