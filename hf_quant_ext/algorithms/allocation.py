"""Spends an average number of bits where it removes the most error."""

import heapq
from collections.abc import Mapping

# The squared error of the best uniform grid on a normal distribution, as a share of its variance, by width.
GRID_ERRORS = {2: 0.119, 3: 0.0374, 4: 0.0115, 5: 0.0035, 6: 0.00104, 8: 0.0001}


def allocate(
    sensitivities: list[float], sizes: list[int], budget: float, errors: Mapping[int, float] = GRID_ERRORS
) -> list[int]:
    """A width from `errors` for each item, with `sum(width * size) <= budget` unless even the narrowest exceed it."""
    widths, levels = sorted(errors), [0] * len(sizes)
    budget -= widths[0] * sum(sizes)

    def upgrade(item: int) -> tuple[float, int, int]:
        now, then = widths[levels[item]], widths[levels[item] + 1]
        price = (then - now) * sizes[item]
        return -sensitivities[item] * (errors[now] - errors[then]) / price, item, price

    offers = sorted(map(upgrade, range(len(sizes))))
    while offers:
        _, item, price = heapq.heappop(offers)
        if price <= budget:
            budget -= price
            levels[item] += 1
            if levels[item] + 1 < len(widths):
                heapq.heappush(offers, upgrade(item))
    return [widths[level] for level in levels]
