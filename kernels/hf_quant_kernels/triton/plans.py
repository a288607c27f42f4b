"""Which kernel runs a layer, with which tiles. Row counts share a plan by bucket, and nothing is timed here."""

import math
from typing import NamedTuple

import torch

from ..weight import Scheme

BUCKETS = (1, 16, 32, 64, 128, 256, 512, 1024, 4096)
# Past this many rows the weight is reused so often that expanding it for the vendor's matmul should win.
_FUSED_ROWS = 256
# K is split until about two programs run on each multiprocessor of a large GPU.
_PROGRAMS = 256


class Case(NamedTuple):
    n: int
    k: int
    scheme: Scheme
    dtype: torch.dtype
    rows: int  # a bucket
    rounds_inputs: bool

    def __str__(self) -> str:
        return f"{self.n}x{self.k}, {self.scheme}, {str(self.dtype).removeprefix('torch.')}, {self.rows} rows"


class Plan(NamedTuple):
    kernel: str  # gemv, gemm, expand or eight_bit
    bm: int = 1
    bn: int = 16
    bk: int = 256
    unroll: int = 1
    split: int = 1
    warps: int = 4
    stages: int = 3

    def __str__(self) -> str:
        return f"{self.kernel} {self.bm}x{self.bn}x{self.bk}, " + ", ".join(
            f"{k} {v}" for k, v in self._asdict().items() if k in self._fields[4:]
        )


GEMV, EXPAND = Plan("gemv", bn=8, bk=512), Plan("expand")


def bucket(rows: int) -> int:
    return next((most for most in BUCKETS if rows <= most), BUCKETS[-1])


def _is_light(case: Case) -> bool:
    """Whether tiles.py dequantizes pairs of 16-bit values. Otherwise a weight needs twice the registers, or more."""
    bits, group_size, axis, zero_point, number, *_ = case.scheme
    widths = {torch.float16: (1, 2, 4, 8), torch.bfloat16: (1, 2, 4)}.get(case.dtype, ())
    return bits in widths and axis == 1 and (group_size or 32) % 32 == 0 and zero_point != "float" and number == "int"


def _gemm(case: Case, bm: int, bn: int, programs: int, stages: int = 3) -> Plan:
    """With K split to make about `programs`."""
    group, light = case.scheme.group_size or 128, _is_light(case)
    # A tile is as wide as a group if it can be, and a turn reads up to 128 bytes of each row.
    if case.dtype == torch.float32 or case.scheme.axis == 0:
        bk = width = 32
    else:
        width = max(64, min(1024 // case.scheme.bits, 4096 // bm, 256)) if light else 64
        bk = max(32, math.gcd(group, 128, width))
    steps, split = -(-case.k // bk), 1
    while split < 8 and split * -(-case.rows // bm) * -(-case.n // bn) < programs and steps % (2 * split) == 0:
        split *= 2
    return Plan("gemm", bm, bn, bk, math.gcd(steps // split, width // bk, 4), split, bn // 16, stages)


def _eight_bit(case: Case, bm: int, bn: int, stages: int = 3) -> Plan:
    group = min(case.scheme.group_size or case.k, case.k)
    return Plan("eight_bit", bm, bn, 128 if group == case.k else math.gcd(group, 128), warps=bn // 16, stages=stages)


def tiled(case: Case, programs: int = _PROGRAMS) -> Plan:
    """The usual tiles on tensor cores."""
    if case.rounds_inputs:
        return _eight_bit(case, *(16, 64) if case.rows <= 16 else (64, 64) if case.rows <= 128 else (128, 128))
    bm = min(max(case.rows, 16), 128 if _is_light(case) else 32)
    return _gemm(case, bm, max(bm, 64), programs)


def default(case: Case) -> Plan:
    if not case.rounds_inputs and case.rows > _FUSED_ROWS:
        return EXPAND
    # Even for one row, pairs on tensor cores take fewer instructions for each weight than the GEMV does.
    return GEMV if case.rows == 1 and not (case.rounds_inputs or _is_light(case)) else tiled(case)


def candidates(case: Case) -> list[Plan]:
    """What tuning tries, from the default on."""
    usual = tiled(case)
    if case.rounds_inputs:
        others = [_eight_bit(case, usual.bm, bn, stages) for bn in (64, 128) for stages in (3, 4)]
    else:
        shapes = [(usual.bn, 3), (usual.bn, 2 if case.rows > 64 else 4), *[(192 - usual.bn, 3)] * _is_light(case)]
        others = [_gemm(case, usual.bm, bn, count, stages) for bn, stages in shapes for count in (128, 256, 512)]
        others += [GEMV] * (case.rows == 1) + [EXPAND] * (case.rows > 64)
    return list(dict.fromkeys([default(case), *others]))
