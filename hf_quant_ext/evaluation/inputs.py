"""What the models are measured on."""

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data import builtin, chats, samples
from ..data.preprocessing import Preprocessing, token_ids
from ..data.records import WithMedia
from ..data.samples import Batch
from ..data.sources import Records
from ..utils.messages import warn

MOST_RECORDINGS = 100  # or pictures
# An encoder-decoder writes an answer to each, twice.
MOST_PROMPTS = 32
_FEWEST_WORDS = 5
_BLANK_EVERY = 7
_QUESTION_WORDS = 8


def _words(records: Records, model: PreTrainedModel) -> list[Any]:
    if any(isinstance(item, WithMedia) for item in records.items):
        warn(f"{type(model).__name__} is measured on text, so the pictures or sounds in --data are left out.")
    return [item.words if isinstance(item, WithMedia) else item for item in records.items]


def windows(
    base: PreTrainedModel, records: Records | None, tokenizer: PreTrainedTokenizerBase, tokens: int, seed: int
) -> list[Tensor]:
    """For a causal language model. Without data, the base writes them."""
    if records is None:
        length = min(samples.SELF_TOKENS, tokens)
        return list(samples.generate_samples(base, -(-tokens // length), seed, length))
    found: list[Tensor] = []
    for item in _words(records, base):
        wanted = tokens - sum(map(len, found))
        if wanted > 1:  # few tokens are longer than 20 characters
            ids = token_ids(item[: 20 * wanted] if isinstance(item, str) else item, tokenizer)[:wanted]
            found += [part for part in ids.split(samples.clamp_seq_len(base, samples.SAMPLE_TOKENS)) if len(part) > 1]
    if not found:
        raise ValueError("the text is too short: it needs at least two tokens")
    return found


def _built_in_sentences() -> Iterator[str]:
    """From the end, as calibration takes the start."""
    for entry in reversed(builtin.entries()):
        text = entry if isinstance(entry, str) else "\n".join(entry)
        yield from (part for part in re.split(r"(?<=[.!?])\s+|\n", text) if len(part.split()) >= _FEWEST_WORDS)


def _lines(items: list[Any]) -> Iterator[str]:
    for item in items:
        if isinstance(item, Tensor | dict):
            raise ValueError("--data holds token ids, and this kind of model is measured on text")
        text = item if isinstance(item, str) else "\n".join(chats.texts_of(item))
        yield from filter(str.strip, text.encode(errors="replace").decode().splitlines())


def _with_question(texts: Iterator[str]) -> Iterator[tuple[str, ...]]:
    """Each text's first words are asked of it, and then of the next one, so that half of the pairs match."""
    for text, following in itertools.pairwise(texts):
        question = " ".join(text.split()[:_QUESTION_WORDS])
        yield from ((question, text), (question, following))


def _with_blanks(batch: Batch, tokenizer: PreTrainedTokenizerBase) -> Batch:
    ids, labels = batch["input_ids"].clone(), torch.full_like(batch["input_ids"], -100)
    blanks = slice(min(2, ids.shape[1] - 1), max(3, ids.shape[1] - 1), _BLANK_EVERY)
    labels[:, blanks], ids[:, blanks] = batch["input_ids"][:, blanks], tokenizer.mask_token_id
    return batch | {"input_ids": ids, "labels": labels}


def texts(
    base: PreTrainedModel, records: Records | None, tokenizer: PreTrainedTokenizerBase, tokens: int, is_pooled: bool
) -> list[Batch]:
    """For any other model that reads text. A line is a sample."""
    lines = _built_in_sentences() if records is None else _lines(_words(records, base))
    kind, accepted = type(base).__name__, inspect.signature(base.forward).parameters
    is_reranker = kind.endswith("ForSequenceClassification") and base.config.num_labels == 1
    reads_pairs = is_reranker or kind.endswith("ForQuestionAnswering")
    options = {"truncation": True, "max_length": samples.clamp_seq_len(base, samples.SAMPLE_TOKENS)}
    batches: list[Batch] = []
    for parts in _with_question(lines) if reads_pairs else zip(lines):
        encoded = tokenizer(*parts, return_tensors="pt", **options)
        batch = {name: value for name, value in encoded.items() if name in accepted}
        if not (length := batch["input_ids"].numel()):
            continue
        fills_blanks = kind.endswith("ForMaskedLM") and tokenizer.mask_token_id is not None and not is_pooled
        batches.append(_with_blanks(batch, tokenizer) if fills_blanks else batch)
        tokens -= length
        if len(batches) > 2 and (
            tokens <= 0 or (base.can_generate() and not is_pooled and len(batches) == MOST_PROMPTS)
        ):
            break
    if len(batches) < 2:
        raise ValueError("the text is too short: each line is one sample, and it needs at least two")
    return batches


def media(base: PreTrainedModel, records: Records | None) -> list[Batch]:
    """Of the pictures or sounds that the model reads. Empty if it is to be measured on text."""
    preprocessing = Preprocessing(base, {})
    batches: list[Batch] = []
    for item in records.items if records else ():
        read = [part for part in item.media if preprocessing.reads(part.kind)] if isinstance(item, WithMedia) else []
        for part in read:
            if len(batches) < MOST_RECORDINGS:
                batches += preprocessing.batches(WithMedia([part], ""))
    if not batches and not samples.takes_tokens(base):
        kind = "pictures" if base.main_input_name == "pixel_values" else "sound files"
        raise ValueError(f"{type(base).__name__} does not read text. Give a folder of {kind} with --data.")
    return batches[:MOST_RECORDINGS]
