"""Which kernel runs a layer on which GPU, with which tiles. Row counts share a plan by bucket."""

import math
from typing import NamedTuple

import torch

from ..scheme import Scheme
from ..trellis import TILE
from .gpus import Gpu
from .pair_assembly import codes_held

BUCKETS = (1, 16, 32, 64, 128, 256, 512, 1024, 4096)
DECODING_ROWS = 16
_MOST_PARTS = 8


class Routed(NamedTuple):
    """How a stack of experts is called."""

    experts: int
    slots: int  # experts for each input row
    lone_pairs: int  # about how many (token, expert) pairs there are, each with a tile to itself; 0 if they are sorted


class Case(NamedTuple):
    """All that decides which binaries a call runs."""

    n: int
    k: int
    scheme: Scheme
    dtype: torch.dtype
    rows: int  # a bucket; for experts, the rows of one expert
    gpu: Gpu
    scale_dtype: torch.dtype
    bias_dtype: torch.dtype | None = None
    static_dtype: torch.dtype | None = None
    routed: Routed | None = None
    siblings: tuple[int, ...] = ()  # the rows of each layer, where several share a launch. `n` is their sum.

    def __str__(self) -> str:
        shape = f"{self.routed.experts} experts of " if self.routed else ""
        dtypes = " with scales in ".join(dict.fromkeys(map(str, (self.dtype, self.scale_dtype)))).replace("torch.", "")
        return (
            f"{shape}{'+'.join(map(str, self.siblings)) or self.n}x{self.k}, {self.scheme}, {dtypes}, {self.rows} rows"
        )

    @property
    def group(self) -> int:
        """How many neighbours in a row share a scale."""
        return min(self.scheme.group_size or self.k, self.k) if self.scheme.axis == 1 else 1

    @property
    def is_fp8(self) -> bool:
        return self.scheme.number == "fp8"

    @property
    def rounds_inputs(self) -> bool:
        """If not, an 8-bit scheme runs weight-only, which is a little more accurate."""
        if self.is_fp8 and (not self.gpu.has_fp8_units or (self.scheme.group_size or 0) % 32):
            return False
        return self.scheme.rounds_inputs and self.gpu.has_tensor_cores

    @property
    def in_pairs(self) -> bool:
        """Whether codes fit the mantissa of the inputs' dtype, in which the scales are too."""
        widths = {torch.float16: (1, 2, 4, 8), torch.bfloat16: (1, 2, 4) if self.gpu.has_tensor_cores else ()}
        plain = self.scheme.is_integer and self.scheme.zero_point != "float" and self.scale_dtype == self.dtype
        return self.scheme.bits in widths.get(self.dtype, ()) and plain and self.has_wide_groups

    @property
    def has_pair_assembly(self) -> bool:
        """Whether pair_assembly.py serves it. In float16, a float zero or a wider scale would lose too much."""
        is_served = self.gpu.capability >= 80 and self.scheme.is_integer and self.scheme.bits != 7
        if not (is_served and self.has_wide_groups and self.k % 32 == 0):
            return False
        is_plain = self.scheme.zero_point != "float" and self.scale_dtype == self.dtype
        return self.dtype == torch.bfloat16 or (self.dtype == torch.float16 and is_plain)

    @property
    def has_wide_groups(self) -> bool:
        """Whether all codes of a word share a scale, at any width."""
        return self.group % 32 == 0


class LaunchPlan(NamedTuple):
    kernel: str  # a key of `programs.build`; round_8bit rounds the inputs in a launch of its own
    bm: int = 1
    bn: int = 16
    bk: int = 256
    run: int = 0  # if not 0, the tile stays in registers: see fragments.py
    split: int = 1
    warps: int = 4
    stages: int = 3

    def __str__(self) -> str:
        settings = ", ".join(f"{name} {getattr(self, name)}" for name in self._fields[4:])
        return f"{self.kernel} {self.bm}x{self.bn}x{self.bk}, {settings}"

    @property
    def rounds_inputs(self) -> bool:
        return self.kernel.endswith("8bit")


GEMV, EXPAND = LaunchPlan("gemv", bn=8, bk=512), LaunchPlan("expand")
_TRELLIS_GEMV = LaunchPlan("trellis", bn=TILE, bk=256)  # a warp for each band of rows, and 16 bytes for a thread


def expansion(case: Case) -> LaunchPlan:
    return LaunchPlan("expand", bn=TILE, bk=TILE) if case.scheme.is_trellis else EXPAND


