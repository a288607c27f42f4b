"""Rewrites a traced graph for a GPU, with fewer and larger launches."""

from .fused_kernel import FusedKernel
from .fusion import fuse
from .matmuls import on_triton
from .nodes import Graph


def for_gpu(graph: Graph) -> Graph:
    return fuse(on_triton(graph), FusedKernel.node)
