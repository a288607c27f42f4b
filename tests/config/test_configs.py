import copy
import json

import pytest

import tiny
from hf_quant_ext import AwqExtConfig, Fp8ExtConfig, HqqExtConfig, W8A8ExtConfig


@pytest.mark.parametrize(
    ("kind", "arguments", "said"),
    [
        (HqqExtConfig, {"nbits": 5.5}, "nbits must be one of 1, 2, 3, 4, 5, 6, 8, not 5.5"),
        (HqqExtConfig, {"nbits": True}, "nbits"),
        (HqqExtConfig, {"nbits": "4"}, "nbits"),
        (HqqExtConfig, {"group_size": 0}, "group_size"),
        (HqqExtConfig, {"group_size": 64.5}, "group_size"),
        (HqqExtConfig, {"axis": 2}, "axis"),
        (HqqExtConfig, {"zero_point": True}, "zero_point must be one of 'none', 'int', 'float'"),
        (HqqExtConfig, {"backend": "cuda"}, "backend must be one of 'auto', 'triton', 'cpu', 'reference'"),
        (HqqExtConfig, {"lm_head_bits": 2}, "lm_head_bits"),
        (HqqExtConfig, {"target_bits": 9}, "target_bits"),
        (HqqExtConfig, {"target_bits": float("nan")}, "target_bits"),
        (HqqExtConfig, {"axis": 0, "calibration_data": "self"}, "need axis=1"),
        (HqqExtConfig, {"solver": "reference", "calibration_data": "self"}, "cannot use calibration_data"),
        (HqqExtConfig, {"modules_to_not_convert": ["re:("]}, "not a valid regular expression"),
        (HqqExtConfig, {"modules_to_not_convert": [""]}, "must be a name or a pattern"),
        (HqqExtConfig, {"overrides": {"mlp": {"bits": 8}}}, r"overrides\['mlp'\] sets 'bits'; a layer can set nbits"),
        (HqqExtConfig, {"overrides": {"mlp": {"nbits": 7}}}, r"overrides\['mlp'\]: nbits"),
        (HqqExtConfig, {"overrides": {"mlp": 8}}, "must be a dict"),
        (HqqExtConfig, {"calib_size": 0}, "calib_size"),
        (AwqExtConfig, {"bits": 3}, "bits must be one of 4"),
        (AwqExtConfig, {"version": "exllama"}, "version"),
        (W8A8ExtConfig, {"weight_granularity": "block"}, "weight_granularity"),
        (Fp8ExtConfig, {"weight_granularity": "block", "activation_scheme": "static"}, "no server reads"),
        (Fp8ExtConfig, {"kv_cache_quant_targets": ["k_proj"]}, "keys and values together"),
    ],
)
def test_a_bad_value_names_its_argument(kind, arguments, said):
    if arguments.get("solver") == "reference":
        tiny.needs("hqq")
    with pytest.raises(ValueError, match=said):
        kind(**arguments)


def test_an_unknown_argument_offers_the_nearest():
    with pytest.raises(TypeError, match=r"no argument 'groupsize'. Did you mean 'group_size'\?"):
        HqqExtConfig(groupsize=32)


@pytest.mark.parametrize(
    "config",
    [
        HqqExtConfig(3, None, 0, "float", overrides={"mlp": {"group_size": -1}}, modules_to_not_convert="o_proj"),
        AwqExtConfig(zero_point=False, version="GEMV", lm_head_bits=4),
        W8A8ExtConfig("static", force_static=True, calibration_data=(text for text in ["a secret"]), backend="cpu"),
        Fp8ExtConfig(kv_cache_quant_targets=("k_proj", "v_proj"), ignore_patterns=["re:.*gate$"], calib_size=4),
    ],
    ids=lambda config: config.method,
)
def test_settings_survive_json_without_the_data_or_the_backend(config):
    text = copy.deepcopy(config).to_json_string()
    assert type(config).from_dict(json.loads(text)) == config
    assert "secret" not in text + repr(config) and "backend" not in text


def test_ignore_patterns_is_another_name_for_the_skip_list():
    assert Fp8ExtConfig(ignore_patterns=["b"], modules_to_not_convert=["a"]) == Fp8ExtConfig(
        modules_to_not_convert=["a", "b"]
    )


def test_importing_changes_no_torch_setting_and_the_kernels_import_only_torch():
    tiny.python("""
import sys, torch, torch._dynamo.config as dynamo, torch._inductor.config as inductor

def settings():
    flags = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark
    modes = torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()
    flags += (torch.get_float32_matmul_precision(),)
    return flags, modes, torch.get_rng_state().tolist(), dynamo.get_config_copy(), inductor.get_config_copy()

before = settings()
import hf_quant_kernels
assert not {"transformers", "hf_quant_ext"} & set(sys.modules)
from hf_quant_ext import *
HqqExtConfig()
assert settings() == before and not torch.cuda.is_initialized()
""")
