"""Errors that several layers raise or catch. Nothing here imports torch."""


class CheckpointError(ValueError):
    """A checkpoint is damaged, or does not fit its model."""


class CannotCalibrate(ValueError):
    """The model or its config rules calibration out. It says why as the end of a sentence, which a checkpoint keeps."""

    def __init__(self, reason: str, detail: str = "") -> None:
        """`detail` may hold paths or details of this machine, so it is shown and never saved."""
        super().__init__(f"{reason} ({detail})" if detail else reason)
        self.reason = reason


class CalibrationPrevented(CannotCalibrate):
    """This model could be calibrated, were it not for a fault or a shortage."""


class UncalibratedWarning(UserWarning):
    """Calibration was prevented, so the result loses more than the default's should. The commands make it an error."""


class WrongTemplate(CheckpointError):
    """A GGUF template's values are not the model's."""
