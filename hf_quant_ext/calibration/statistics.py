"""What a block's layers receive."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ..algorithms.activations import Sample
from ..algorithms.recipe import InputStatistics
from ..model.structure import Layer
from ..nn.experts import route_sorted, takes_sorted_tokens
from ..utils.messages import with_layer_name
from .lockstep import BlockInputs
from .runner import BlockRunner, watching

_SAMPLE_ROWS = 1024
_EXTREME_ROWS = 4
# Every token attends to the first, so an error there spreads. It counts as this share of its whole sequence.
_FIRST_TOKENS = 0.125
_PANEL = 256
# How far a Hessian is shrunk toward the identity: this share of its median diagonal, times its width over its tokens.
_SHRINKAGE = 3.0


@dataclass(eq=False)
class SharedInput:
    """Linear layers that read one tensor."""

    layers: list[Layer]
    exclusive: bool = True  # nothing that stays in floating point reads it too
    earlier: list[nn.Module] = field(default_factory=list)  # modules with weights that ran before, nearest first
    tokens: int = 0
    hessian: Tensor | None = None
    _rows: list[Tensor] = field(default_factory=list)
    _counts: list[Tensor] = field(default_factory=list)

    def add(self, inputs: Tensor, mask: Tensor | None, sample_rows: int) -> None:
        x = real_rows(inputs, mask)
        if not len(x):
            return
        self.tokens += len(x)
        self.hessian = add_moments(self.hessian, x)
        if inputs.dim() == 3:
            firsts = inputs[torch.arange(len(inputs), device=x.device), _starts(inputs, mask)]
            add_moments(self.hessian, firsts * (_FIRST_TOKENS * len(x) / len(firsts)) ** 0.5)
        if sample_rows:
            extreme = x.abs().amax(1).topk(min(_EXTREME_ROWS, len(x))).indices
            spaced = torch.linspace(0, len(x) - 1, min(sample_rows, len(x)) + 2)[1:-1].long().to(x.device)
            self._rows.append(x[torch.cat([extreme, spaced])])
            self._counts.append(torch.cat([x.new_ones(len(extreme)), x.new_full(spaced.shape, len(x) / len(spaced))]))

    def statistics(self) -> InputStatistics:
        assert self.hessian is not None
        sample = Sample(torch.cat(self._rows), torch.cat(self._counts)) if self._rows else None
        with with_layer_name(self.layers[0].name):
            return InputStatistics(mirrored(self.hessian), self.tokens, sample)


def add_moments(hessian: Tensor | None, x: Tensor) -> Tensor:
    """Adds x.T @ x to the lower triangle, which is half the work. `mirrored` completes it."""
    hessian = x.new_zeros(x.shape[1], x.shape[1]) if hessian is None else hessian
    for start in range(0, x.shape[1], _PANEL):
        end = start + _PANEL
        hessian[start:end, :end].addmm_(x[:, start:end].T, x[:, :end])
    return hessian


def mirrored(hessian: Tensor) -> Tensor:
    if not hessian.diagonal().isfinite().all():
        raise ValueError("its calibration inputs hold NaN or infinite values; try dtype=torch.bfloat16 or float32")
    for start in range(_PANEL, len(hessian), _PANEL):
        hessian[:start, start : start + _PANEL] = hessian[start : start + _PANEL, :start].T
    return hessian


def shrunk(hessian: Tensor, tokens: int, more: float = 0.0) -> InputStatistics:
    """From the sum of `add_moments`. A correlation that few tokens show is mostly chance, and would hurt other text."""
    diagonal = mirrored(hessian).diagonal()
    if len(live := diagonal[diagonal > 0]):
        diagonal.add_(live.median() * (more + _SHRINKAGE * len(hessian) / tokens))
    return InputStatistics(hessian, tokens)


def first_token_weights(x: Tensor, mask: Tensor | None) -> Tensor:
    """Factors [..., 1] for the rows of x, which count each sequence's first token as `SharedInput.add` does."""
    weights = torch.ones_like(x[..., :1])
    if x.dim() == 3:
        weights[torch.arange(len(x), device=x.device), _starts(x, mask)] = (1 + _FIRST_TOKENS * x.shape[1]) ** 0.5
    return weights


def _starts(x: Tensor, mask: Tensor | None) -> Tensor | int:
    return mask.int().argmax(1).to(x.device) if mask is not None and mask.shape == x.shape[:2] else 0


def find_shared_inputs(runner: BlockRunner, layers: list[Layer], probe: BlockInputs) -> list[SharedInput]:
    """In the order in which they run. A layer that the probe does not reach is a group of its own."""
    by_module = {layer.slot.module: layer for layer in layers}
    seen: list[tuple[nn.Module, Tensor]] = []  # holds each input, so that no address is used twice

    def note(module: nn.Module, inputs: list[Any]) -> None:
        if inputs and isinstance(inputs[0], Tensor) and all(module is not other for other, _ in seen):
            seen.append((module, inputs[0]))

    with watching([module for module in runner.block.modules() if module._parameters], note):
        runner.run(probe)
    groups: dict[Any, SharedInput] = {}
    addresses = [(x.data_ptr(), x.numel(), x.shape[-1:], x.stride()[-1:]) for _, x in seen]
    for place, ((module, _), address) in enumerate(zip(seen, addresses, strict=True)):
        if module in by_module:
            earlier = [other for other, _ in reversed(seen[:place])]
            groups.setdefault(address, SharedInput([], earlier=earlier)).layers.append(by_module.pop(module))
    for address, group in groups.items():
        group.exclusive = addresses.count(address) == len(group.layers)
    return [*groups.values(), *(SharedInput([layer], exclusive=False) for layer in by_module.values())]


def real_rows(x: Tensor, mask: Tensor | None) -> Tensor:
    """[tokens, K] without padding."""
    rows = x.reshape(-1, x.shape[-1])
    padded = mask is not None and x.shape[:-1] in (mask.shape, (mask.numel(),))
    return rows[mask.flatten().to(x.device)] if padded and mask is not None else rows


def gather(
    runner: BlockRunner, groups: list[SharedInput], experts: list[nn.Module], calls: list[BlockInputs], sampled: bool
) -> dict[nn.Module, list[Tensor]]:
    """Fills in the groups. Gives each module of experts' inputs [T, K], choices and gates [T, S], on the CPU."""
    firsts = {group.layers[0].slot.module: group for group in groups}
    routed: dict[nn.Module, list[list[Tensor]]] = {module: [] for module in experts}
    for call in calls:

        def note(module: Any, inputs: list[Any], mask: Tensor | None = call.mask) -> None:
            if module in firsts:
                firsts[module].add(inputs[0], mask, max(16, _SAMPLE_ROWS // len(calls)) if sampled else 0)
            elif takes_sorted_tokens(module):
                count = module.down_proj.shape[0]
                parts = [
                    real_rows(x, None if mask is None else mask.repeat(count, 1))
                    for x in route_sorted(module, inputs[0])
                ]
                routed[module].append([part[parts[1][:, 0] < count].cpu() for part in parts])
            else:
                routed[module].append([real_rows(given, mask).cpu() for given in inputs[:3]])

        with watching([*firsts, *experts], note):
            runner.run(call)
    return {module: [torch.cat(parts) for parts in zip(*seen, strict=True)] for module, seen in routed.items() if seen}
