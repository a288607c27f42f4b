"""`eval` and `generate`, for a GGUF file. It runs in llama.cpp, so the figures are that runtime's own."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..checkpoints import modelfiles
from ..checkpoints.gguf_file import is_gguf
from ..data import samples
from ..data.sources import Records
from ..evaluation import inputs, language, measures
from ..evaluation.llama_cpp import LlamaCpp
from ..formats.section import labelled
from ..utils.messages import printable, size
from ..utils.tables import print_table
from .common import checked_device, tokenizer_of
from .evaluate import load_base, read_records

_CHAT_TEMPLATE_TOKENS = 2048  # room for what a template adds to a prompt
_TIMED_TOKENS = 33
# Calibration's is 0.
_SEED = 1


def generate(path: str, prompt: str, max_new_tokens: int, temperature: float, raw: bool, device: str | None) -> None:
    model = LlamaCpp(path, len(prompt.encode(errors="replace")) + _CHAT_TEMPLATE_TOKENS + max_new_tokens, device)
    for piece in model.answer(prompt, raw, max_new_tokens, temperature):
        print(printable(piece.replace("\r\n", "\n")), end="", flush=True)
    print()


def _windows_of_text(base: LlamaCpp, records: Records | None, tokens: int) -> list[Tensor]:
    if records is None or not all(isinstance(item, str) for item in records.items):
        raise ValueError("Against a GGUF file, --data must give plain text. The model's own folder takes any, or none.")
    ids = base.tokens("\n".join(records.items)[: 20 * tokens])[:tokens]  # few tokens are longer than 20 characters
    if len(ids) < 2:
        raise ValueError("the text is too short: it needs at least two tokens")
    return list(ids.split(base.context))


def _without_padding(base: PreTrainedModel, ours: LlamaCpp, tokens: int) -> language.Logits:
    """A converter may leave out the rows that no token has."""
    logits, width = language.logits_of(base), len(ours.file.get("tokenizer.ggml.tokens", ()))
    return lambda ids: logits(ids)[:, : max(width, tokens)]


def evaluate(
    path: str, against: str | None, data: Path | None, tokens: int, as_json: bool, device: str | None, trust: bool
) -> None:
    if against is None:
        raise ValueError("A GGUF file does not record its base. Give that model, or its float GGUF, with --against.")
    records, model = read_records(data), LlamaCpp(path, samples.SAMPLE_TOKENS, device, keeps_logits=True)
    base_logits: language.Logits
    if is_gguf(against):
        other = LlamaCpp(against, samples.SAMPLE_TOKENS, device, keeps_logits=True)
        windows, base_logits, base_bytes = _windows_of_text(other, records, tokens), other.logits, other.file.nbytes
    else:
        base, folder = load_base(against, {}, checked_device(device), trust)
        if not samples.can_write(base):
            raise ValueError(f"{path} cannot be compared with {type(base).__name__}")
        tokenizer = tokenizer_of([folder], trust)
        windows = inputs.windows(base, records, tokenizer, tokens, _SEED)
        base_logits = _without_padding(base, model, len(tokenizer))
        base_bytes = sum(file.stat().st_size for file in modelfiles.weight_files(folder))
    windows = [part.cpu() for ids in windows for part in ids.split(model.context) if len(part) > 1]
    if int(torch.cat(windows).max()) >= len(model.file.get("tokenizer.ggml.tokens", ())):
        raise ValueError(f"{path} and {against} have different vocabularies")
    figures: dict[str, Any] = language.compare(model.logits, base_logits, windows)
    speed, loss = model.decode_speed(windows[0][:_TIMED_TOKENS]), measures.size_of_loss(figures)
    text = "text that the base model wrote" if records is None else "a text file"
    if as_json:
        more = {"text": text, "bytes": model.file.nbytes, "base_bytes": base_bytes, "tokens_per_second": speed}
        print(json.dumps(figures | more | {"loss": loss}, indent=2))
        return
    sizes = f"{size(model.file.nbytes)}, and the base model's {size(base_bytes)}"
    print_table([*labelled(figures), ("Size", sizes), ("Tokens a second (llama.cpp)", f"{speed:.1f}")])
    print(f"\nThe loss is {loss}, on {text}.")
