"""Whose code runs around a replayed module. Anyone's but a model's own might change a later module's weights in place,
which no watch sees."""

import sys
from types import CodeType, FrameType

_MODELS, _MODULE_CALLS = "transformers.models.", "torch.nn.modules"
# The modules whose code lies between a model's forward and that of one of its parts.
_WRAPPERS = (
    "hf_quant_ext.replay",
    _MODULE_CALLS,
    "torch._dynamo",
    "transformers.modeling_layers",
    "transformers.utils",
)
# To run hooks, torch calls a module through one more function.
_WITHOUT_HOOKS = ("_wrapped_call_impl", "_call_impl")


def _home(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def model_forwards() -> list[CodeType]:
    """The model's running functions, from the innermost outward, until a hook or other code could come between."""
    frame: FrameType | None = sys._getframe()
    while frame and _home(frame).startswith(_WRAPPERS):
        frame = frame.f_back
    found = []
    while frame and (home := _home(frame)).startswith((_MODELS, *_WRAPPERS)):
        if home.startswith(_MODELS):
            found.append(frame.f_code)
        elif home.startswith(_MODULE_CALLS) and frame.f_code.co_name not in _WITHOUT_HOOKS:
            break
        frame = frame.f_back
    return found
