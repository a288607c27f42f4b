"""Runs in vLLM's environment, on a folder of checkpoints. Prints where vLLM's idea of each differs from its files.

It builds vLLM's own model, asks vLLM's own config which layers are quantized, and has vLLM's own loader fill the layers
with marks: the bits of a quantized matrix, 16 more if it is rotated, and 0 for a float one. No kernel is needed, so any
build will do.
"""

import json
import sys
import tempfile
import traceback
from pathlib import Path

import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import get_linear_transform_schemes
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.utils import initialize_model


def is_experts(layer):
    return type(layer).__name__ in ("RoutedExperts", "FusedMoE")


def bits_of(config, layer, prefix):
    """As `get_quant_method` decides them, short of choosing a kernel."""
    if hasattr(config, "get_scheme_dict"):
        if is_experts(layer):
            config._add_fused_moe_to_target_scheme_map()
            prefix += f".0.{layer.ckpt_down_proj_name}"
        scheme = config.get_scheme_dict(layer, prefix)
        return 0 if scheme is None else scheme["weights"].num_bits
    if isinstance(layer, ParallelLMHead) and not config.lm_head_quantized:
        return 0
    fused = {} if is_experts(layer) else config.packed_modules_mapping
    return 0 if is_layer_skipped(prefix, config.modules_to_not_convert, fused, match_mode="substring") else 4


def is_rotated(config, layer, prefix):
    if not (isinstance(layer, LinearBase) and getattr(config, "transform_config", None)):
        return False
    parts, _ = get_linear_transform_schemes(layer, prefix, config.transform_config, config.packed_modules_mapping)
    return bool(parts)


def differences(folder, rendezvous):
    settings = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 32, "dtype": "bfloat16"}
    settings["model_impl"] = "transformers" if folder.name.endswith("transformers backend") else "auto"
    config = EngineArgs(str(folder), **settings).create_engine_config()
    expected = {}

    def get_quant_method(self, layer, prefix):
        if isinstance(layer, LinearBase | ParallelLMHead) or is_experts(layer):
            expected[layer] = bits_of(self, layer, prefix) + 16 * is_rotated(self, layer, prefix)
        if is_experts(layer):
            return UnquantizedFusedMoEMethod(layer.moe_config)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    type(config.quant_config).get_quant_method = get_quant_method
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{rendezvous}", 0, "gloo")
        destroy_model_parallel()  # its groups depend on the model
        ensure_model_parallel_initialized(1, 1)
        model = initialize_model(config)
        for parameter in model.parameters():
            parameter.data.zero_()
        model.load_weights(load_file(folder / "marks").items())
    found = []
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase | ParallelLMHead) or is_experts(layer):
            marked = float((layer.w2_weight if is_experts(layer) else layer.weight).max())
            if marked != expected.get(layer, 0):
                found.append(f"{name} has {marked:.0f} bits in the files, and {expected.get(layer, 0)} for vLLM")
            if marked > 16 and layer.bias is not None:  # vLLM asserts this once the layer runs
                found.append(f"{name} is rotated, and has a bias")
    if config.model_config.hf_config.quantization_config["hf_quant_ext"]["packed_head"]:
        heads = [layer for layer in expected if isinstance(layer, ParallelLMHead) and layer.weight.any()]
        found += ["no layer takes the quantized head"] * (not heads)
    return found


if __name__ == "__main__":
    # On a CPU, the official wheel lacks these kernels. Layers look them up as they are built, and nothing runs here.
    for name in ("gelu_new", "gelu_quick"):
        if not hasattr(torch.ops._C, name):
            setattr(torch.ops._C, name, None)
    results = {}
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        for folder in sorted(Path(sys.argv[1]).iterdir()):
            try:
                results[folder.name] = differences(folder, f"{temporary}/rendezvous")
            except Exception as error:
                traceback.print_exc()
                results[folder.name] = [f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"]
    print("\nRESULTS", json.dumps(results))
