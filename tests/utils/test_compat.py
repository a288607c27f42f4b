"""What we rely on in other libraries, and they do not promise."""

import inspect
import re

import pytest
import transformers
from packaging.version import Version
from transformers import DynamicLayer, Pipeline
from transformers.integrations import moe
from transformers.quantizers import HfQuantizer

import tiny
from hf_quant_ext import HqqExtConfig
from hf_quant_ext.integrations.transformers.pipeline import ImageToTextPipeline
from hf_quant_ext.integrations.transformers.quantizer import ExtQuantizer
from hf_quant_ext.utils import compat

NEWER = {compat.POST_EXPERT_NORM, compat.REDIRECT_TASK, compat.GENERATE_ARGUMENTS, compat.PAGED_VIEWS}


@pytest.mark.parametrize(("name", "module"), (compat.REQUIRED | compat.OPTIONAL).items())
def test_each_private_name_exists(name, module):
    if name in NEWER and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("older releases lack this feature")
    assert re.search(rf"\b{name}\b", inspect.getsource(pytest.importorskip(module)))
    assert name in compat.words_in(module)


def test_a_renamed_one_stops_a_load_and_is_named(monkeypatch):
    monkeypatch.setitem(compat.REQUIRED, "_keep_in_fp32_modules_stri", "transformers.modeling_utils")
    with pytest.raises(ImportError, match=r"_keep_in_fp32_modules_stri in transformers\.modeling_utils"):
        tiny.load(HqqExtConfig())


@pytest.mark.parametrize(("ours", "base"), [(ExtQuantizer, HfQuantizer), (ImageToTextPipeline, Pipeline)])
def test_the_hooks_that_we_override_are_still_there(ours, base):
    hooks = {name for name in vars(ours) if not name.startswith(("__", "_abc"))}
    known = compat.words_in(base.__module__) | compat.words_in("transformers.pipelines")
    assert hooks - known <= {"carried", "format", "expects_own_format", "refresh", "_job", "_parts", "get_quantize_ops"}


def attributes_of_self(function):
    return set(re.findall(r'self(?:\.|, ")(\w+)', inspect.getsource(function)))


def test_what_we_copied_has_gained_no_duty():
    """Our experts' forward and replay's cache update each do the work of these."""
    projections = {f"{name}_proj{tail}" for name in ("gate_up", "up", "down") for tail in ("", "_bias")}
    flags = {"has_gate", "has_bias", "is_transposed", "has_post_expert_norm", "num_experts", "_is_expert_parallel"}
    calls = {"act_fn", compat.APPLY_GATE, compat.POST_EXPERT_NORM}
    assert attributes_of_self(moe.batched_mm_experts_forward) <= projections | flags | calls
    assert attributes_of_self(DynamicLayer.update) == {"is_initialized", "lazy_initialization", "keys", "values"}
