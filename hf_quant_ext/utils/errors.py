"""Errors that are raised before torch is imported, too."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, or does not fit its model."""
