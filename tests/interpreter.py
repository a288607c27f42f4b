"""Makes Triton's interpreter right for bfloat16, which it computes on as if it were uint16, and quicker.

It also gains inline assembly, which ptx.py runs.
"""

import dataclasses
import functools
import types

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

import ptx


def _is_brain(handle):
    return handle.dtype.scalar == tl.bfloat16


def _widened(handle):
    if not _is_brain(handle):
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrowed(handle):
    with torch._C.DisableTorchFunction():
        rounded = torch.from_numpy(handle.data.astype(np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)


def _patch_once_a_launch():
    """It patches the language at each call of a device function, which is slow, and never undoes that."""
    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_lang(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
            tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # Triton 3.6's fails on a new NumPy
        return types.SimpleNamespace(restore=lambda: None)

    def launch_and_restore(*given, **named):
        try:
            launch(*given, **named)
        finally:
            while scopes:
                scopes.popitem()[1].restore()

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_lang, launch_and_restore


def _skip_idle_work():
    # It redoes each integer operation in 64 bits, for an assertion that it drops outside debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    numpy_dtype, remembered = interpreter._get_np_dtype, functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: (numpy_dtype if kind.scalar.is_ptr() else remembered)(kind.scalar)


def _inline_assembly(self, code, constraints, operands, kinds, is_pure, pack):
    outputs = ptx.run(code, [operand.data for operand in operands], len(kinds))
    scalars = [getattr(kind, "element_ty", kind) for kind in kinds]
    handles = [
        TensorHandle(bits.astype(f"u{kind.primitive_bitwidth // 8}").view(interpreter._get_np_dtype(kind)), kind)
        for bits, kind in zip(outputs, scalars, strict=True)
    ]
    return types.SimpleNamespace(get_result=handles.__getitem__)


def install():
    InterpreterBuilder.create_inline_asm = _inline_assembly
    _patch_once_a_launch()
    _skip_idle_work()
    cast, binary, dot = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op, InterpreterBuilder.create_dot

    def cast_impl(self, source, kind):
        return _narrowed(_widened(source)) if kind.scalar == tl.bfloat16 else cast(self, _widened(source), kind)

    def binary_op(self, left, right, operation):
        result = binary(self, _widened(left), _widened(right), operation)
        return _narrowed(result) if _is_brain(left) else result

    InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op = cast_impl, binary_op
    # Its own rounds the product. A double holds that of two floats exactly.
    InterpreterBuilder.create_fma = lambda self, a, b, c: TensorHandle(
        (a.data.astype(np.float64) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar
    )
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)
