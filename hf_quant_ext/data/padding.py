"""Finds padding in token ids that came without a mask."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase


def _ids(*sources: Any, name: str) -> set[int]:
    values = [getattr(source, name, None) for source in sources]
    return {i for value in values for i in (value if isinstance(value, list) else [value]) if isinstance(i, int)}


def _leading(row: list[int], token: int) -> int:
    return next((place for place, value in enumerate(row) if value != token), len(row))


def unpadded(rows: list[Tensor], config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase | None) -> list[Tensor]:
    """People pad with the pad token, the end token or 0. The last two are padding only if some row repeats them."""
    marks = _ids(config, tokenizer, name="eos_token_id") | _ids(config, tokenizer, name="bos_token_id")
    pads = _ids(config, tokenizer, name="pad_token_id")
    for _ in ("start", "end"):
        lists = [row.tolist() for row in rows]
        cuts = [0] * len(rows)
        for token in sorted(pads | marks | {0}):
            runs = [_leading(row, token) for row in lists]
            if token in pads - marks:
                own = 0
            elif max(runs) > 1:
                own = int(min(runs) == 1)  # even the longest row has one, so that one is part of the text
            else:
                continue
            cuts = [max(cut, run - own) for cut, run in zip(cuts, runs, strict=True)]
        rows = [row[cut:].flip(0) for row, cut in zip(rows, cuts, strict=True)]
    return rows
