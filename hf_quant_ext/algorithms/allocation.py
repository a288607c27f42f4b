"""Spends an average number of bits where it removes the most error."""

import heapq

WIDTHS = (2, 3, 4, 5, 6, 8)
# The squared error of the best uniform grid on a normal distribution, as a share of its variance.
_ERROR = {2: 0.119, 3: 0.0374, 4: 0.0115, 5: 0.0035, 6: 0.00104, 8: 0.0001}


def allocate(sensitivities: list[float], sizes: list[int], budget: float) -> list[int]:
    """A width for each item, with `sum(width * size) <= budget` unless even the narrowest exceed it."""
    levels = [0] * len(sizes)
    budget -= WIDTHS[0] * sum(sizes)

    def upgrade(item: int) -> tuple[float, int, int]:
        now, then = WIDTHS[levels[item]], WIDTHS[levels[item] + 1]
        price = (then - now) * sizes[item]
        return -sensitivities[item] * (_ERROR[now] - _ERROR[then]) / price, item, price

    offers = sorted(map(upgrade, range(len(sizes))))
    while offers:
        _, item, price = heapq.heappop(offers)
        if price <= budget:
            budget -= price
            levels[item] += 1
            if levels[item] + 1 < len(WIDTHS):
                heapq.heappush(offers, upgrade(item))
    return [WIDTHS[level] for level in levels]
