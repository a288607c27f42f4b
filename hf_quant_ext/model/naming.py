"""transformers renames and merges many weights as it loads. This maps a layer back to its names in a checkpoint."""

from transformers import PreTrainedModel
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    WeightTransform,
    rename_source_key,
)

from ..utils import compat
from .structure import Layer

# vLLM's names for one expert's matrices, for models whose float checkpoints store experts fused.
EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}
# And the ends of its keys where gate and up rows are interleaved, and stay one matrix.
_WHOLE_EXPERTS = {"gate_up_proj": "w13_weight", "down_proj": "w2_weight"}


def used_transforms(model: PreTrainedModel) -> list[WeightTransform]:
    """Those that were needed to load the model."""
    return getattr(model, compat.WEIGHT_CONVERSIONS) or []


def split(transforms: list[WeightTransform]) -> tuple[list[WeightRenaming], list[WeightConverter]]:
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    return renamings, [transform for transform in transforms if isinstance(transform, WeightConverter)]


def stacks_experts(converter: WeightConverter) -> bool:
    """Whether a converter only stacks per-expert matrices, each source pattern's under the one before."""
    steps = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
    return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def parts_of(layer: Layer) -> int:
    """How many matrices each expert stores for this projection."""
    return 1 if layer.is_interleaved else len(EXPERT_PARTS[layer.slot.attribute])


class StoredNames:
    def __init__(self, transforms: list[WeightTransform]) -> None:
        """`transforms` are those that loading applies, in its order."""
        forward, converters = split(transforms)
        self._renamings = [renaming.reverse_transform() for renaming in reversed(forward)]
        self._stackers = [converter.reverse_transform() for converter in converters if stacks_experts(converter)]
        self._keys: dict[str, str] = {}  # a large MoE has 100,000, and each is asked for many times

    def key(self, key: str) -> str:
        """A state dict key after the renamings alone."""
        if key not in self._keys:
            self._keys[key] = rename_source_key(key, self._renamings, [])[0]
        return self._keys[key]

    def modules(self, layer: Layer) -> list[str]:
        """A linear layer's stored name, or those of each expert's parts in turn."""
        if not layer.is_experts:
            return [self.key(layer.key).removesuffix(".weight")]
        return [key.removesuffix(".weight") for key in self.expert_keys(layer)]

    def expert_keys(self, layer: Layer) -> list[str]:
        """The weight keys of each expert's parts in turn."""
        parent, patterns = layer.name.rpartition(".")[0], self._native_patterns(layer)
        if layer.is_interleaved and layer.slot.holder is not None:
            patterns = [f"{parent}.*.{_WHOLE_EXPERTS[layer.slot.attribute]}"]
        elif patterns is None:
            patterns = [f"{parent}.*.{part}.weight" for part in EXPERT_PARTS[layer.slot.attribute]]
        return [self.key(pattern.replace("*", str(number))) for number in range(layer.shape[0]) for pattern in patterns]

    def is_native(self, layer: Layer) -> bool:
        """Whether transformers itself knows these experts one by one."""
        return self._native_patterns(layer) is not None

    def _native_patterns(self, layer: Layer) -> list[str] | None:
        for stacker in self._stackers:
            renamed, matched = stacker.rename_source_key(layer.key)
            targets = stacker.target_patterns
            if matched and len(targets) == parts_of(layer) and renamed.count("*") == 1 and not layer.slot.transposed:
                patterns = [renamed.replace(targets[0], target) for target in targets]
                return patterns if all(pattern.endswith(".weight") for pattern in patterns) else None
        return None


def spellings(layer: Layer, names: StoredNames) -> list[str]:
    """Every name that a user may know the layer by."""
    stored = names.modules(layer)
    if layer.is_experts:
        stored = [*stored[: parts_of(layer)], names.key(layer.key).removesuffix(".weight")]
    return list(dict.fromkeys([layer.name, *stored]))
