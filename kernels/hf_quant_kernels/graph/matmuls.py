"""Gives a graph's packed matmuls to the Triton kernels. Layers that read one input share a launch."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..dispatch import choose
from ..faults import NotRecordable
from ..ops import unflatten
from ..triton import TritonKernel, matmul
from ..weight import QuantizedWeight
from .nodes import Graph, Node, Ref, found_in, replaced

_MOST_SIBLINGS = 4


class _Layer(NamedTuple):
    node: Node
    x: Ref
    weight: QuantizedWeight
    bias: Any  # a tensor, or None
    routing: tuple[Ref | None, ...]  # for experts, the ids and their order


def _layer_of(node: Node, graph: Graph) -> _Layer:
    x, bias, ids, order, tensors, settings = node.args
    if any(ref.buffer not in graph.held for ref in found_in((bias, tensors), Ref)):
        raise NotRecordable("it computes a packed layer's tensors")
    bias, tensors = replaced((bias, tensors), Ref, lambda ref: ref.within(graph.held[ref.buffer]))
    weight, backend = unflatten(tensors, settings)
    kernel = choose(backend, weight.scheme, weight.in_features, x.dtype, weight.codes.device).kernel
    if not isinstance(kernel, TritonKernel):
        raise NotRecordable("not all of its layers run on the triton kernel")
    return _Layer(node, x, weight, bias, () if ids is None else (ids, order))


def _multiply(weight: QuantizedWeight, bias: Tensor | None, x: Tensor, *routing: Any) -> Tensor:
    return TritonKernel().experts(x, weight, *routing) if routing else TritonKernel().linear(x, weight, bias)


def _alone(layer: _Layer) -> Node:
    op = functools.partial(_multiply, layer.weight, layer.bias)
    return Node(op, (layer.x, *layer.routing), {}, layer.node.outputs)


def _together(layers: Sequence[_Layer]) -> Node | None:
    x, weights, biases = layers[0].x, tuple(layer.weight for layer in layers), tuple(layer.bias for layer in layers)
    if not 1 < len(layers) <= _MOST_SIBLINGS:
        return None
    if (case := matmul.siblings_case(weights, biases, x.dtype, x.shape[:-1])) is None:
        return None
    given: dict[str, Any] = {"weights": weights, "biases": None if biases[0] is None else biases, "case": case}
    outputs = tuple(layer.node.outputs[0] for layer in layers)
    return Node(functools.partial(matmul.multiply_siblings, **given), (x,), {}, outputs)


def on_triton(graph: Graph) -> Graph:
    """Siblings run where the first of them stood. They need nothing that it does not."""
    layers = [_layer_of(node, graph) for node in graph.nodes if node.op is torch.ops.hf_quant_kernels.infer.default]
    siblings = defaultdict(list)
    for layer in layers:
        siblings[layer.node if layer.routing else (layer.x, layer.weight.scheme, layer.bias is None)].append(layer)
    instead: dict[Node, Node | None] = {}
    for same in siblings.values():
        if (joint := _together(same)) is not None:
            instead |= {layer.node: None for layer in same} | {same[0].node: joint}
        else:
            instead |= {layer.node: _alone(layer) for layer in same}
    nodes = [new for node in graph.nodes if (new := instead.get(node, node)) is not None]
    return Graph(nodes, graph.held, graph.outputs)
