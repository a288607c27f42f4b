"""The figures for models that are not causal language models, and what any figures amount to."""

import difflib
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from ..algorithms.divergence import kl_divergence
from ..data.samples import Batch, clamp_seq_len, prepare_batch
from ..utils.devices import input_device

Figures = dict[str, float]
_MOST_WORDS = 256  # after each picture or sound
_LONGEST_OUTPUT = 128
_NEIGHBOURS = 5
# Each takes one text's vectors, [tokens, width]. The names are those of sentence-transformers.
_POOLING: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda rows: rows[0],
    "lasttoken": lambda rows: rows[-1],
    "max": lambda rows: rows.amax(0),
    "mean": lambda rows: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": lambda rows: torch.arange(1.0, len(rows) + 1) @ rows / (len(rows) * (len(rows) + 1) / 2),
}
# Where a small loss ends, and where a moderate one does.
_MOST = {"kl": (0.05, 0.2)}
_LEAST = {
    "cosine": (0.99, 0.97),
    "neighbour_agreement": (0.9, 0.75),
    "label_agreement": (0.98, 0.93),
    "correlation": (0.99, 0.97),
}


def size_of_loss(figures: Figures) -> str:
    """By the worst of the figures. One that is NaN passes no limit."""
    for level, word in enumerate(("small", "moderate")):
        is_close = all(figures[name] <= limits[level] for name, limits in _MOST.items() if name in figures)
        if is_close and all(figures[name] >= limits[level] for name, limits in _LEAST.items() if name in figures):
            return word
    return "large"


@torch.no_grad()
def outputs_of(model: PreTrainedModel, batch: Batch) -> Any:
    if hasattr(model, "get_text_features") and hasattr(model, "get_image_features") and not model.can_generate():
        # CLIP and its like run whole only on pairs.
        inputs = _moved(model, batch)
        if "pixel_values" in inputs:
            return model.get_image_features(pixel_values=inputs["pixel_values"])
        return model.get_text_features(**inputs)
    if model.config.is_encoder_decoder and not model.can_generate():
        inputs = _moved(model, batch)
        return (model.get_encoder() if model.base_model is model else model)(**inputs)
    return model(**prepare_batch(model, batch))


def _moved(model: PreTrainedModel, batch: Batch) -> Batch:
    return {
        name: value.to(input_device(model), model.dtype if value.is_floating_point() else None)
        if isinstance(value, Tensor)
        else value
        for name, value in batch.items()
    }


def compare(model: PreTrainedModel, base: PreTrainedModel, batches: list[Batch], pooling: list[str]) -> Figures:
    """Each batch holds one sample. `pooling` is how sentence-transformers runs the model, if it does."""
    if base.config.is_encoder_decoder and base.can_generate() and not pooling:
        figures = _of_writing(model, base, batches)
    elif not pooling and not {"logits", "start_logits"}.isdisjoint(outputs_of(base, batches[0])):
        figures = _of_labels(model, base, batches)
    else:
        figures = _of_vectors(*(_vectors(m, batches, pooling) for m in (model, base)))
    return figures | {"samples": len(batches)}


def compare_on_media(model: PreTrainedModel, base: PreTrainedModel, batches: list[Batch]) -> Figures:
    """For a language model that sees or hears: what it predicts for the words that follow a picture or a sound."""
    marks = [getattr(base.config, f"{kind}_token_id", None) for kind in ("image", "audio")]
    pairs = []
    for batch in batches:
        ids = batch["input_ids"][0].tolist()
        start = max((place for place, token in enumerate(ids) if token in marks), default=0)
        ours, theirs = (outputs_of(m, batch).logits[0, start:][:_MOST_WORDS].float().cpu() for m in (model, base))
        _check_alike(ours, theirs)
        pairs.append(_of_distributions([(ours, theirs)]))
    kl, agreement = map(statistics.mean, zip(*pairs, strict=True))
    return {"kl": kl, "top_token_agreement": agreement, "samples": len(batches)}


def _check_alike(ours: Tensor, theirs: Tensor) -> None:
    if ours.shape != theirs.shape:
        raise ValueError(f"the models give outputs of different shapes ({list(ours.shape)} and {list(theirs.shape)})")


def _of_distributions(pairs: list[tuple[Tensor, Tensor]]) -> tuple[float, float]:
    """The mean KL divergence and the agreement on the top choice, over the rows of each pair of logits."""
    kl = torch.cat([kl_divergence(theirs, ours) for ours, theirs in pairs])
    same = torch.cat([ours.argmax(-1) == theirs.argmax(-1) for ours, theirs in pairs])
    return float(kl.mean()), float(same.float().mean())


@torch.no_grad()
def _written(model: PreTrainedModel, batch: Batch) -> tuple[Tensor, int]:
    """Its greedy output, with the tokens that start the decoder, and how many of the tokens it chose itself."""
    options = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True, "output_scores": True}
    length = clamp_seq_len(model, min(_LONGEST_OUTPUT, getattr(model.config, "max_target_positions", _LONGEST_OUTPUT)))
    found = model.generate(**_moved(model, batch), max_length=length, **options)
    return found.sequences.cpu(), len(found.scores)


