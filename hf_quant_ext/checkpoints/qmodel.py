"""The `qmodel.pt` of hqq and Pruna: a pickle of each module's state. None of its code is run."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..formats import CheckpointError, HqqCodec
from .modelfiles import read_json


def _as_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value.detach().clone(memory_format=torch.contiguous_format)
    # Names of dtypes and packings follow from the other settings.
    return torch.tensor(value) if isinstance(value, bool | int | float | torch.Size) else None


def unpickle_to(source: Path, target: Path) -> Path:
    """Writes the same model into `target` in the `hqq` format."""
    path = source / "qmodel.pt"
    try:
        modules = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise CheckpointError(
            f"{path} is damaged, or holds objects whose code would have to run. It is not loaded."
        ) from None
    except (RuntimeError, EOFError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged: {str(error).split('.')[0]}") from None
    if not isinstance(modules, dict) or not all(isinstance(state, dict) for state in modules.values()):
        raise CheckpointError(f"{path} does not map module names to their states, as hqq writes it")
    tensors = {
        f"{name}.{key}": tensor
        for name, state in modules.items()
        for key, value in state.items()
        if (tensor := _as_tensor(value)) is not None
    }
    config = read_json(source / "config.json") | {
        "quantization_config": {"quant_method": HqqCodec.name, "quant_config": {}}
    }
    if (scale := next((tensor for key, tensor in tensors.items() if key.endswith(".scale")), None)) is not None:
        config.pop("torch_dtype", None)
        config["dtype"] = str(scale.dtype).removeprefix("torch.")  # hqq casts the model and does not tell its config
    target.mkdir(exist_ok=True)
    save_file(tensors, target / "model.safetensors", {"format": "pt"})
    (target / "config.json").write_text(json.dumps(config))
    if (source / "generation_config.json").exists():
        (target / "generation_config.json").write_bytes((source / "generation_config.json").read_bytes())
    return target
