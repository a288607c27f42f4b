"""Accounts for a checkpoint's tensors beside its model's: which are absent, surplus, not floats, or carried over."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from hf_quant_kernels import dequantize

from ..formats import CheckpointError, UnsupportedCheckpoint, reader_for
from ..formats.base import FLOATS
from ..utils import compat, workspace
from ..utils.messages import family, format_names, warn
from .files import Files
from .reading import Entry, Locator

CARRIED = "transformers does not load it"
_DRAFT = re.compile(r"(^|\.)(mtp|nextn)[^.]*\.")
_DRAFT_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
# Old checkpoints store these, and every reader computes them.
_COMPUTED = re.compile(r"(^|\.)(inv_freq|position_ids|masked_bias|(attn|attention|crossattention)\.bias)$")
_OF_QUANTIZERS = re.compile(r"scale|zero|qweight|packed|g_idx|absmax|quant|SCB")
_OF_CACHES = re.compile(r"([qkv]|prob|kv)_(scale|zero_point)")
# A layer whose scheme rounds no inputs, or finds their scale as it runs, has no use for these.
_OF_ACTIVATIONS = re.compile(r"(input|input_global|output)_(scale|zero_point)")


@dataclass
class Carried:
    """Tensors that transformers does not load, and others do, such as a draft layer's. They stay mapped."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    stored: dict[str, Any] | None = None  # their checkpoint's `quantization_config`

    def _weight_keys(self) -> set[str]:
        """The matrices among them that are quantized."""
        reader = reader_for(self.stored) if self.stored else None
        return {weight_key for key in self.tensors if reader and (weight_key := reader.weight_key(key))}

    def matrices(self) -> list[str]:
        weights = {key for key, tensor in self.tensors.items() if key.endswith(".weight") and tensor.dim() == 2}
        return sorted(key.removesuffix(".weight") for key in weights | self._weight_keys())

    def floats(self, dtype: torch.dtype, device: str = "cpu") -> dict[str, Tensor]:
        """As they were, but that quantized ones are expanded: the checkpoint that gets them may have another format.

        On the meta device, nothing is read.
        """
        tensors, fetch = dict(self.tensors), self.tensors.get
        for weight_key in sorted(self._weight_keys()):
            assert self.stored is not None
            reader, name = reader_for(self.stored), weight_key.removesuffix(".weight")
            try:
                shape = reader.shape(weight_key, self.tensors)
            except KeyError as missing:
                raise CheckpointError(f"The checkpoint lacks {missing}, so {name} cannot be carried over") from None
            scheme, keys = reader.examine(weight_key, [name], ["Linear"], shape, fetch)
            for key in keys:
                del tensors[key]
            if device == "meta":
                tensors[weight_key] = torch.empty(shape, dtype=dtype, device=device)
                continue
            dense = dequantize(reader.decode(weight_key, self.tensors, scheme, shape), dtype)
            tensors |= workspace.current().spill(f"carried.{weight_key}", {weight_key: dense})
        return {key: tensor.contiguous() for key, tensor in tensors.items()}


