"""Device code for layers that read one input and share a launch, such as q, k and v. Each keeps its own tensors.

With SIBLINGS above 1, each of a layer's arguments is a tuple. The tiles of weight rows run through one layer after
another, and so does `out`, which holds a whole [m, n] for each. With OWN_INPUTS, `x` likewise holds an [m, K] for each.
"""

import triton
import triton.language as tl


@triton.jit
def own_layer(n, BN: tl.constexpr, SIBLINGS: tl.constexpr):
    """This program's layer, how many rows the layers before it have, and its first row in it."""
    first, layer, before = tl.program_id(1) * BN, 0, 0
    for at in tl.static_range(SIBLINGS - 1):
        is_past = (layer == at) & (first >= before + n[at])
        layer, before = layer + is_past.to(tl.int32), before + tl.where(is_past, n[at], 0)
    return layer, before, first - before


@triton.jit
def own(argument, layer, SIBLINGS: tl.constexpr):
    if SIBLINGS == 1:
        return argument
    else:
        value = argument[0]
        for at in tl.static_range(1, SIBLINGS):
            value = tl.where(layer == at, argument[at], value)
        return value
