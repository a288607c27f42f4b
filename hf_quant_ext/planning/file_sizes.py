"""The sizes of the files that the exporters write, from the empty model."""

from transformers import PreTrainedModel

from ..config.gguf.layout import Layout
from ..exporters.gguf import own, tensors
from ..model.selection import Selection

# A token's text, type and merge rule in a GGUF file.
_BYTES_A_TOKEN = 36
# An MLX group has a scale and a bias.
_MLX_GROUP, _MLX_NUMBERS = 128, 2


def gguf_layout(model: PreTrainedModel) -> Layout:
    """Without reading the tokenizer. Raises for a family that needs a template."""
    return tensors.layout_of(model, own.family_of(model), _BYTES_A_TOKEN * model.config.get_text_config().vocab_size)


def mlx_bytes(model: PreTrainedModel, selection: Selection) -> int:
    packed = {}
    for layer in selection.chosen():
        scheme, weight = selection.schemes[layer.name], model.get_parameter(layer.key)
        groups = layer.numel // min(scheme.group_size or _MLX_GROUP, _MLX_GROUP)
        packed[weight] = layer.numel * scheme.bits // 8 + _MLX_NUMBERS * groups * weight.element_size()
    return sum(packed.get(weight, weight.nbytes) for weight in model.parameters())