def _of_writing(model: PreTrainedModel, base: PreTrainedModel, batches: list[Batch]) -> Figures:
    """Both models are led through what the base writes, so one wrong token does not spoil the rest.

    The model also writes freely, which shows what being led hides, such as a loop.
    """
    sums, alike = torch.zeros(3, dtype=torch.float64), []
    for batch in batches:
        written, chosen = _written(base, batch)
        led = batch | {"decoder_input_ids": written[:, :-1]}
        ours, theirs = (outputs_of(m, led).logits[0, -chosen:].cpu() for m in (model, base))
        _check_alike(ours, theirs)
        sums += len(ours) * torch.tensor([*_of_distributions([(ours, theirs)]), 1])
        start = written.shape[1] - chosen
        free, expected = (ids[0, start:].tolist() for ids in (_written(model, batch)[0], written))
        alike.append(difflib.SequenceMatcher(None, free, expected, autojunk=False).ratio())
    kl, agreeing, tokens = sums.tolist()
    freely = {"same_outputs": alike.count(1) / len(alike), "output_overlap": statistics.mean(alike)}
    return {"kl": kl / tokens, "top_token_agreement": agreeing / tokens} | freely


def _logits(model: PreTrainedModel, batch: Batch) -> Tensor:
    """A row for each choice that the model makes: of a text's label, a token's, a pixel's, or an answer's ends."""
    found = outputs_of(model, batch)
    if "start_logits" in found:
        return torch.cat([found.start_logits, found.end_logits]).float().cpu()
    logits = found.logits.movedim(1, -1) if found.logits.dim() == 4 else found.logits
    if "labels" in batch and batch["labels"].shape == logits.shape[:-1]:  # a masked model is judged on its blanks
        logits = logits[batch["labels"].to(logits.device) >= 0]
    return logits.flatten(0, -2).float().cpu()


def _of_labels(model: PreTrainedModel, base: PreTrainedModel, batches: list[Batch]) -> Figures:
    pairs = [(_logits(model, batch), _logits(base, batch)) for batch in batches]
    _check_alike(*pairs[0])
    problem = getattr(base.config, "problem_type", None)
    if problem == "multi_label_classification":  # each label is a choice of its own, between yes and no
        pairs = [(F.pad(ours.reshape(-1, 1), (1, 0)), F.pad(theirs.reshape(-1, 1), (1, 0))) for ours, theirs in pairs]
    elif problem == "regression" or pairs[0][0].shape[-1] == 1:
        scores = torch.stack([torch.cat(side).flatten() for side in zip(*pairs, strict=True)])
        # Of ranks, since the gap between good and bad matches would hide any error in the scores themselves.
        ranks = scores.argsort().argsort().where(scores.isfinite(), torch.nan)
        return {"correlation": float(torch.corrcoef(ranks)[0, 1])}
    kl, agreement = _of_distributions(pairs)
    # Among many tokens, near ties are usual, so there the KL divergence alone decides the verdict.
    picks_tokens = type(base).__name__.endswith(("ForMaskedLM", "ForQuestionAnswering"))
    return {"top_token_agreement" if picks_tokens else "label_agreement": agreement, "kl": kl}


def _vectors(model: PreTrainedModel, batches: list[Batch], pooling: list[str]) -> Tensor:
    if unknown := set(pooling) - _POOLING.keys():
        raise ValueError(f"eval does not know the pooling mode {unknown.pop()!r}")
    vectors = []
    for batch in batches:
        found = outputs_of(model.base_model if pooling else model, batch)
        if hasattr(model, "get_text_features"):
            vectors.append(found.pooler_output[0].float().cpu())
            continue
        if "last_hidden_state" not in found:
            raise ValueError(
                f"{type(model).__name__} gives neither logits nor hidden states, so eval cannot measure it"
            )
        states = found.last_hidden_state[0].float().cpu()
        rows = states.flatten(1).T if states.dim() == 3 else states  # a convolutional model has its channels first
        vectors.append(torch.cat([_POOLING[mode](rows) for mode in pooling or ["mean"]]))
    return F.normalize(torch.stack(vectors), dim=-1)


def _of_vectors(ours: Tensor, theirs: Tensor) -> Figures:
    _check_alike(ours, theirs)
    cosines = (ours * theirs).sum(-1)
    # With few samples, most of them would be among the nearest by chance.
    count = max(1, min(_NEIGHBOURS, len(ours) // 4))
    nearest = [(side @ side.T).fill_diagonal_(-2).topk(count).indices for side in (ours, theirs)]
    shared = (nearest[0][:, :, None] == nearest[1][:, None]).any(-1).float().mean()
    figures = {"cosine": float(cosines.mean()), "least_cosine": float(cosines.min())}
    return figures | {"neighbour_agreement": float(shared)} if len(ours) > 2 else figures
