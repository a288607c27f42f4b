"""The calibration text that ships in the package."""

import itertools
import math
from importlib import resources

import torch
import yaml
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..utils.errors import CalibrationPrevented, CannotCalibrate
from ..utils.messages import cause
from . import chats
from .preprocessing import Preprocessing
from .samples import clamp_seq_len, takes_tokens, vocabulary_size

# Samples take these lengths in turn. A model with learned positions does badly at those that it was not calibrated on.
_LENGTHS = (128, 1024, 512, 384)
# A tokenizer for proteins or music gives a few tokens for all of the text, mostly the unknown one.
_FEWEST_KINDS = 64


def entries() -> list[str | list[str]]:
    """Each is a text, or the turns of a dialogue."""
    return yaml.safe_load(resources.files(__package__).joinpath("builtin.yaml").read_bytes())


def _text(entry: str | list[str], tokenizer: PreTrainedTokenizerBase) -> str:
    if isinstance(entry, str):
        return entry
    chat = [{"role": "assistant" if at % 2 else "user", "content": said.strip()} for at, said in enumerate(entry)]
    return chats.render(chat, tokenizer) or "\n".join(entry)


def special_ends(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after any text."""
    marked, bare = (tokenizer("a", add_special_tokens=special).input_ids for special in (True, False))
    start = marked.index(bare[0]) if bare and bare[0] in marked else 0
    return marked[:start], marked[start + len(bare) :]


class BuiltinText:
    """The text as one model reads it."""

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        texts = [_text(entry, tokenizer) for entry in entries()]
        try:
            self.ids = [token for text in texts for token in tokenizer(text, add_special_tokens=False).input_ids]
            self.before, self.after = special_ends(tokenizer)
        except Exception as error:  # tokenizers raises a bare one for a word that it has no token for
            raise CannotCalibrate("its tokenizer does not know the built-in text", cause(error)) from None
        self.lengths = [clamp_seq_len(model, length) for length in _LENGTHS]
        if max([*self.before, *self.ids, *self.after], default=0) >= vocabulary_size(model):
            raise CannotCalibrate("the tokenizer beside the weights does not fit the model")
        if len(set(self.ids)) < _FEWEST_KINDS or self.ids.count(tokenizer.unk_token_id) > len(self.ids) / 4:
            raise CannotCalibrate("its tokenizer does not know the built-in text")

    @classmethod
    def of(cls, preprocessing: Preprocessing) -> "BuiltinText":
        model = preprocessing.model
        if type(model).forward is nn.Module.forward or not takes_tokens(model):
            raise CannotCalibrate(f"{type(model).__name__} does not run on text")
        if (tokenizer := preprocessing.tokenizer_if_any) is None:
            if preprocessing.has_tokenizer_files:
                raise CalibrationPrevented("its tokenizer does not load", preprocessing.failure)
            raise CannotCalibrate("no tokenizer loads from beside the weights")
        return cls(model, tokenizer)

    def samples(self, tokens: int | None = None) -> list[Tensor]:
        """So many tokens from the start of the text, or all of it."""
        marks, rows, start = len(self.before) + len(self.after), [], 0
        left = math.inf if tokens is None else tokens
        for length in itertools.cycle(self.lengths):
            if left <= marks or start >= len(self.ids):
                break
            end = start + max(1, int(min(length, left)) - marks)
            rows.append(torch.tensor([*self.before, *self.ids[start:end], *self.after]))
            start, left = end, left - len(rows[-1])
        return rows
