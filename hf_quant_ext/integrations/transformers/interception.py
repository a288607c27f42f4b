"""Takes a checkpoint's quantized tensors out of transformers' hands, as it loads."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter

# Is given the first key to fill, and a function that reads its stored tensors. Returns the tensors to load.
Fill = Callable[[str, Callable[[], dict[str, Tensor]]], dict[str, Tensor]]


class _AsStored(ConversionOps):
    hf_quantizer = True  # tells transformers not to cast this operation's inputs

    def convert(self, input_dict: Any, *args: Any, **kwargs: Any) -> Any:
        return input_dict


class Interceptor(WeightConverter):
    """Takes tensors by their exact names. transformers makes one copy for each weight that it fills."""

    def __init__(self, targets: dict[str, str], fill: Fill) -> None:
        """`targets` maps each stored key, once renamed, to the first key that it fills."""
        super().__init__("quantized", "quantized", [_AsStored()])
        self.targets, self.fill = targets, fill

    def __deepcopy__(self, memo: Any) -> "Interceptor":
        clone = object.__new__(Interceptor)
        for name in (*WeightConverter.__slots__, *WeightConverter.__base__.__slots__, "targets", "fill"):
            object.__setattr__(clone, name, getattr(self, name))
        clone.collected_tensors = {}
        return clone

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        target = self.targets.get(source_key)
        return (source_key, None) if target is None else (target, self.source_patterns[0])

    def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
        self.collected_tensors[source_key] = [future]

    def convert(self, layer_name: str, loading_info: Any = None, **kwargs: Any) -> dict[str, Tensor]:
        filled = self.fill(layer_name, lambda: {key: found[0] for key, found in self.materialize_tensors().items()})
        if loading_info is not None:
            loading_info.missing_keys.discard(layer_name)  # a float weight's key, if it was packed on the way
        return filled