def bucket(rows: int) -> int:
    return next((most for most in BUCKETS if rows <= most), BUCKETS[-1])


def _tile_height(case: Case, most: int) -> int:
    # AMD has no narrower instruction, and at 8 rows Triton 3.6's loop for Hopper is 40% longer.
    return min(max(case.rows, 16 if case.gpu.capability in (0, 90) else 8), most)


def codes_in_a_thread(case: Case) -> int:
    """How many neighbours it loads for a tile that stays in registers."""
    return codes_held(case.scheme.bits) if case.has_pair_assembly else 128 // case.scheme.bits


def _in_registers(case: Case) -> LaunchPlan | None:
    """Tiles that never leave registers. Each warp must own its weight rows, which limits a tile's input rows."""
    has_wide_loads = case.scheme.bits in (4, 8) and case.has_wide_groups and case.dtype != torch.float32
    if case.gpu.capability < 80 or not (case.has_pair_assembly or has_wide_loads):
        return None
    narrowest = 4 * codes_in_a_thread(case)
    if case.gpu.capability == 90:  # wgmma
        bm = _tile_height(case, 128 if case.has_pair_assembly else 64)
        if bm <= 16:
            return LaunchPlan("gemm", bm, 64, 2 * narrowest, run=2)
        return LaunchPlan("gemm", bm, 128, 128, run=2, warps=8)
    # mma.sync. Given four warps, Blackwell would use tcgen05, which cannot read an operand from registers.
    bm = _tile_height(case, 32)
    if bm <= 16 and not case.gpu.has_tensor_memory:
        return LaunchPlan("gemm", bm, 64, 2 * narrowest, run=4)
    return LaunchPlan("gemm", bm, 64, narrowest, run=4, warps=2)


def _wide_gemv(case: Case, warps: int = 4) -> LaunchPlan | None:
    bits, lanes = case.scheme.bits, 64 if case.gpu.is_amd else 32
    held, bn = 128 // bits, min(2 * bits, 8)
    fits = case.group % held == case.k % held == case.n % bn == 0 and case.n // bn < 1 << 16
    if not case.scheme.is_integer or bits not in (2, 4, 8) or not fits:
        return None
    while warps > 1 and held * lanes * warps >= 2 * case.k:
        warps //= 2
    return LaunchPlan("wide_gemv", bn=bn, bk=held * lanes * warps, warps=warps)


def _through_shared_memory(case: Case) -> LaunchPlan:
    bm = max(16, _tile_height(case, 64 if case.in_pairs and case.gpu.has_tensor_cores else 32))
    is_bulky = 4 < case.scheme.bits < 8  # a deeper tile of these spills registers
    if not case.gpu.has_tensor_cores or case.dtype == torch.float32 or not case.has_wide_groups or is_bulky:
        return LaunchPlan("gemm", bm, 64, 32)
    return LaunchPlan("gemm", bm, 64, 128 if case.in_pairs and bm <= 32 and not case.gpu.has_tensor_memory else 64)


