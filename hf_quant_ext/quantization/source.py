"""A source that is quantized already: what may be asked of it, and which of its layers need no new codes."""

import collections

from torch import nn

from hf_quant_kernels import QuantizedWeight, Scheme

from ..algorithms.exact import exactly, might_hold
from ..config import ExtConfig
from ..model.selection import Selection
from ..model.structure import Layer
from ..nn import ExpandingWeight, expanded
from ..utils import workspace
from ..utils.messages import format_names


class QuantizedSource:
    def __init__(self, format_name: str, schemes: dict[str, Scheme], is_folded: bool) -> None:
        """`schemes` are by the float weight's key."""
        self.format_name, self.schemes, self.is_folded = format_name, schemes, is_folded
        self._kept: set[str] = set()

    def check(self, config: ExtConfig, selection: Selection) -> None:
        """A format may widen a few layers by itself, as GGUF does. Those are let through."""
        layers = [layer for layer in selection.chosen() if layer.key in self.schemes]
        total, target = sum(layer.numel for layer in layers), config.recipe().target_bits
        held = sum(layer.numel * self.schemes[layer.key].bits for layer in layers)
        if target is not None and target * total > held:
            raise ValueError(f"target_bits={target} asks for more bits than the source has, {held / total:.3g}.")
        is_automatic = target is not None or config.max_size is not None
        wider = [layer for layer in layers if selection.schemes[layer.name].bits > self.schemes[layer.key].bits]
        if is_automatic or 2 * sum(layer.numel for layer in wider) <= total:
            by_argument = [selection.head] if config.lm_head_bits else []
            by_argument += selection.embeddings if config.embedding_bits else []
            wider = [layer for layer in wider if "nbits" in selection.changes[layer.name] or layer in by_argument]
        if wider:
            asked, own = selection.schemes[wider[0].name].bits, self.schemes[wider[0].key].bits
            raise ValueError(
                f"This asks for {asked} bits where the source has {own}, in {format_names(x.name for x in wider)}. "
                f"More bits would only take room. Ask for at most {own}, or quantize its base model."
            )

    def kept(self, layer: Layer, weight: ExpandingWeight, wanted: Scheme, config: ExtConfig) -> QuantizedWeight | None:
        """The source's own codes, if they meet the request."""
        if not (might_hold(weight.scheme, wanted) and config.holds_any_scales(wanted)):
            return None
        found = exactly(packed := weight.read(), wanted)
        # Experts are symmetric only by default, which is not worth a second rounding.
        if found is None and layer.is_experts and config.scheme({}).zero_point == "int" and not config.max_size:
            found = exactly(packed, wanted._replace(zero_point="int"))
        if found is not None:
            self._kept.add(layer.key)
        return found

    def record(self) -> dict[str, object]:
        """For our key in the checkpoint."""
        usual = collections.Counter(self.schemes.values()).most_common(1)[0][0]
        source = {"format": self.format_name, "scheme": str(usual), "layers_kept": len(self._kept)}
        return {"source": source} | ({"folded_before": True} if self.is_folded else {})


def expand_the_rest(model: nn.Module) -> None:
    """The source's weights that stay in floating point."""
    made: dict[int, tuple[ExpandingWeight, nn.Parameter]] = {}  # by id, so that tied ones stay tied
    space = workspace.current()
    for name, module in model.named_modules():
        for attribute, weight in module._parameters.items():
            if isinstance(weight, ExpandingWeight):
                if id(weight) not in made:
                    dense = space.spill(f"float.{name}.{attribute}", {"weight": expanded(weight)})["weight"]
                    made[id(weight)] = weight, nn.Parameter(dense.to(weight.device))
                module._parameters[attribute] = made[id(weight)][1]
