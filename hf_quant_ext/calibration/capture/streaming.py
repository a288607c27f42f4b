"""Lets the whole float model run on devices that cannot hold it."""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor, nn

from ...model.structure import Layer
from ...nn import ExpandingWeight


class Streaming(contextlib.ExitStack):
    """Weights that wait on the CPU visit their device for their block's forward.

    By block and not by layer, since some blocks read a layer's weight without calling the layer, as Mamba's do.
    """

    def __init__(self, blocks: dict[nn.Module, list[Layer]], devices: dict[Layer, torch.device]) -> None:
        super().__init__()
        self.bytes = 0
        self._visiting: dict[int, Tensor] = {}  # each weight at home, by the address of its copy
        for block, layers in blocks.items():
            homes = {layer: getattr(*layer.slot) for layer in layers}
            homes = {layer: weight for layer, weight in homes.items() if weight.device != devices[layer]}
            if homes:
                self.bytes += sum(weight.nbytes for weight in homes.values())
                self.enter_context(block.register_forward_pre_hook(functools.partial(self._bring, homes, devices)))
                self.enter_context(block.register_forward_hook(functools.partial(self._leave, homes), always_call=True))

    def _bring(self, homes: dict[Layer, Tensor], devices: dict[Layer, torch.device], *_: Any) -> None:
        for layer, home in homes.items():
            visitor = layer.slot.module._parameters[layer.slot.attribute] = home.to(devices[layer])
            self._visiting[_address(visitor)] = home

    def _leave(self, homes: dict[Layer, Tensor], *_: Any) -> None:
        for layer, home in homes.items():
            self._visiting.pop(_address(getattr(*layer.slot)), None)
            layer.slot.module._parameters[layer.slot.attribute] = home

    def saving_for_backward(self, model: nn.Module) -> contextlib.AbstractContextManager[Any]:
        """Activations wait for the backward pass on the CPU. Weights are not copied: they are found again."""
        staying = set(map(_address, model.parameters()))

        def pack(tensor: Tensor) -> Any:
            address, device = _address(tensor), tensor.device
            if (home := self._visiting.get(address)) is not None:
                view = tensor.shape, tensor.stride(), tensor.storage_offset()
                return lambda: home.detach().to(device).as_strided(*view)
            kept = tensor.detach() if address in staying else tensor.detach().cpu()
            return lambda: kept.to(device)

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda fetch: fetch())


def _address(tensor: Tensor) -> int:
    if isinstance(tensor, ExpandingWeight):
        return id(tensor.read)
    return tensor.untyped_storage().data_ptr()
