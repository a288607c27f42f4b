"""A new method: round-to-nearest on absmax scales, clipped further when there is data."""

from hf_quant_ext.algorithms.recipe import CalibratedSolver, Recipe, Solver
from hf_quant_ext.config import ExtConfig, register_method
from hf_quant_kernels import QuantizedWeight, Scheme, scales


def solve(weight, scheme, dtype, absmax=None, clip=1.0):
    step = (scales.absmax(weight.float(), scheme.group_size) * clip / 7).to(dtype)
    codes = (weight / scales.spread(step, scheme.group_size, weight.shape[1])).round().clamp(-8, 7) + 8
    return QuantizedWeight.from_codes(codes, step, None, scheme)


def solve_clipped(weights, scheme, dtype, clips, absmax):
    return [solve(weight, scheme, dtype, clip=clip) for weight, clip in zip(weights, clips, strict=True)]


@register_method
class ToyConfig(ExtConfig):
    method = "toy"

    def scheme(self, changes, experts=False):
        return Scheme(4, 32, zero_point="none")

    def recipe(self):
        clipped = CalibratedSolver("clipped absmax", lambda inputs, scheme, weights: 0.875, solve_clipped)
        return Recipe(Solver("absmax", solve), clipped)
