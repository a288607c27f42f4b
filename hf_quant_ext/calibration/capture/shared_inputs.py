"""Finds the layers of a block that read one tensor, and so share a Hessian."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ...model.structure import Layer
from .block_inputs import BlockInputs
from .runner import BlockRunner, watching


@dataclass(eq=False)
class SharedInput:
    layers: list[Layer]
    exclusive: bool = True  # nothing that stays in floating point reads it too
    earlier: list[nn.Module] = field(default_factory=list)  # modules with weights that ran before, nearest first

    @property
    def module(self) -> nn.Module:
        """Where the input is read."""
        return self.layers[0].slot.module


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


# A `SharedInput` that can be sent to another rank, or used in another block: numbers of layers, and names of modules.
Description = tuple[list[int], bool, list[str]]


def described(groups: list[SharedInput], block: nn.Module, layers: list[Layer]) -> list[Description]:
    names = {module: name for name, module in block.named_modules()}
    return [(list(map(layers.index, x.layers)), x.exclusive, [names[module] for module in x.earlier]) for x in groups]


def as_described(groups: list[Description], block: nn.Module, layers: list[Layer]) -> list[SharedInput]:
    return [
        SharedInput([layers[number] for number in numbers], exclusive, list(map(block.get_submodule, earlier)))
        for numbers, exclusive, earlier in groups
    ]
