"""What a config calibrates on: the user's data, the model's own writing, the built-in text, or several of them."""

import torch
from torch import Tensor

from ..config import ExtConfig
from ..data import samples
from ..data.builtin import BuiltinText
from ..data.preprocessing import Preprocessing
from ..data.sources import BUILTIN, SELF, Records
from ..utils import workspace
from ..utils.errors import CalibrationPrevented, CannotCalibrate
from ..utils.messages import cause
from .effort import Effort

_FEWEST_MIXED_IN = 2048


class CalibrationSet:
    def __init__(self, preprocessing: Preprocessing, config: ExtConfig, effort: Effort, is_weight_only: bool) -> None:
        """Needs no weights, so data that does not suit the model costs no time."""
        self.model, self.config, data = preprocessing.model, config, config.calibration_data
        self.source = "given" if isinstance(data, Records) else data or (SELF if config.needs_data else BUILTIN)
        self.given: list[samples.Batch] = []
        self.left_over = False
        is_mixed_in = effort.builtin_tokens != 0 and is_weight_only  # only weights can overfit to the user's data
        text = self._text(preprocessing) if self.source == BUILTIN or is_mixed_in else None
        samples.check_runs(self.model)
        if isinstance(data, Records):
            self.given, self.left_over = samples.from_records(preprocessing, data, config.calib_size, config.seed)
        elif self.source == SELF:
            samples.check_can_write(self.model)
        self.writes = self.source == SELF or (effort.writes and samples.can_write(self.model))
        self.built_in = [] if text is None else self._built_in(text, effort.builtin_tokens)

    def _text(self, preprocessing: Preprocessing) -> BuiltinText | None:
        try:
            return BuiltinText.of(preprocessing)
        except CannotCalibrate as reason:
            if self.source != BUILTIN:
                return None
            if self.config.needs_data:
                raise ValueError(f'calibration_data="{BUILTIN}" cannot be used: {reason}.') from None
            raise

    def _built_in(self, text: BuiltinText, tokens: int | None) -> list[Tensor]:
        if self.source == BUILTIN:
            is_whole = self.config.needs_data or self.config.calib_size is not None
            return text.samples(None if is_whole else tokens)[: self.config.calib_size]
        if any(batch.keys() != {"input_ids"} for batch in self.given):  # pictures or sound
            return []
        return text.samples(tokens and max(_FEWEST_MIXED_IN, self._own_tokens // 2))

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
            if samples.can_write(self.model) and self.model.config.get_text_config() is self.model.config:
                raise CalibrationPrevented("the model failed on text", cause(error)) from error
            raise CannotCalibrate(f"{type(self.model).__name__} does not run on text alone", cause(error)) from None

    def batches(self) -> tuple[list[samples.Batch], int]:
        """This rank's, ready to run, and how many of their tokens were only mixed in."""
        model, config, ranks = self.model, self.config, workspace.ranks()
        count = config.calib_size or samples.SELF_SAMPLES
        to_write = len(range(count)[ranks.share(count)]) if self.writes else 0
        written = list(samples.generate_samples(model, to_write, config.seed + ranks.rank)) if to_write else []
        given = ranks.deal(self.given, samples.count_tokens)
        own = [samples.prepare_batch(model, batch) for batch in given or samples.batched(written)]
        # The smallest goes first, as the first batch is run many times for each block.
        in_order = sorted(samples.batched(ranks.deal(self.built_in, len)), key=samples.count_tokens)
        built_in = [samples.prepare_batch(model, batch) for batch in in_order]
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
