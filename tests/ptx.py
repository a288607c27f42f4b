"""Runs the few PTX instructions that our inline assembly uses, on arrays, as NVIDIA's manual defines them."""

import functools
import re

import numpy as np


def _floats(halves, kind):
    if kind == "bf16x2":
        return (halves.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return halves.view(np.float16).astype(np.float64)


def _halves(values, kind):
    if kind == "f16x2":
        return values.astype(np.float16).view(np.uint16)
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def _fma(kind, *operands):
    a, b, c = (_floats(np.ascontiguousarray(x).reshape(-1, 1).view(np.uint16), kind) for x in operands)
    return _halves(a * b + c, kind).view(np.uint32).reshape(-1)


def _prmt(a, b, selector):
    assert not selector[0] & 0x8888, "sign replication is not implemented"
    both = a.astype(np.uint64) | b.astype(np.uint64) << 32
    picks = [int(selector[0]) >> 4 * at & 7 for at in range(4)]
    return sum((both >> 8 * pick & 0xFF) << 8 * at for at, pick in enumerate(picks)).astype(np.uint32)


def _lop3(a, b, c, table):
    minterms = (
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        for row in range(8)
        if table[0] >> row & 1
    )
    return functools.reduce(np.bitwise_or, minterms)


def _dp4a(unsigned, signed, start):
    bytes_of = [x.astype(np.uint32).reshape(-1, 1).view(kind) for x, kind in ((unsigned, np.uint8), (signed, np.int8))]
    return (start + (bytes_of[0].astype(np.int64) * bytes_of[1]).sum(1)).astype(np.uint32)


_INSTRUCTIONS = {
    "dp4a.u32.s32": _dp4a,
    "mov.b32": lambda low, high=None: low if high is None else low | high << 16,
    "and.b32": np.bitwise_and,
    "prmt.b32": _prmt,
    "lop3.b32": _lop3,
    "shf.r.wrap.b32": lambda low, high, count: low >> count | high << 32 - count,
    "fma.rn.f16x2": functools.partial(_fma, "f16x2"),
    "fma.rn.bf16x2": functools.partial(_fma, "bf16x2"),
}


@functools.cache
def _parsed(code):
    lines = [line.strip() for line in code.removeprefix("{").removesuffix("}").split(";")]
    return [
        (line.split()[0], re.findall(r"[$\w]+", line.partition(" ")[2]), line) for line in lines if line[:1].isalpha()
    ]


def run(code, inputs, output_count):
    """Gives each output's bits, as uint32. `$0` is the first output, and the inputs follow the outputs."""
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    given = [np.broadcast_to(x, shape).reshape(-1).view(f"u{x.itemsize}").astype(np.uint32) for x in inputs]
    registers = {f"${output_count + at}": x for at, x in enumerate(given)}

    def read(name):
        return np.array([int(name, 0)], np.uint32) if name[0].isdigit() else registers[name]

    for name, (target, *sources), line in _parsed(code):
        if line.startswith("mov.b32 {"):
            registers[target], registers[sources[0]] = read(sources[1]) & 0xFFFF, read(sources[1]) >> 16
        else:
            registers[target] = _INSTRUCTIONS[name](*map(read, sources))
    return [registers[f"${at}"].reshape(shape) for at in range(output_count)]
