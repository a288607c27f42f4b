"""What an error in each layer's output costs at the model's output, from probes of the Fisher information."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging

from ...algorithms.recipe import InputStatistics
from ...data.samples import Batch
from ...model.structure import Layer
from ...utils import workspace
from ..capture.block_inputs import BlockInputs, first_tensor
from ..capture.runner import BlockRunner, watching
from .statistics import HessianSum, real_rows, shrunk

_COST_TOKENS = 512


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
    with torch.inference_mode(False), torch.enable_grad(), _with_ordinary_tensors(module):
        trainable = {parameter: parameter.requires_grad for parameter in module.parameters()}
        module.requires_grad_(False)
        try:
            yield
        finally:
            for parameter, wanted in trainable.items():
                parameter.requires_grad_(wanted)


@contextlib.contextmanager
def _with_ordinary_tensors(root: nn.Module) -> Iterator[None]:
    """Copies stand in for those that were loaded in inference mode, which no backward pass can use."""
    tables: list[Any] = [table for module in root.modules() for table in (module._parameters, module._buffers)]
    places = [(table, name, x) for table in tables for name, x in table.items() if x is not None and x.is_inference()]
    for table, name, tensor in places:
        copy = tensor.detach().clone()
        table[name] = nn.Parameter(copy, False) if isinstance(tensor, nn.Parameter) else copy
    try:
        yield
    finally:
        for table, name, tensor in places:
            table[name] = tensor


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


def _output_gradients(
    runner: BlockRunner, layers: list[Layer], call: BlockInputs, at_output: Callable[[Tensor], Tensor | None]
) -> dict[Layer, Tensor]:
    """Carries a gradient from the block's output, which `at_output` is shown, back to its layers' outputs [T, N]."""
    by_module = {layer.slot.module: layer for layer in layers}
    outputs: dict[nn.Module, Tensor] = {}

    def keep(module: nn.Module, output: Tensor) -> Tensor:
        return outputs.setdefault(module, output.requires_grad_()).clone() if module not in outputs else output

    with frozen(runner.block), watching(by_module, after=keep):
        hidden = runner.read(call, [None]).get(None)
        if hidden is None or not hidden.requires_grad or (given := at_output(hidden.detach())) is None:
            return {}
        found = torch.autograd.grad(hidden, list(outputs.values()), given, materialize_grads=True)
    gradients = {by_module[module]: real_rows(x, call.mask) for module, x in zip(outputs, found, strict=True)}
    # By the root of its size, or a few tokens would be all that counts.
    return {layer: x * x.norm(dim=1, keepdim=True).clamp(min=1e-20).rsqrt() for layer, x in gradients.items()}


def _shaped(gradient: Tensor, hidden: Tensor) -> Tensor | None:
    return gradient.to(hidden).view_as(hidden) if gradient.numel() == hidden.numel() else None


def output_statistics(
    runner: BlockRunner, layers: list[Layer], calls: list[BlockInputs], gradients: dict[int, Tensor]
) -> dict[Layer, InputStatistics]:
    """Each layer's Hessian [N, N], from the block's gradients."""
    sums = {layer: HessianSum() for layer in layers}
    for call in (call for call in calls if call.batch in gradients):
        given = functools.partial(_shaped, gradients[call.batch])
        for layer, rows in _output_gradients(runner, layers, call, given).items():
            sums[layer].add(rows)
    for layer, summed in sums.items():
        summed.add_other_ranks(layer.shape[0], runner.device)
    return {layer: shrunk(summed.total()) for layer, summed in sums.items() if summed.tokens and summed.is_finite}


def row_costs(runner: BlockRunner, layers: list[Layer], calls: list[BlockInputs]) -> dict[Layer, Tensor]:
    """What a squared error in each of a layer's outputs [N] costs at the block's own output.

    That takes no pass through the whole model, and only a few tokens.
    """
    generator = torch.Generator().manual_seed(0)

    def noise(hidden: Tensor) -> Tensor:  # the next norm divides an error by the size of its token
        sizes = hidden.square().mean(-1, keepdim=True).clamp(min=1e-30).sqrt()
        return torch.randn(hidden.shape, generator=generator, device="cpu").to(hidden) / sizes

    costs: dict[str, Tensor] = {}
    tokens, ranks = 0, workspace.ranks()
    for call in sorted(calls, key=lambda call: call.hidden.numel()):
        for layer, rows in _output_gradients(runner, layers, call, noise).items():
            costs[layer.name] = rows.square().sum(0) + costs.get(layer.name, 0)
        if (tokens := tokens + call.hidden.shape[:-1].numel()) >= _COST_TOKENS / ranks.count:
            break
    by_rank = ranks.gather(costs, runner.device)
    parts = {layer: [own[layer.name] for own in by_rank if layer.name in own] for layer in layers}
    totals = {layer: torch.stack(found).sum(0) for layer, found in parts.items() if found}
    return {layer: found for layer, found in totals.items() if found.isfinite().all()}
