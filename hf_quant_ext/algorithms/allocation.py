"""Spends a budget where it removes the most error."""

import heapq
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hf_quant_kernels import Scheme

# The squared error of the best uniform grid on a normal distribution, as a share of its variance, by width.
GRID_ERRORS = {2: 0.119, 3: 0.0374, 4: 0.0115, 5: 0.0035, 6: 0.00104, 8: 0.0001}
# The squared range of normal samples grows by this share of that of 64, each time that their number doubles.
_PER_DOUBLING = 0.22
_MOST_UNSPENT = 0.01


class Sensitivity(NamedTuple):
    """How far the model's output moves with one layer's errors, in twice the KL."""

    weights: float  # with errors as large as the weights
    inputs: Mapping[int, float] = {}  # with its inputs rounded to 8 bits, by the size of the blocks that share a scale

    def times(self, factor: float) -> "Sensitivity":
        return Sensitivity(self.weights * factor, {size: cost * factor for size, cost in self.inputs.items()})


class Option(NamedTuple):
    price: float
    error: float


def error_of(scheme: Scheme, width: int, errors: Mapping[int, float]) -> float:
    """As a share of the variance of a weight whose rows are so wide. `errors` are the method's, by width."""
    if scheme.is_trellis:
        return errors[scheme.bits]
    return GRID_ERRORS[scheme.bits] * max(0.3, 1 + _PER_DOUBLING * math.log2((scheme.group_size or width) / 64))


def choose(items: Sequence[Sequence[Option]], budget: float) -> list[int]:
    """One option for each item. Their prices add up to no more than `budget`, unless even the cheapest do."""

    def total(chosen: list[int]) -> Option:
        return Option(*map(sum, zip(*(own[at] for own, at in zip(items, chosen, strict=True)), strict=True)))

    tried = [chosen := _greedily(items, budget)]
    if not items or budget - total(chosen).price <= _MOST_UNSPENT * budget:
        return chosen
    # Only large upgrades are left. One of them may be worth making room for.
    for item, own in enumerate(items):
        now = own[chosen[item]]
        if better := [other for other in own if other.price > now.price and other.error < now.error]:
            forced = _greedily([*items[:item], [min(better)], *items[item + 1 :]], budget)
            tried.append([*forced[:item], own.index(min(better)), *forced[item + 1 :]])
    return min((found for found in tried if total(found).price <= budget), key=lambda found: total(found).error)


def _greedily(items: Sequence[Sequence[Option]], budget: float) -> list[int]:
    chosen = [options.index(min(options)) for options in items]
    budget -= sum(min(options).price for options in items)
    offers: list[tuple[float, int, int]] = []

    def offer(item: int) -> None:
        """Its best upgrade that the budget still allows."""
        now = items[item][chosen[item]]
        upgrades = [
            ((other.error - now.error) / (other.price - now.price), item, number)
            for number, other in enumerate(items[item])
            if 0 < other.price - now.price <= budget and other.error <= now.error
        ]
        if upgrades:
            heapq.heappush(offers, min(upgrades))

    for item in range(len(items)):
        offer(item)
    while offers:
        _, item, number = heapq.heappop(offers)
        if (price := items[item][number].price - items[item][chosen[item]].price) <= budget:
            budget, chosen[item] = budget - price, number
        offer(item)
    return chosen
