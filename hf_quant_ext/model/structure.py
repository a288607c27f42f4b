"""Finds a model's layers and what each is for, from module types, shapes and the model's own declarations."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hf_quant_kernels import QuantizedWeight, Scheme
from hf_quant_kernels.transforms import rotate
from hf_quant_kernels.weight import PARAMETERS

from ..nn import Packed, QuantEmbedding, Slot, float_weight
from ..nn.experts import Experts, projections
from ..utils import compat

HEAD, ROUTER = "output head", "router"
CACHE_SCALES = ("k_scale", "v_scale")
_TOWER = "vision or audio encoder"
# Names that servers join into one matrix, which then has one scheme.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("query", "key", "value"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
# A narrower matrix steers the model, as Gemma 3n's AltUp coefficients do, and takes no room.
_FEWEST_CHANNELS = 8
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@dataclass(eq=False)
class Layer:
    """A weight that could be quantized: a linear layer's, an embedding's, or one projection of a module of experts."""

    name: str
    slot: Slot
    shape: tuple[int, ...]  # [N, K] or [E, N, K]

    @property
    def is_experts(self) -> bool:
        return len(self.shape) == 3

    @property
    def is_interleaved(self) -> bool:
        """Whether it belongs to experts whose gate and up rows take turns, as gpt-oss's do."""
        return self.is_experts and not getattr(self.slot.module, "is_concatenated", True)

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.slot.module, nn.Embedding)

    @property
    def key(self) -> str:
        """The float weight's key in the state dict."""
        return self.name if self.is_experts else f"{self.name}.weight"

    @property
    def numel(self) -> int:
        return torch.Size(self.shape).numel()

    def named_tensors(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        """Its packed weight's tensors, by their keys in the state dict."""
        return {f"{self.name}.{PARAMETERS[field]}": tensor for field, tensor in weight.tensors().items()}


def find_layers(model: nn.Module) -> list[Layer]:
    """In the model's own order, quantized or not. An embedding counts only once it has a packed weight of its own."""
    layers = []
    for name, module in model.named_modules():
        has_weight = isinstance(module, Packed) or "weight" in module._parameters
        is_packed_embedding = isinstance(module, QuantEmbedding) and module.source == "own"
        if (isinstance(module, nn.Linear | Conv1D) and has_weight) or is_packed_embedding:
            found = [(name, Slot(module))]
        else:
            found = [(f"{name}.{part}", Slot(module, part)) for part in projections(module)]
        for path, slot in found:
            *stack, rows, columns = getattr(module, slot.attribute).shape
            layers.append(Layer(path, slot, (*stack, columns, rows) if slot.transposed else (*stack, rows, columns)))
    return layers


def outermost_models(module: nn.Module, prefix: str = "") -> dict[str, PreTrainedModel]:
    """The transformers models in a module, by the prefix of their layers' names."""
    if isinstance(module, PreTrainedModel):
        return {prefix: module}
    found = [outermost_models(child, f"{prefix}{name}.") for name, child in module.named_children()]
    return {name: model for part in found for name, model in part.items()}


def ancestors(model: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """The modules on the way to `name`, from the model's child down. A parameter at the end is left out."""
    module, parts = model, name.split(".")
    for depth, part in enumerate(parts, 1):
        if (child := module._modules.get(part)) is None:
            return
        module = child
        yield ".".join(parts[:depth]), module


def fused_sets(layers: list[Layer]) -> list[list[Layer]]:
    """All the layers, with those that servers run as one grouped together."""
    sets: dict[Any, list[Layer]] = {}
    for layer in layers:
        parent, _, last = layer.name.rpartition(".")
        kind = "experts" if layer.is_experts else next((names for names in _FUSED if last in names), last)
        sets.setdefault((parent, kind), []).append(layer)
    return list(sets.values())


def shared_absmax(layers: list[Layer], schemes: dict[str, Scheme]) -> dict[Layer, float]:
    """For float layers that get one scale each, which fused siblings must share."""
    found: dict[Layer, float] = {}
    for same in fused_sets([layer for layer in layers if schemes[layer.name].shared_rows is None]):
        stored = (rotate(float_weight(layer.slot), schemes[layer.name].rotation) for layer in same)
        found |= dict.fromkeys(same, max(float(weight.abs().max()) for weight in stored))
    return found


def cache_scale_owners(model: nn.Module) -> list[Any]:
    """The attention modules that have the scales of an FP8 key-value cache."""
    return [module for module in model.modules() if CACHE_SCALES[0] in module._parameters]


def tied_weights(model: nn.Module) -> dict[str, str]:
    """For each weight that is another one under a second name, the first name."""
    if isinstance(model, PreTrainedModel):  # which ties them only after loading
        return model.all_tied_weights_keys
    firsts = {parameter: key for key, parameter in model.named_parameters()}
    return {key: firsts[p] for key, p in model.named_parameters(remove_duplicate=False) if firsts[p] != key}


def output_head(model: Any) -> nn.Module | None:
    try:
        return model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return None


def unsupported_reasons(model: nn.Module, layers: list[Layer]) -> dict[str, str]:
    """Layers that cannot be quantized, with the reason."""
    ties, head = tied_weights(model), output_head(model)
    tied, found = {*ties, *ties.values()}, {}
    for layer in layers:
        module, owner = layer.slot.module, model.get_submodule(layer.name.rpartition(".")[0])
        if isinstance(owner, nn.MultiheadAttention):
            found[layer.name] = "nn.MultiheadAttention reads its weight directly"
        elif layer.key in tied and module is not head:
            found[layer.name] = "its weight is tied to another"
        elif 0 in layer.shape:
            found[layer.name] = "it is empty"
        elif not layer.is_experts and not _is_plain(module):
            found[layer.name] = f"{type(module).__name__} computes more than a linear layer does"
    return found


def _is_plain(module: nn.Module) -> bool:
    """Whether a subclass's forward is only a matmul and a bias. Tried on a small copy."""
    if type(module).forward in (nn.Linear.forward, Conv1D.forward) or isinstance(module, Packed):
        return True
    if not isinstance(module, nn.Linear) or module._modules or module._buffers:
        return False
    if module._parameters.keys() - {"weight", "bias"}:
        return False
    generator = torch.Generator().manual_seed(0)
    weight, bias, x = (torch.randn(size, generator=generator, device="cpu") * 9 for size in ((6, 4), (6,), (2, 3, 4)))
    trial = object.__new__(type(module))
    trial.__dict__.update(vars(module), _parameters={"weight": weight, "bias": None if module.bias is None else bias})
    try:
        return torch.allclose(type(module).forward(trial, x), F.linear(x, weight, trial.bias), rtol=1e-3, atol=1e-2)
    except Exception:  # any failure means that it wants something else
        return False


def default_skips(model: nn.Module, layers: list[Layer]) -> dict[str, str]:
    """Layers that stay in floating point unless the user opts them in, with the reason."""
    head, parts = output_head(model), kept_parts(model)
    strict = getattr(model, compat.KEEP_IN_FP32, None) or ()
    body = {id(module) for module in getattr(model, "base_model", model).modules()}
    found = {}
    for layer in layers:
        path = list(ancestors(model, layer.name))
        if part := next((name for name, _ in path if name in parts), None):
            found[layer.name] = parts[part]
        elif layer.slot.module is head:
            found[layer.name] = HEAD
        elif any(re.search(rf"(^|\.){pattern}($|\.)", layer.key) for pattern in strict):
            found[layer.name] = "the model keeps it in float32"
        elif id(layer.slot.module) not in body and not _has_blocks(path[0][1]):
            found[layer.name] = "task head"
        elif 0 < min(layer.shape[-2:]) < _FEWEST_CHANNELS:
            found[layer.name] = "it is too small to gain"
    return found


def kept_parts(model: nn.Module) -> dict[str, str]:
    """Whole modules that stay in floating point by default, with the reason."""
    return {**_routers(model), **_other_modalities(model)} if isinstance(model, PreTrainedModel) else {}


def _has_blocks(module: nn.Module) -> bool:
    return any(isinstance(child, PreTrainedModel) for child in module.modules())


def _reads_tokens(module: nn.Module) -> bool:
    """Whether a part of the model looks tokens up in a vocabulary."""
    for part in module.modules():
        if isinstance(part, PreTrainedModel):
            config = part.config.get_text_config()
            sizes = {value for name, value in vars(config).items() if "vocab_size" in name and isinstance(value, int)}
            if any(isinstance(child, nn.Embedding) and child.num_embeddings in sizes for child in part.modules()):
                return True
    return False


def _other_modalities(model: PreTrainedModel) -> dict[str, str]:
    """In a model that has a text part, the towers beside it that read no tokens, and the projectors between."""
    found: dict[str, str] = {}

    def visit(prefix: str, module: nn.Module) -> None:
        children = {f"{prefix}{name}": child for name, child in module.named_children()}
        text = [name for name, child in children.items() if _reads_tokens(child)]
        towers = [name for name, child in children.items() if name not in text and _is_tower(child, model)]
        if text and towers:
            for name, child in children.items():
                if name not in text and child is not output_head(model):
                    found[name] = _TOWER if name in towers else "projector"
        elif not text and _reads_tokens(module):  # the text model itself holds its towers
            found.update(dict.fromkeys(towers, _TOWER))
        for name in text:
            visit(f"{name}.", children[name])

    visit("", model)
    return found


def _is_tower(module: nn.Module, model: PreTrainedModel) -> bool:
    if not _has_blocks(module):
        return False
    parts = [part for part in module.modules() if isinstance(part, PreTrainedModel)]
    convolves = any(isinstance(part, nn.Conv1d | nn.Conv2d | nn.Conv3d) for part in module.modules())
    return convolves or any(type(part.config) is not type(model.config.get_text_config()) for part in parts)


def _routers(model: PreTrainedModel) -> dict[str, str]:
    """Beside a set of experts, whatever gives one score an expert, or one score in all (a shared expert's gate)."""
    found = {}
    for name, module in model.named_modules():
        for experts in module.children():
            if not (count := _expert_count(experts, model.config.get_text_config())):
                continue
            for child_name, child in module.named_children():
                heights = [p.shape[0] for p in child.parameters() if p.dim() == 2]
                if child is not experts and heights and _scores_experts(heights, count):
                    found[f"{name}.{child_name}".lstrip(".")] = ROUTER
    return found


def _expert_count(module: Experts, config: PreTrainedConfig) -> int:
    if projections(module):
        return module.down_proj.shape[0]
    stacks = [p for p in module.parameters(recurse=False) if p.dim() == 3]
    counts = {getattr(config, name, None) for name in _EXPERT_COUNTS if isinstance(getattr(config, name, None), int)}
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        # A stack of blocks may be as long, but blocks hold modules that hold modules.
        flat = all(not grandchild._modules for child in module.children() for grandchild in child.children())
        return len(module) if flat and len(module) in counts else 0
    return next((len(stack) for stack in stacks if len(stack) in counts), 0)


def _scores_experts(heights: list[int], count: int) -> bool:
    """From the heights of a module's matrices. A lone matrix may score a few more choices than there are experts."""
    return heights[-1] in (count, 1) or (len(heights) == 1 and count < heights[0] <= 2 * count)


def by_block(model: nn.Module, layers: Iterable[Layer]) -> dict[nn.Module, list[Layer]]:
    """A block is the outermost member of a list of modules. Outside all lists, a layer is its own block."""
    blocks: dict[nn.Module, list[Layer]] = {}
    for layer in layers:
        path = [module for _, module in ancestors(model, layer.name)]
        members = (
            module
            for parent, module in zip([model, *path], path, strict=False)
            if isinstance(parent, nn.ModuleList) and not isinstance(module, nn.ModuleList | nn.ModuleDict)
        )
        blocks.setdefault(next(members, layer.slot.module), []).append(layer)
    return blocks


def wanted_dtypes(model: PreTrainedModel, usual: torch.dtype | None = None) -> dict[str, torch.dtype]:
    """For each float parameter: `usual` or else its own, but for those that the model keeps in float32."""
    parameters = model.named_parameters(remove_duplicate=False)
    dtypes = {key: usual or p.dtype for key, p in parameters if p.is_floating_point()}
    for pattern, dtype in getattr(model, compat.DTYPE_PLAN)(model.config.dtype).items():
        dtypes.update({key: dtype for key in dtypes if re.search(pattern.replace("*", ".*"), key)})
    return dtypes
