"""The sizes of the files that the exporters write, from the empty model."""

from transformers import PreTrainedModel

from hf_quant_kernels import Scheme

from ..algorithms import ggml_grids
from ..config.gguf import GgufConfig, fitted
from ..model.embeddings import can_stand_alone, input_embedding
from ..model.selection import Selection

# GGUF's K types have scales of scales. Its other blocks have one float16 for 32 weights.
_K_BITS = {ggml_grids.Q4_K: 4.5, ggml_grids.Q5_K: 5.5, ggml_grids.Q6_K: 6.5625}
# A token's text, type and merge rule in a GGUF file.
_BYTES_A_TOKEN = 36
# An MLX group has a scale and a bias.
_MLX_GROUP, _MLX_NUMBERS = 128, 2


def _gguf_bytes(count: int, scheme: Scheme) -> int:
    return int(count * _K_BITS.get(scheme, scheme.bits + 0.5) / 8)


def gguf_bytes(model: PreTrainedModel, config: GgufConfig, selection: Selection) -> int:
    """The file holds the language model alone, with one copy of a tied table, and small tensors in float32."""
    table = input_embedding(model)
    assert table is not None
    own = set(model.get_decoder().parameters()) | set(model.get_output_embeddings().parameters())
    packed = {model.get_parameter(x.key): _gguf_bytes(x.numel, selection.schemes[x.name]) for x in selection.chosen()}
    if can_stand_alone(model, table):
        packed[table.slot.module.weight] = _gguf_bytes(table.numel, fitted(config.scheme({}), table.shape[1]))
    return _BYTES_A_TOKEN * table.shape[0] + sum(packed.get(weight, 4 * weight.numel()) for weight in own)


def mlx_bytes(model: PreTrainedModel, selection: Selection) -> int:
    packed = {}
    for layer in selection.chosen():
        scheme, weight = selection.schemes[layer.name], model.get_parameter(layer.key)
        groups = layer.numel // min(scheme.group_size or _MLX_GROUP, _MLX_GROUP)
        packed[weight] = layer.numel * scheme.bits // 8 + _MLX_NUMBERS * groups * weight.element_size()
    return sum(packed.get(weight, weight.nbytes) for weight in model.parameters())
