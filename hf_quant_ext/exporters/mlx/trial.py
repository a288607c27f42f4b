"""For a family that is not listed: whether mlx-lm gives its logits."""

import copy
import importlib
import importlib.util
from pathlib import Path
from typing import Any

import numpy
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ...formats import UnsupportedCheckpoint
from ...utils.devices import input_device
from ...utils.messages import cause

_TOKENS = 48
# A miniature has no more than these, where its config has such a setting. Its context is so short that a few tokens
# show how its rope is scaled.
_MINIATURE = {"vocab_size": 512, "intermediate_size": 128, "moe_intermediate_size": 64}
_FEWEST_BLOCKS, _FIRST_CONTEXT = 4, 16


def check_installed(kind: str) -> None:
    if importlib.util.find_spec("mlx_lm") is None:
        raise ImportError(f"An export of a {kind} model is tried in mlx-lm before it is published: pip install mlx-lm")
    name = importlib.import_module("mlx_lm.utils").MODEL_REMAPPING.get(kind, kind)
    if not name.isidentifier() or importlib.util.find_spec(f"mlx_lm.models.{name}") is None:
        raise UnsupportedCheckpoint(f"mlx-lm has no {kind} model")


def _with_fewer_blocks(config: PreTrainedConfig) -> None:
    """As many as it takes to have one of each kind."""
    total = config.num_hidden_layers
    by_block = {name: value for name, value in vars(config).items() if isinstance(value, list) and len(value) == total}
    firsts = [kinds.index(kind) for kinds in by_block.values() for kind in kinds]
    config.num_hidden_layers = count = min(total, max(_FEWEST_BLOCKS, 1 + max(firsts, default=0)))
    vars(config).update({name: kinds[:count] for name, kinds in by_block.items()})


def _miniature_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """With all the settings that could be misread, and few weights."""
    config = copy.deepcopy(config)
    settings = vars(config)
    settings.pop("quantization_config", None)
    _with_fewer_blocks(config)
    for name, most in _MINIATURE.items():
        if isinstance(settings.get(name), int):
            settings[name] = min(settings[name], most)
    settings |= {name: 0 for name, value in settings.items() if name.endswith("_token_id") and value}
    rope: dict[str, Any] = settings.get("rope_parameters") or {}
    for part in (rope, *(part for part in rope.values() if isinstance(part, dict))):
        if "original_max_position_embeddings" in part:
            part["original_max_position_embeddings"] = _FIRST_CONTEXT
    config.dtype = torch.float32
    return config


@torch.no_grad()
def miniature(empty: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """Its random weights make attention sharp, and every norm and bias count."""
    model = type(empty)(_miniature_config(empty.config))
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        else:
            weight.add_(torch.randn_like(weight), alpha=0.1)
    model.save_pretrained(folder)
    return type(empty).from_pretrained(folder)  # only a load notes the names that its weights are stored under


@torch.no_grad()
def compare(model: PreTrainedModel, folder: Path, most_distance: float) -> None:
    mx, utils = map(importlib.import_module, ("mlx.core", "mlx_lm.utils"))
    ids = torch.randint(model.config.vocab_size, (1, _TOKENS), generator=torch.Generator().manual_seed(0))
    failure = f"mlx-lm does not run this {model.config.model_type} model as transformers does"
    try:
        logits = utils.load_model(folder)[0](mx.array(ids.tolist()))
    except (ValueError, TypeError, LookupError) as error:
        raise UnsupportedCheckpoint(f"{failure} ({cause(error)})") from None
    found = torch.tensor(numpy.array(logits.astype(mx.float32)))
    expected = model(ids.to(input_device(model))).logits.float().cpu()
    if not (distance := ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).median()) < most_distance:
        raise UnsupportedCheckpoint(f"{failure}: its logits differ by {distance:.0%}")
