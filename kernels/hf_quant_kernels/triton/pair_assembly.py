"""Writes the PTX that turns one thread's run of integer codes into 16-bit weights, two to a register and in order.

A pair takes four instructions at any width. `prmt` brings the byte of each code to its half of the register, and a mask
leaves the code where it lies in that byte. Read as a float, such a half is linear in the code, so one multiply-add
both undoes its place and takes off the zero point, exactly. The last instruction applies the scale.
"""

import struct

import torch

# In bfloat16 the masked code is a subnormal, 2 ** -133 a unit, and the largest factor leaves it this much too small.
BFLOAT16_SHORTFALL = 64.0
# In float16 it is added to 1024, whose last bit counts 1.
_FLOAT16_BASE = 1024.0


def codes_held(bits: int) -> int:
    """By one thread. They fill whole words, and at most 24 bytes."""
    return 16 if bits == 8 else 32


def _pair(low: float, high: float, dtype: torch.dtype) -> int:
    if dtype == torch.float16:
        return int.from_bytes(struct.pack("<2e", low, high), "little")
    return int.from_bytes(struct.pack("<f", low)[2:] + struct.pack("<f", high)[2:], "little")


def assembly(bits: int, dtype: torch.dtype) -> tuple[str, str]:
    """The code and its constraints. It takes the words, the negated zero point and the scale, and gives the pairs.

    For bfloat16, the zero point comes divided by BFLOAT16_SHORTFALL, and the scale multiplied by it.
    """
    pairs, is_half = codes_held(bits) // 2, dtype == torch.float16
    count = pairs * 2 * bits // 32
    words, zero, scale = [f"${pairs + at}" for at in range(count)], f"${pairs + count}", f"${pairs + count + 1}"
    fma = "fma.rn.f16x2" if is_half else "fma.rn.bf16x2"
    lines = [
        f".reg .b32 t, factor, base, zero, scale, nothing, moved<{count}>",
        f"mov.b32 zero, {{{zero}, {zero}}}",
        f"mov.b32 scale, {{{scale}, {scale}}}",
        f"mov.b32 nothing, {_pair(-0.0, -0.0, dtype)}",  # sm_80 can only multiply by adding this
        f"mov.b32 base, {_pair(-_FLOAT16_BASE, -_FLOAT16_BASE, dtype)}",
    ]
    offsets: set[str] = set()
    if 8 % bits:  # a code that lies across two bytes is within one once it has moved down four bits
        lines += [f"shf.r.wrap.b32 moved{at}, {word}, {words[(at + 1) % count]}, 4" for at, word in enumerate(words)]
    for pair in range(pairs):
        sources, selector, mask, places = [], 0, 0, []
        for half in range(2):
            word, bit = divmod((2 * pair + half) * bits, 32)
            byte, place = divmod(bit, 8)
            straddles = place + bits > 8
            sources.append(f"moved{word}" if straddles else words[word])
            places.append(place - 4 * straddles)
            selector |= (byte + 4 * half) * 0x11 << 8 * half
            mask |= ((1 << bits) - 1) << places[half] + 16 * half
        low, high = (2.0**-place for place in places)
        lines.append(f"prmt.b32 t, {sources[0]}, {sources[1]}, {selector}")
        if is_half:
            lines += [
                f"lop3.b32 t, t, {mask}, {_pair(_FLOAT16_BASE, _FLOAT16_BASE, dtype)}, 0xea",  # (t & mask) | base
                f"mov.b32 factor, {_pair(low, high, dtype)}",
            ]
            offset = f"offset_{places[0]}_{places[1]}"
            if offset not in offsets:
                offsets.add(offset)
                lines += [f".reg .b32 {offset}", f"{fma} {offset}, base, factor, zero"]
            lines.append(f"{fma} t, t, factor, {offset}")
        else:
            lines += [
                f"and.b32 t, t, {mask}",
                f"mov.b32 factor, {_pair(low * 2.0**127, high * 2.0**127, dtype)}",
                f"{fma} t, t, factor, zero",
            ]
        lines.append(f"{fma} pair{pair}, t, scale, nothing")
    # No output is written before every input has been read, as they may share registers.
    lines = [f".reg .b32 pair<{pairs}>", *lines, *(f"mov.b32 ${pair}, pair{pair}" for pair in range(pairs))]
    return "{" + ";\n".join(lines) + ";}", ",".join(["=r"] * pairs + ["r"] * count + ["h", "h"])
