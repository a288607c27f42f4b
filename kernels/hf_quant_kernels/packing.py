"""Unsigned codes as a dense little-endian bit stream in int32 words, along the last dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor


def packed_length(count: int, bits: int) -> int:
    """The number of int32 words that hold `count` codes."""
    return -(-count * bits // 32)


def pack(codes: Tensor, bits: int) -> Tensor:
    """uint8 [..., n] to int32 [..., ceil(n * bits / 32)]."""
    count = codes.shape[-1]
    codes = F.pad(codes, (0, -count % 32))
    if 8 % bits == 0:
        lanes = codes.unflatten(-1, (-1, 8 // bits))
        stream = lanes[..., 0].clone(memory_format=torch.contiguous_format)
        for lane in range(1, 8 // bits):
            stream |= lanes[..., lane] << (lane * bits)
    else:
        # Eight codes fill `bits` whole bytes, which fit one int64.
        octets = codes.unflatten(-1, (-1, 8))
        wide = octets[..., 0].long()
        for lane in range(1, 8):
            wide |= octets[..., lane].long() << (lane * bits)
        stream = torch.stack([(wide >> (8 * byte)).to(torch.uint8) for byte in range(bits)], -1).flatten(-2)
    return stream.view(torch.int32)[..., : packed_length(count, bits)].contiguous()


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """int32 [..., ceil(count * bits / 32)] to uint8 [..., count]."""
    if words.shape[-1] % bits and 8 % bits:
        words = F.pad(words, (0, -words.shape[-1] % bits))
    stream = words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])
    if bits == 8:
        return stream[..., :count].clone()
    mask = (1 << bits) - 1
    if 8 % bits == 0:
        lanes = [(stream >> shift) & mask for shift in range(0, 8, bits)]
    else:
        octets = stream.unflatten(-1, (-1, bits))
        lanes = []
        for byte, shift in (divmod(lane * bits, 8) for lane in range(8)):
            code = octets[..., byte] >> shift
            if shift + bits > 8:
                code |= octets[..., byte + 1] << (8 - shift)
            lanes.append(code & mask)
    return torch.stack(lanes, -1).flatten(-2)[..., :count]
