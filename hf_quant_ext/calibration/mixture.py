"""What a config calibrates on: the user's data, the model's own writing, the built-in text, or several of them."""

import torch
from torch import Tensor

from ..config import ExtConfig
from ..config.data.sources import BUILTIN, SELF, Records
from ..utils.messages import cause
from . import builtin, samples
from .effort import Effort
from .preprocessing import Preprocessing


class CannotCalibrate(ValueError):
    """Says why, as the end of a sentence. A config that does not need data then does without."""


class Mixture:
    def __init__(self, preprocessing: Preprocessing, config: ExtConfig, effort: Effort, is_weight_only: bool) -> None:
        """Needs no weights, so data that does not suit the model costs no time."""
        self.model, self.config, data = preprocessing.model, config, config.calibration_data
        self.source = "given" if isinstance(data, Records) else data or (SELF if config.needs_data else BUILTIN)
        self.given: list[samples.Batch] = []
        self.left_over = False
        if self.source == BUILTIN and (obstacle := builtin.obstacle(preprocessing)):
            if not config.needs_data:
                raise CannotCalibrate(obstacle)
            raise ValueError(f'calibration_data="{BUILTIN}" cannot be used: {obstacle}.')
        samples.check_runs(self.model)
        if isinstance(data, Records):
            self.given, self.left_over = samples.from_records(preprocessing, data, config.calib_size, config.seed)
        elif self.source == SELF:
            samples.check_can_write(self.model)
        self.writes = self.source == SELF or (effort.writes and samples.can_write(self.model))
        self.built_in = self._built_in(preprocessing, effort.builtin_tokens, is_weight_only)

    def _built_in(self, preprocessing: Preprocessing, tokens: int | None, is_weight_only: bool) -> list[Tensor]:
        config, length = self.config, samples.clamp_seq_len(self.model, builtin.WINDOW)
        if self.source == BUILTIN:
            is_whole = config.needs_data or config.calib_size is not None
            return builtin.samples(preprocessing.tokenizer, length, None if is_whole else tokens)[: config.calib_size]
        # Static scales and cache scales must fit the user's own inputs, and only weights can overfit to them.
        has_media = any(batch.keys() != {"input_ids"} for batch in self.given)
        if tokens == 0 or not is_weight_only or has_media or builtin.obstacle(preprocessing):
            return []
        return builtin.samples(preprocessing.tokenizer, length, tokens and max(tokens, self._own_tokens // 2))

    @property
    def _own_tokens(self) -> int:
        written = (self.config.calib_size or samples.SELF_SAMPLES) * samples.SELF_TOKENS if self.writes else 0
        return written + sum(map(samples.count_tokens, self.given))

    @property
    def expected_tokens(self) -> int:
        return self._own_tokens + sum(map(len, self.built_in))

    def try_text(self) -> None:
        """A signature does not show all that a model needs, such as a picture beside its text."""
        try:
            with torch.no_grad():
                self.model(**samples.prepare_batch(self.model, {"input_ids": self.built_in[0][None, :16]}))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise CannotCalibrate(f"{type(self.model).__name__} does not run on text alone ({cause(error)})") from None

    def batches(self) -> tuple[list[samples.Batch], int]:
        """Ready to run, and how many of their tokens were only mixed in."""
        model, config = self.model, self.config
        written = list(samples.generate_samples(model, config.calib_size, config.seed)) if self.writes else []
        own = [samples.prepare_batch(model, batch) for batch in self.given or samples.batched(written)]
        built_in = [samples.prepare_batch(model, batch) for batch in samples.batched(self.built_in)]
        return [*own, *built_in], 0 if self.source == BUILTIN else sum(map(samples.count_tokens, built_in))

    def notes(self, mixed_in: int) -> list[str]:
        notes = []
        if self.source == BUILTIN:
            notes.append(f"The text was the built-in one{', and what the model wrote' if self.writes else ''}.")
        if mixed_in:
            notes.append(f"{mixed_in} tokens of the built-in text were mixed in.")
        if self.left_over:
            notes.append("Only part of the data was needed; calib_size sets how much is used.")
        return notes
