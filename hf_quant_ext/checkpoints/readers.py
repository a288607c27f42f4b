"""Whether stock transformers and vLLM take a checkpoint, from its `quantization_config` and its layers' schemes."""

from typing import Any, NamedTuple

from hf_quant_kernels import Scheme

from ..formats import OUR_KEY
from ..messages import listed
from ..structure import Layer, fused_sets


class Verdict(NamedTuple):
    opens: bool
    note: str

    def __str__(self) -> str:
        return f"{'yes' if self.opens else 'no'}, {self.note}"


def stock_transformers(config: dict[str, Any]) -> Verdict:
    method, why = config["quant_method"], config.get(OUR_KEY, {}).get("stock_transformers")
    if method not in ("compressed-tensors", "awq", "fp8"):
        return Verdict(False, f"it does not read the {method} format; import hf_quant_ext first")
    if method == "awq":
        return Verdict(False, f"{why}; import hf_quant_ext first") if why else Verdict(True, "with gptqmodel installed")
    if method == "fp8":
        blocks = bool(config.get("weight_block_size"))
        return Verdict(blocks, "expanded where there is no FP8 GPU" if blocks else "it does not read per-tensor fp8")
    return (
        Verdict(False, f"{why}; import hf_quant_ext first")
        if why
        else Verdict(True, "with compressed-tensors installed")
    )


def needs_plugin(config: dict[str, Any]) -> bool:
    return config["quant_method"] in ("hqq", "hqq_ext")


def vllm(config: dict[str, Any], layers: list[Layer], schemes: dict[str, Scheme]) -> Verdict:
    """Assumes that vLLM has the architecture."""
    split = [x.name for same in fused_sets(layers) if len({schemes.get(x.name) for x in same}) > 1 for x in same]
    if split:
        return Verdict(False, f"it runs {listed(split, 3)} as one layer, and their schemes differ")
    packed = [(layer, schemes[layer.name]) for layer in layers if layer.name in schemes]
    experts = [scheme for layer, scheme in packed if layer.is_experts]
    if needs_plugin(config):
        if experts:
            return Verdict(False, "our plugin, which this format needs, does not run experts")
        return Verdict(True, "with hf-quant-ext installed beside it")
    if config["quant_method"] not in ("compressed-tensors", "awq", "fp8"):
        return Verdict(False, f"it does not know the name {config['quant_method']!r}; convert the checkpoint")
    if any(scheme.bits == 1 for _, scheme in packed):
        return Verdict(False, "it has no 1-bit kernel")
    if any(layer.slot.transposed and not layer.is_experts and scheme.activations for layer, scheme in packed):
        return Verdict(False, "it transposes Conv1D weights that are stored transposed already")
    if any(scheme.number == "int" and scheme.activations == "static" for scheme in experts):
        return Verdict(False, "it rejects experts with static int8 activations")
    packs = [scheme for _, scheme in packed if scheme.number == "int" and not scheme.activations]
    if any(s.bits not in (4, 8) or s.group_size not in (None, 32, 64, 128) for s in packs):
        return Verdict(True, "but its Marlin kernels take only 4 or 8 bits in groups of 32, 64 or 128")
    return Verdict(True, "as it is")
