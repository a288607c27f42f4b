"""Causal language models: what they lost, and their speed."""

import math
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from ..algorithms.divergence import kl_divergence
from ..data.samples import OnTokens

# From one sequence of token ids to [T, vocabulary], in float32 on the CPU.
Logits = Callable[[Tensor], Tensor]


def logits_of(model: PreTrainedModel) -> Logits:
    return lambda ids: model(input_ids=ids[None].to(model.device)).logits[0].float().cpu()


@torch.no_grad()
def compare(model: Logits, base: Logits, windows: list[Tensor]) -> dict[str, float]:
    """Means over every position of `windows`, which are vectors of token ids. Losses leave out each last position."""
    sums = torch.zeros(4, dtype=torch.float64)
    for ids in windows:
        ours, theirs = model(ids), base(ids)
        if ours.shape != theirs.shape:
            raise ValueError(f"the models have different vocabularies ({ours.shape[1]} and {theirs.shape[1]} tokens)")
        divergence = kl_divergence(theirs, ours).sum()
        losses = [F.cross_entropy(logits[:-1], ids[1:], reduction="sum") for logits in (ours, theirs)]
        sums += torch.stack([divergence, (ours.argmax(-1) == theirs.argmax(-1)).sum(), *losses])
    tokens = sum(map(len, windows))
    kl, agreeing, loss, base_loss = sums.tolist()
    return {
        "kl": kl / tokens,
        "top_token_agreement": agreeing / tokens,
        "perplexity": math.exp(loss / (tokens - len(windows))),
        "base_perplexity": math.exp(base_loss / (tokens - len(windows))),
        "tokens": tokens,
    }


def decode_speed(model: PreTrainedModel, prompt: Tensor, tokens: int = 32) -> float:
    """Steps a second through `generate`, from the first new token to the last. `prompt` is one sequence, or a batch."""
    times: list[float] = []
    clock = OnTokens(lambda _: times.append(time.perf_counter()))
    ids = torch.atleast_2d(prompt).to(model.device)
    for count in (3, tokens + 1):  # the first run warms up
        times.clear()
        # No token ends the run. `min_new_tokens` would do that too, but takes a millisecond for each token.
        options = {"max_new_tokens": count, "eos_token_id": 1 << 30, "do_sample": False, "pad_token_id": 0}
        model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), streamer=clock, **options)
    return (len(times) - 2) / (times[-1] - times[1])
