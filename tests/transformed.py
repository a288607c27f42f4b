"""Rotations and the trellis, written again from docs/checkpoints.md in plain integers and float64."""

import torch

MULTIPLIERS = {2: 62663, 3: 59651, 4: 60989}


def hadamard(width, size):
    """[width, width], with a block for each `size` neighbours."""
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(size)] for row in range(size)]
    return torch.block_diag(*[torch.tensor(signs, dtype=torch.float64) / size**0.5] * (width // size))


def value_of(state, bits):
    first, second, third, fourth = (16 * state * MULTIPLIERS[bits]).to_bytes(4, "little")
    return first + second - third - fourth


def ring_values(ring, rows, bits):
    """`ring` is an integer of `rows * bits` bits."""
    twice = ring | ring << rows * bits
    return [value_of(twice >> row * bits & 0xFFF, bits) for row in range(rows)]


def trellis_values(codes, width, bits):
    words = iter(codes.contiguous().numpy().view("<u2").flatten().tolist())
    values = torch.empty(len(codes), width, dtype=torch.float64)
    for top in range(0, len(codes), 64):
        for left in range(0, width, 64):
            rings = [0] * 64
            for word in range(4 * bits):
                for column in range(64):
                    rings[column] |= next(words) << 16 * word
            values[top : top + 64, left : left + 64] = torch.tensor([ring_values(ring, 64, bits) for ring in rings]).T
    return values


def trellis_matrix(weight):
    """The stored matrix, which meets the transformed inputs."""
    values = trellis_values(weight.codes, weight.in_features, weight.scheme.bits)
    scaled = values * torch.kron(weight.tile_scales.double(), torch.ones(64, 64))
    return weight.scales.double() * (hadamard(len(values), 64) @ scaled)


def input_transform(weight):
    """[K, K]: inputs times this are what the stored matrix meets."""
    width = weight.in_features
    if weight.order is not None:
        return torch.eye(width, dtype=torch.float64)[:, weight.order.long()]
    scales = 1 if weight.column_scales is None else weight.column_scales.double()[:, None]
    return scales * hadamard(width, weight.scheme.rotation or 1)
