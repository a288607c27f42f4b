"""`rotate`, which several methods take."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..utils.messages import format_names, warn
from .base import ExtConfig

if TYPE_CHECKING:
    from ..model.selection import Selection

ROTATION = 64
# Twice what a narrow model gets otherwise. Who gives up readers wants the least loss, and this takes a tenth off.
LEAST_TOKENS = 4096


class RotatingConfig(ExtConfig):
    rotate = False

    @property
    def _least_tokens(self) -> int:
        return LEAST_TOKENS if self.rotate else 0

    def _rotation(self, changes: Mapping[str, Any], experts: bool) -> int | None:
        # vLLM would leave the rotation of experts out, so only an override asks for it.
        return ROTATION if changes.get("rotate", self.rotate and not experts) else None

    def fit(self, selection: "Selection") -> None:
        chosen, schemes = selection.chosen(), selection.schemes
        if self.rotate and any(layer.is_experts and "rotate" not in selection.changes[layer.name] for layer in chosen):
            warn(
                "Experts are not rotated, because vLLM cannot run that. overrides={'experts': {'rotate': True}} "
                "rotates them too, and the model is then saved as hqq_ext."
            )
        if (head := selection.head) is not None and "rotate" not in selection.changes[head.name]:
            schemes[head.name] = schemes[head.name]._replace(rotation=None)  # vLLM would leave that out too
        if odd := [layer.name for layer in chosen if layer.shape[-1] % (schemes[layer.name].rotation or 1)]:
            warn(f"{ROTATION} does not divide the width of {format_names(odd)}, so they are not rotated.")
        for name in odd:
            schemes[name] = schemes[name]._replace(rotation=None)
