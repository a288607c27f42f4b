"""Pictures and sounds in calibration data. They are decoded only if they are used."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..utils.extras import require
from ..utils.messages import warn

IMAGE, AUDIO = "image", "audio"
KINDS = {
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff"), IMAGE),
    **dict.fromkeys((".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff"), AUDIO),
}
_FIELDS = {"image": IMAGE, "images": IMAGE, "img": IMAGE, "audio": AUDIO, "audios": AUDIO, "speech": AUDIO}
_FILE_FIELDS = ("file_name", "image_path", "audio_path", "audio_filepath")
# Of one recording, only this much is decoded.
_MOST_SECONDS = 1800


class Media(NamedTuple):
    kind: str
    source: Any  # a path, a file's bytes, a PIL image, or (samples, their rate)


def from_value(value: Any, kind: str | None = None) -> Media | None:
    """A PIL image, or a cell of the `datasets` library's Image or Audio."""
    if type(value).__module__.startswith("PIL."):
        return Media(IMAGE, value)
    if hasattr(value, "get_all_samples"):  # torchcodec's decoder
        decoded = value.get_all_samples()
        return Media(AUDIO, (decoded.data.mean(0).numpy(), decoded.sample_rate))
    if not isinstance(value, Mapping):
        return None
    if {"array", "sampling_rate"} <= value.keys():
        return Media(AUDIO, (value["array"], int(value["sampling_rate"])))
    if value.keys() == {"bytes", "path"} and (kind := KINDS.get(Path(value["path"] or "").suffix.lower(), kind)):
        return Media(kind, value["bytes"] or Path(value["path"]))
    return None


def from_field(name: str, value: Any, folder: Path, where: str) -> list[Media]:
    if isinstance(value, list | tuple) and name in _FIELDS:
        return [found for part in value for found in from_field(name, part, folder, where)]
    if not isinstance(value, str | os.PathLike):
        found = from_value(value, _FIELDS.get(name))
        return [] if found is None else [found]
    if name not in (*_FIELDS, *_FILE_FIELDS) or (kind := KINDS.get(Path(value).suffix.lower())) is None:
        return []
    if not os.path.isfile(folder / value):
        warn(f"The field {name} of calibration_data names files that are not in {folder}. Only the text is used there.")
        return []
    return [Media(kind, folder / value)]


def _described(media: Media) -> str:
    return str(media.source) if isinstance(media.source, Path) else f"An {media.kind} file in calibration_data"


def _opened(source: Any) -> Any:
    return io.BytesIO(source) if isinstance(source, bytes) else source


def picture(media: Media) -> Any:
    images, source = require("PIL.Image", "Calibrating on pictures"), _opened(media.source)
    try:
        image = source if isinstance(source, images.Image) else images.open(source)
        return require("PIL.ImageOps", "Calibrating on pictures").exif_transpose(image).convert("RGB")
    except (OSError, images.DecompressionBombError) as error:
        raise ValueError(f"{_described(media)} cannot be read as a picture: {error}") from None


def sound(media: Media, rate: int) -> np.ndarray:
    """In one channel, at `rate` samples a second."""
    if isinstance(media.source, tuple):
        samples, given = np.asarray(media.source[0], dtype=np.float32), media.source[1]
        samples = samples if samples.ndim == 1 else samples.mean(int(np.argmin(samples.shape)))
    else:
        soundfile = require("soundfile", "Calibrating on sound files")
        try:
            with soundfile.SoundFile(_opened(media.source)) as file:
                frames = min(file.frames, _MOST_SECONDS * file.samplerate)
                samples, given = file.read(frames, "float32", always_2d=True).mean(1), file.samplerate
        except soundfile.LibsndfileError as error:
            raise ValueError(f"{_described(media)} cannot be read as sound: {error.error_string}") from None
    if not len(samples):
        raise ValueError(f"{_described(media)} holds no sound")
    return samples if given == rate else require("soxr", "Resampling sound").resample(samples, given, rate)
