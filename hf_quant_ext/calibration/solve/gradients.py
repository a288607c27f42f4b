"""What an error in each layer's output costs at the model's output, from probes of the Fisher information."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from ...algorithms.recipe import InputStatistics
from ...data.samples import Batch
from ...model.structure import Layer
from ..capture.block_inputs import BlockInputs, first_tensor
from ..capture.runner import BlockRunner, watching
from .statistics import HessianSum, real_rows, shrunk


def fisher_probe(output: Any, generator: torch.Generator) -> Tensor:
    """A random scalar whose gradient's covariance is the Fisher information."""
    logits = getattr(output, "logits", None)
    values = (output[0] if logits is None else logits).float()
    signs = torch.randn(values.shape, generator=generator).to(values.device)
    if logits is None or values.shape[-1] == 1:
        return (values * signs).sum()
    log_probabilities = values.log_softmax(-1)
    return (log_probabilities * (log_probabilities.detach() / 2).exp() * signs).sum()


@contextlib.contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Gradients are on, and no parameter has one."""
    trainable = {parameter: parameter.requires_grad for parameter in module.parameters()}
    module.requires_grad_(False)
    try:
        with torch.enable_grad():
            yield
    finally:
        for parameter, wanted in trainable.items():
            parameter.requires_grad_(wanted)


def _single_samples(batch: Batch) -> list[Batch]:
    """A backward pass keeps every block's activations, so it takes as few tokens as it can."""
    if batch.keys() <= {"input_ids", "use_cache"}:
        return [batch | {"input_ids": row} for row in batch["input_ids"].split(1)]
    return [batch]


def block_gradients(
    model: PreTrainedModel, blocks: list[nn.Module], batches: list[Batch], seed: int
) -> dict[nn.Module, dict[int, Tensor]]:
    """For each block and batch, a probe's gradient at the block's output. They wait on the CPU, in bfloat16."""
    found: dict[nn.Module, dict[int, Tensor]] = {block: {} for block in blocks}
    outputs: dict[nn.Module, Tensor] = {}

    def keep(block: nn.Module, output: Any) -> None:
        if (hidden := first_tensor(output)).is_floating_point() and hidden.numel():
            outputs.setdefault(block, hidden.requires_grad_())

    generator = torch.Generator().manual_seed(seed)
    with frozen(model), watching(blocks, after=keep):
        for number, batch in enumerate(logging.tqdm(batches, desc="Measuring gradients", unit="batch")):
            parts: dict[nn.Module, list[Tensor]] = {}
            for sample in _single_samples(batch):
                probe = fisher_probe(model(**sample), generator)
                gradients = torch.autograd.grad(probe, list(outputs.values()), materialize_grads=True)
                for block, gradient in zip(outputs, gradients, strict=True):
                    parts.setdefault(block, []).append(gradient.to("cpu", torch.bfloat16))
                outputs.clear()
            for block, rows in parts.items():
                found[block][number] = torch.cat(rows)
    return found


def output_statistics(
    runner: BlockRunner, layers: list[Layer], calls: list[BlockInputs], gradients: dict[int, Tensor]
) -> dict[Layer, InputStatistics]:
    """Carries the block's gradients back to its layers, and sums each one's Hessian [N, N]."""
    hessians = {layer.slot.module: HessianSum() for layer in layers}
    outputs: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, output: Tensor) -> Tensor:
        return outputs.setdefault(module, output.requires_grad_()).clone() if module not in outputs else output

    with frozen(runner.block), watching([layer.slot.module for layer in layers], after=keep):
        for call in (call for call in calls if call.batch in gradients):
            hidden, given = runner.read(call, [None]).get(None), gradients[call.batch]
            if hidden is not None and hidden.requires_grad and hidden.numel() == given.numel():
                found = torch.autograd.grad(
                    hidden, list(outputs.values()), given.to(hidden).view_as(hidden), materialize_grads=True
                )
                for module, gradient in zip(outputs, found, strict=True):
                    rows = real_rows(gradient.detach(), call.mask)
                    # By the root of its size, or a few tokens would be all that counts.
                    hessians[module].add(rows * rows.norm(dim=1, keepdim=True).clamp(min=1e-20).rsqrt())
            outputs.clear()
    sums = {layer: hessians[layer.slot.module] for layer in layers}
    return {layer: shrunk(summed.total()) for layer, summed in sums.items() if summed.tokens and summed.is_finite}
