"""Chooses the range of static activations by the error that it leaves."""

from typing import NamedTuple

from torch import Tensor

from hf_quant_kernels import Scheme
from hf_quant_kernels.scales import round_activations
from hf_quant_kernels.transforms import rotate


class Sample(NamedTuple):
    """Some of a layer's inputs. Those with the largest values are always among them."""

    rows: Tensor  # [S, K]
    counts: Tensor  # [S]: how many tokens each row stands for

    def divided(self, scales: Tensor) -> "Sample":
        return Sample(self.rows / scales, self.counts)

    def rotated(self, scheme: Scheme) -> "Sample":
        return Sample(rotate(self.rows, scheme.rotation), self.counts)

    def shares(self, weight: Tensor) -> Tensor:
        """Turns each row's squared output error into its part of the mean relative error.

        Errors are relative to each token's own output, or a few huge tokens would decide everything.
        """
        signal = self.rows.square() @ weight.square().sum(0)
        return self.counts / self.counts.sum() / signal.clamp(min=float(signal.median()) + 1e-30)


def rounding_error(sample: Sample, weight: Tensor, scheme: Scheme, scale: Tensor | None) -> float:
    """The relative squared error of `weight` [N, K] from rounding its inputs, with a static `scale` or dynamically."""
    error = round_activations(sample.rows, scheme, scale).sub_(sample.rows).square_() @ weight.square().sum(0)
    return float(error @ sample.shares(weight))


def static_scale(sample: Sample, weight: Tensor, scheme: Scheme) -> Tensor:
    """The input scale [1]."""
    full = (sample.rows.abs().max() / scheme.number_format.max_value).clamp(min=1e-20).view(1)
    if not scheme.is_integer:
        # A float's relative precision is the same over most of its range, so room for unseen peaks costs nothing.
        return full * 2
    # Clipping stops at half: the tokens with the largest values steer attention, and their errors understate that.
    return min(
        (full * share for share in (1, 0.85, 0.7, 0.6, 0.5)), key=lambda s: rounding_error(sample, weight, scheme, s)
    )
