"""The calibration text that ships in the package."""

from importlib import resources

import torch
import yaml
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from ..config.data import chats
from .preprocessing import Preprocessing
from .samples import takes_tokens, vocabulary_size

WINDOW = 256
# A tokenizer for proteins or music gives a few tokens for all of the text, mostly the unknown one.
_FEWEST_KINDS = 64


def _text(entry: str | list[str], tokenizer: PreTrainedTokenizerBase) -> str:
    if isinstance(entry, str):
        return entry
    chat = [{"role": "assistant" if at % 2 else "user", "content": said.strip()} for at, said in enumerate(entry)]
    return chats.render(chat, tokenizer) or "\n".join(entry)


def _special_ends(tokenizer: PreTrainedTokenizerBase) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after any text."""
    marked, bare = (tokenizer("a", add_special_tokens=special).input_ids for special in (True, False))
    start = marked.index(bare[0]) if bare and bare[0] in marked else 0
    return marked[:start], marked[start + len(bare) :]


def samples(tokenizer: PreTrainedTokenizerBase, length: int, tokens: int | None = None) -> list[Tensor]:
    """The first `tokens` tokens, or all, in whole samples of one length, so that they run in few batches."""
    entries = yaml.safe_load(resources.files(__package__).joinpath("builtin.yaml").read_bytes())
    ids = [i for entry in entries for i in tokenizer(_text(entry, tokenizer), add_special_tokens=False).input_ids]
    before, after = _special_ends(tokenizer)
    step = max(1, length - len(before) - len(after))
    rows = [torch.tensor([*before, *ids[at : at + step], *after]) for at in range(0, len(ids) - step + 1, step)]
    return rows if tokens is None else rows[: max(1, tokens // length)]


def obstacle(preprocessing: Preprocessing) -> str | None:
    """Why the model cannot read the text."""
    model = preprocessing.model
    if type(model).forward is nn.Module.forward or not takes_tokens(model):
        return f"{type(model).__name__} does not run on text"
    if (tokenizer := preprocessing.tokenizer_if_any) is None:
        return "no tokenizer loads from beside the weights"
    ids = [token for row in samples(tokenizer, WINDOW) for token in row.tolist()]
    if max(ids, default=0) >= vocabulary_size(model):
        return "the tokenizer beside the weights does not fit the model"
    if len(set(ids)) < _FEWEST_KINDS or ids.count(tokenizer.unk_token_id) > len(ids) / 4:
        return "its tokenizer does not know the built-in text"
    return None
