"""Runs in vLLM's environment, on a folder of checkpoints. Prints where vLLM's idea of each differs from its files.

It builds vLLM's own model, asks vLLM's own config which layers are quantized, and has vLLM's own loader fill the layers
with marks: 1 where the checkpoint is quantized, and 0 where it is not. No kernel is needed, so any build will do.
"""

import json
import sys
import tempfile
import traceback
from pathlib import Path

import torch
from safetensors.torch import load_file
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.utils.quant_utils import is_layer_skipped
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader.utils import initialize_model


def is_experts(layer):
    return type(layer).__name__ in ("RoutedExperts", "FusedMoE")


def is_quantized(config, layer, prefix):
    """As `get_quant_method` decides it, short of choosing a kernel."""
    if hasattr(config, "get_scheme_dict"):
        if is_experts(layer):
            config._add_fused_moe_to_target_scheme_map()
            prefix += ".0.down_proj"
        return config.get_scheme_dict(layer, prefix) is not None
    if isinstance(layer, ParallelLMHead) and not config.lm_head_quantized:
        return False
    fused = {} if is_experts(layer) else config.packed_modules_mapping
    return not is_layer_skipped(prefix, config.modules_to_not_convert, fused, match_mode="substring")


def differences(folder, rendezvous):
    settings = {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 32, "dtype": "bfloat16"}
    config = EngineArgs(str(folder), **settings).create_engine_config()
    expected = {}

    def get_quant_method(self, layer, prefix):
        if isinstance(layer, LinearBase | ParallelLMHead) or is_experts(layer):
            expected[layer] = is_quantized(self, layer, prefix)
        if is_experts(layer):
            return UnquantizedFusedMoEMethod(layer.moe_config)
        return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None

    type(config.quant_config).get_quant_method = get_quant_method
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{rendezvous}", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        model = initialize_model(config)
        for parameter in model.parameters():
            parameter.data.zero_()
        model.load_weights(load_file(folder / "marks").items())
    found = []
    for name, layer in model.named_modules():
        if isinstance(layer, LinearBase | ParallelLMHead) or is_experts(layer):
            marked = bool((layer.w2_weight if is_experts(layer) else layer.weight).any())
            if marked != expected.get(layer, False):
                found.append(f"{name} is {'quantized' if marked else 'float'} in the files")
    if any(name.endswith("head") for name in json.loads((folder / "marked.json").read_text())):
        heads = [layer for layer in expected if isinstance(layer, ParallelLMHead) and layer.weight.any()]
        found += ["no layer takes the quantized head"] * (not heads)
    return found


if __name__ == "__main__":
    results = {}
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        for folder in sorted(Path(sys.argv[1]).iterdir()):
            try:
                results[folder.name] = differences(folder, f"{temporary}/rendezvous")
            except Exception as error:
                traceback.print_exc()
                results[folder.name] = [f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"]
    print("\nRESULTS", json.dumps(results))
