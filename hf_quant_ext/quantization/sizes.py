"""How large a checkpoint will be, from the empty model. It errs by a few bytes a tensor, and never below."""

from torch import nn

from hf_quant_kernels import QuantizedWeight, Scheme

from ..checkpoints.inventory import Carried
from ..model.naming import StoredNames, parts_of
from ..model.selection import Selection
from ..model.structure import Layer, tied_weights

# A tensor's entry in a safetensors header, besides its name and its numbers; and a file's own part of the header.
_ENTRY, _FILE = len('"":{"dtype":"BF16","shape":[],"data_offsets":[,]},'), 48
_FIELD = len(".weight_zero_point")
_SHAPE_BYTES = 16  # compressed-tensors stores each matrix's shape as a tensor
_SHARD = 1 << 28  # no usual shard is smaller
_CACHE_SCALES = 2 * 4


class Sizes:
    def __init__(self, model: nn.Module, names: StoredNames, carried: Carried) -> None:
        self._model, self._names, self._carried = model, names, carried
        self._dtypes = {key: weight.dtype for key, weight in model.named_parameters(remove_duplicate=False)}
        self._digits = len(str(sum(4 * parameter.numel() for parameter in model.parameters())))  # of an offset

    def _entry(self, name: str, shape: tuple[int, ...]) -> int:
        return _ENTRY + len(name) + len(",".join(map(str, shape))) + 2 * self._digits

    def packed(self, layer: Layer, scheme: Scheme) -> int:
        """Experts are stored a matrix at a time."""
        experts, parts = (layer.shape[0], parts_of(layer)) if layer.is_experts else (1, 1)
        shape = layer.shape[-2] // parts, layer.shape[-1]
        weight = QuantizedWeight.empty(shape, scheme, self._dtypes[layer.key])
        entries = (len(weight.tensors()) + 1) * (self._entry(self._names.modules(layer)[-1], shape) + _FIELD)
        return experts * parts * (weight.nbytes + _SHAPE_BYTES + entries)

    def floats(self, selection: Selection, has_cache_scales: bool = False) -> int:
        """All but the chosen layers. An embedding that shares the head's weight is a float copy, unless stored once."""
        ties, chosen = tied_weights(self._model), {layer.key for layer in selection.chosen()}
        if selection.is_stored_once and selection.head is not None:
            chosen.add(ties[selection.head.key])
        tensors = {key: t for key, t in self._model.state_dict().items() if key not in ties and key not in chosen}
        total = sum(t.nbytes + self._entry(self._names.key(key), t.shape) for key, t in tensors.items())
        for layer in (x for x in selection.layers if x.is_experts and (x.key in tensors or x.is_interleaved)):
            total += sum(self._entry(key, layer.shape) for key in self._names.expert_keys(layer))
        for layer in (x for x in selection.layers if has_cache_scales and x.name.endswith("k_proj")):
            total += _CACHE_SCALES + 2 * self._entry(self._names.key(layer.key), (1,))
        dtype = next(p.dtype for p in self._model.parameters() if p.is_floating_point())
        total += sum(t.nbytes + self._entry(key, t.shape) for key, t in self._carried.floats(dtype, "meta").items())
        return total + _FILE * (1 + sum(p.numel() for p in self._model.parameters()) // _SHARD)

    def total(self, selection: Selection, has_cache_scales: bool = False) -> int:
        packed = sum(self.packed(layer, selection.schemes[layer.name]) for layer in selection.chosen())
        return packed + self.floats(selection, has_cache_scales)