class Inventory:
    def __init__(self, model: PreTrainedModel, files: Files, locator: Locator, entries: Collection[Entry] = ()) -> None:
        """Made on the empty model. `entries` are the checkpoint's quantized weights."""
        self._model, self._files, self._locator = model, files, locator
        packed = {weight_key.removesuffix(".weight") for entry in entries for weight_key in entry.weight_keys.values()}
        taken = {key for entry in entries for key in entry.tensors}
        self._quantized = {entry.key for entry in entries}
        self._filled = self._quantized | {f"{entry.key}_bias" for entry in entries if entry.biases}
        self._places: dict[str, list[str]] = {}
        self._unplaced: list[str] = []
        for key in sorted(files.headers.keys() - taken):
            if places := [place for place in locator.filled_by(key) if place in locator.state]:
                self._places[key] = places
                self._filled.update(places)
            elif not _COMPUTED.search(key) and not (entries and self._is_idle(key, packed)):
                self._unplaced.append(key)
        # One tensor of a tied set fills them all.
        ties = model.all_tied_weights_keys
        sources = {source for target, source in ties.items() if {target, source} & self._filled}
        self._filled |= {key for pair in ties.items() if pair[1] in sources for key in pair}

    def _is_idle(self, key: str, packed: set[str]) -> bool:
        """Whether a quantizer has left it, and it cannot change what the layers compute."""
        module, _, last = key.rpartition(".")
        if module in packed and last == "bias":  # AutoGPTQ gives every layer one
            bias = self._files.mapped(key)
            return bias.is_meta or not bias.any()
        return bool(_OF_CACHES.fullmatch(last) or (module in packed and _OF_ACTIVATIONS.fullmatch(last)))

    @property
    def _is_saved_class(self) -> bool:
        """If not, the user has asked for another head, or for a part of the model."""
        return type(self._model).__name__ in (self._model.config.architectures or ())

    def check_floats(self) -> None:
        """transformers casts whatever it finds to the model's dtype, which makes garbage of quantized codes."""
        state, headers = self._locator.state, self._files.headers
        if both := sorted(self._quantized & {place for places in self._places.values() for place in places}):
            raise CheckpointError(f"The checkpoint holds both float and quantized weights for {format_names(both)}")
        weights = {place.rpartition(".")[0] for place, value in state.items() if value.dim() >= 2}
        codes = [
            key
            for key, places in self._places.items()
            if headers[key].dtype not in (*FLOATS, torch.float64)
            and state[places[0]].is_floating_point()
            and state[places[0]].dim() >= 2
        ]
        scales = [
            key
            for key in self._unplaced
            if _OF_QUANTIZERS.search(key.rpartition(".")[2])
            and (self._locator.plain(f"{key.rpartition('.')[0]}.weight") or "").rpartition(".")[0] in weights
        ]
        if found := codes or scales:
            raise UnsupportedCheckpoint(
                f"This checkpoint is quantized already, in a way that its config.json does not name or that we do not "
                f"read: it holds {format_names(found, 3)} ({headers[found[0]].dtype}). Quantize its base model."
            )

    def refuse_unknown(self) -> None:
        """For another tool's checkpoint, where a tensor that we do not know may rotate or scale a layer's input."""
        known, surplus = getattr(self._model, compat.IGNORED_IF_UNEXPECTED) or (), set(self.surplus())
        blocks = {block for key in self._locator.state for block in _blocks_of(key)}

        def is_unknown(key: str) -> bool:
            if key in surplus or self._is_draft(key) or any(re.search(pattern, key) for pattern in known):
                return False
            return self._is_saved_class or not blocks.isdisjoint(self._blocks_around(key))

        if unknown := list(filter(is_unknown, self._unplaced)):
            raise UnsupportedCheckpoint(
                f"This checkpoint holds tensors that we do not know, and its weights may be wrong without them: "
                f"{format_names(unknown, 3)}. Quantize its base model."
            )

    def _blocks_around(self, key: str) -> list[str]:
        """Those that a stored key may lie in, with and without the base model's prefix."""
        renamed, prefix = self._locator.renamed(key), f"{self._locator.prefix}."
        return [
            block for name in (renamed, prefix + renamed, renamed.removeprefix(prefix)) for block in _blocks_of(name)
        ]

    def absent(self) -> list[str]:
        """Parameters that transformers would fill with random numbers."""
        allowed = getattr(self._model, compat.IGNORED_IF_MISSING) or ()
        keys = [key for key, _ in self._model.named_parameters() if key not in self._filled]
        return [key for key in keys if not any(re.search(pattern, key) for pattern in allowed)]

    def lost(self) -> list[str]:
        """The absent ones that are no new head, and no new kind of layer that the user has asked for."""
        model, absent = self._model, self.absent()
        families = {family(key) for key in self._filled}
        has_blocks = any(family(key) != key for key in self._filled)
        head = model.get_output_embeddings() if model.can_generate() else None
        body = {*model.base_model.parameters(), *(() if head is None else head.parameters())}

        def is_lost(key: str) -> bool:
            parameter, is_in_block = model.get_parameter(key), family(key) != key
            # Nobody adds a matrix to a quantized model's blocks, or gives it another output head.
            if (
                self._quantized
                and parameter in body
                and parameter.dim() >= 2
                and (is_in_block or parameter is getattr(head, "weight", None))
            ):
                return True
            if is_in_block:
                return family(key) in families or (not has_blocks and parameter in body)
            return self._is_saved_class and parameter in body and not is_optional(key)

        return list(filter(is_lost, absent))

    def check_complete(self) -> None:
        """For `from_pretrained`, where the user may have asked for a new head, or for fewer blocks."""
        if lost := self.lost():
            raise CheckpointError(f"The checkpoint has no weights for {format_names(lost, 12)}")
        if surplus := self.surplus():
            warn(f"The config has fewer blocks than the checkpoint, so these are left out: {named_blocks(surplus)}.")

    def _is_draft(self, key: str) -> bool:
        config = self._model.config.get_text_config()
        declared = max(getattr(config, name, None) or 0 for name in _DRAFT_COUNTS)
        index = re.search(r"(^|\.)layers\.(\d+)\.", key)
        is_extra = index is not None and 0 <= int(index[2]) - getattr(config, "num_hidden_layers", 0) < declared
        return is_extra or _DRAFT.search(key) is not None

    def surplus(self) -> list[str]:
        """Tensors of blocks that the config does not have. Either it or the weights are of another model."""
        state, known = self._locator.state, getattr(self._model, compat.IGNORED_IF_UNEXPECTED) or ()
        modules = {name for key in state for name in _blocks_of(key)}
        lists = {name.rpartition(".")[0] for name in modules}

        def is_surplus(key: str) -> bool:
            blocks = self._blocks_around(key)
            is_beyond = any(block not in modules and block.rpartition(".")[0] in lists for block in blocks)
            return is_beyond and not self._is_draft(key) and not any(re.search(pattern, key) for pattern in known)

        return list(filter(is_surplus, self._unplaced))

    def carried(self, stored: dict[str, Any] | None = None) -> Carried:
        surplus, has_drafts = set(self.surplus()), self._model.can_generate()
        keys = [
            key
            for key in self._unplaced
            if key not in surplus and (self._is_saved_class or (has_drafts and self._is_draft(key)))
        ]
        return Carried({key: self._files.mapped(key) for key in keys}, stored)

    def drafts(self) -> Carried:
        keys = filter(self._is_draft, self._unplaced) if self._model.can_generate() else ()
        return Carried({key: self._files.mapped(key) for key in keys})

    def misshapen(self) -> list[str]:
        """A sentence for each."""
        state, headers = self._locator.state, self._files.headers
        return [
            f"{key} has the shape {list(headers[key].shape)}, not {list(state[places[0]].shape)}"
            for key, places in self._places.items()
            if self._locator.converted(key) is None and tuple(state[places[0]].shape) != headers[key].shape
        ]

    def damage(self) -> list[str]:
        """For the commands, where nobody has asked for a model that differs from its files."""
        found = self.misshapen()
        if absent := [key for key in self.absent() if not is_optional(key)]:
            found.append(f"The checkpoint lacks {format_names(absent, 12)}")
        if surplus := self.surplus():
            found.append(f"The checkpoint holds blocks that its config.json does not have: {named_blocks(surplus)}")
        return found


def named_blocks(keys: list[str]) -> str:
    """The blocks that these tensors lie in, and the first tensor."""
    blocks = list(dict.fromkeys(_blocks_of(key)[0] for key in keys))
    return f"{', '.join(blocks[:4])}{' and more' if len(blocks) > 4 else ''} ({len(keys)} tensors, such as {keys[0]})"


def draft_of(name: str) -> str | None:
    """The draft module or the block that a carried matrix lies in."""
    found = _DRAFT.search(name)
    return name[: found.end() - 1] if found else next(iter(_blocks_of(name)), None)


def is_optional(key: str) -> bool:
    """Sound checkpoints leave out a pooler, or a lone parameter that only training uses."""
    return family(key) == key and ("pooler" in key.split(".") or not key.endswith((".weight", ".bias")))


def _blocks_of(key: str) -> list[str]:
    """The members of lists that a key lies in, such as `model.layers.3`."""
    return [key[: found.end()] for found in re.finditer(r"(?<=\.)\d+(?=\.)", key)]