def _eight_bit(case: Case) -> LaunchPlan:
    if case.group == case.k:
        bm = _tile_height(case, 128 if case.rows > 128 else 64)
    else:  # each group's sum is held beside the total
        bm = _tile_height(case, 32 if case.gpu.has_tensor_memory else 64)
    bn, bk = max(bm, 64), 128 if case.group == case.k else math.gcd(case.group, 128)
    # Experts with static scales each round the same token in their own way.
    inside = case.routed is not None and case.scheme.activations == "static"
    if case.gpu.capability == 90 and case.rows == BUCKETS[-1] and case.group == case.k:
        return LaunchPlan("round_8bit", 128 if case.is_fp8 else 256, 128, bk, warps=8, stages=4 if case.is_fp8 else 3)
    return LaunchPlan("gemm_8bit" if inside else "round_8bit", min(bm, 32) if inside else bm, bn, bk, warps=bn // 16)


def _trellis(case: Case) -> LaunchPlan:
    if case.rows == 1 or not case.gpu.has_tensor_cores:
        return _TRELLIS_GEMV
    is_narrow = case.dtype == torch.float32 or case.gpu.is_amd
    return LaunchPlan("trellis", min(case.rows, 64), TILE, TILE if is_narrow else 2 * TILE, stages=2)


def _split(case: Case, plan: LaunchPlan, occupancy: float) -> LaunchPlan:
    """With K split until each multiprocessor has about `occupancy` programs, as long as a part has two steps."""
    row_tiles = case.routed.lone_pairs if case.routed else -(-case.rows // plan.bm)
    if not row_tiles or case.rows == BUCKETS[-1]:  # any number of rows, so no bound on the parts' memory
        return plan
    wanted = int(occupancy * case.gpu.multiprocessors / (row_tiles * -(-case.n // plan.bn)))
    return plan._replace(split=max(1, min(wanted, _MOST_PARTS, -(-case.k // plan.bk) // 2)))


def _occupancy(case: Case, plan: LaunchPlan) -> int:
    """Programs on a multiprocessor at once. Few rows wait on memory, which wants many loads in flight."""
    fits_three = case.gpu.capability in (80, 90, 100, 103)  # the others have 64 to 100 kB of shared memory
    warps = (12 if fits_three else 8) if plan.bm <= 32 else 8
    return warps // plan.warps


def register_limit(case: Case, plan: LaunchPlan) -> int | None:
    """Without one, ptxas may spill a few registers to fit one more program than the plan counts on."""
    if case.gpu.is_amd:
        return None
    has_fast_dequant = case.gpu.capability >= 90 if plan.rounds_inputs else case.has_pair_assembly
    return 168 if has_fast_dequant and plan.bm <= 16 and _occupancy(case, plan) == 3 else 255


def _tiles(case: Case) -> LaunchPlan:
    if case.scheme.is_trellis:
        return _trellis(case)
    plan = _eight_bit(case) if case.rounds_inputs else _in_registers(case) or _through_shared_memory(case)
    # AMD's and the oldest copy through registers, so a third stage would only take shared memory.
    return plan._replace(stages=2) if case.gpu.capability < 80 else plan


def _fused_rows(case: Case) -> int:
    """Past this many rows the weight is reused so often that expanding it for the vendor's matmul should win."""
    return DECODING_ROWS if not case.gpu.has_tensor_cores else 256 if case.in_pairs or case.has_pair_assembly else 64


def default(case: Case) -> LaunchPlan:
    tiles = _tiles(case)
    if not case.rounds_inputs:
        if case.routed is None and case.rows > _fused_rows(case):
            return expansion(case)
        if case.scheme.is_trellis:  # decoding takes longer than loading, so it wants more warps than the others
            return _split(case, tiles, 2 * _occupancy(case, tiles))
        if not case.gpu.has_tensor_cores and (case.routed is None or case.routed.lone_pairs):
            return _wide_gemv(case) or GEMV
        if case.rows == 1 and (wide := _wide_gemv(case)):
            return wide
        # Tensor cores take fewer instructions a weight than the plain GEMV, unless floats go through shared memory.
        if case.rows == 1 and not (tiles.run or case.in_pairs):
            return GEMV
    return _split(case, tiles, _occupancy(case, tiles))


def serves_siblings(case: Case, plan: LaunchPlan) -> bool:
    is_whole_tiles = all(n % math.lcm(plan.bn, 8) == 0 for n in case.siblings)  # and each output starts on 16 bytes
    return (
        plan.kernel in ("wide_gemv", "gemm", "round_8bit", "trellis")
        and is_whole_tiles
        and case.scheme.activations != "static"
    )


def plainest(case: Case) -> LaunchPlan:
    """What runs if the chosen plan fails. It asks the least of the compiler and the GPU."""
    if case.routed is None:
        return expansion(case)
    return _TRELLIS_GEMV if case.scheme.is_trellis else GEMV


def candidates(case: Case) -> list[LaunchPlan]:
    """What tuning tries, from the default on."""
    usual = _tiles(case)
    shapes = [usual, usual._replace(stages=2 if case.rows > 64 else usual.stages + 1)]
    if (
        usual.bn == 64
        and (case.rounds_inputs or case.in_pairs or case.has_pair_assembly)
        and not case.gpu.has_tensor_memory
    ):
        shapes.append(usual._replace(bn=128, warps=2 * usual.warps))
    others = [_split(case, plan, share * _occupancy(case, plan)) for plan in shapes for share in (0.5, 1, 2)]
    if not case.rounds_inputs:
        if case.rows == 1 and not case.scheme.is_trellis:
            others += [*filter(None, (_wide_gemv(case, warps) for warps in (2, 4, 8))), GEMV]
        if case.rows >= min(_fused_rows(case), 128):
            others.append(expansion(case))
    return list(dict.fromkeys([default(case), *others]))
