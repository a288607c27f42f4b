"""GGUF, the one file that llama.cpp and Ollama run."""

import collections
import contextlib
import errno
import math
import re
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedModel

from ...checkpoints.modelfiles import read_json
from ...checkpoints.sentence_files import module_kinds, pooling_modes
from ...formats import UnsupportedCheckpoint
from ...utils.extras import require
from ...utils.messages import format_names, warn
from ..base import Exporter, Rounding
from . import tensors, vocabulary
from .families import FAMILIES
from .hyperparameters import hyperparameters

# `general.file_type` has other names for these.
_FILE_TYPES = {"Q4_K": "MOSTLY_Q4_K_S", "Q5_K": "MOSTLY_Q5_K_S", "MXFP4": "MOSTLY_MXFP4_MOE", "F32": "ALL_F32"}
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
_PHI3_IN_NAME = re.compile("(phi)-?(3)", re.IGNORECASE)


class GgufExporter(Exporter):
    suffix = ".gguf"

    def __init__(self, empty: PreTrainedModel, source: Path, trust_remote_code: bool) -> None:
        self._gguf = require("gguf", "Writing GGUF")
        kind, config = empty.config.model_type, empty.config.get_text_config()
        if kind not in FAMILIES:
            raise UnsupportedCheckpoint(f"We write no GGUF for {kind} models, only for {', '.join(FAMILIES)}")
        if not empty.can_generate():
            raise UnsupportedCheckpoint(f"We write GGUF only for models that generate, unlike {type(empty).__name__}")
        self._family = FAMILIES[kind]
        self._hyperparameters = hyperparameters(config, self._family)
        self._hyperparameters.values.update(_pooling(source))
        tensors.entries_of(empty, self._family)
        if not any((source / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise FileNotFoundError(f"{source} has no tokenizer, which a GGUF file holds. Save the model's there.")
        self._tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
        self._vocabulary = vocabulary.vocabulary(self._tokenizer, config.vocab_size, _stop_ids(source, config))
        if config is not empty.config:
            warn("The GGUF file holds the language model alone, so it cannot read pictures.")
        self.types: dict[str, list[str]] = {}  # of the matrices that were written, with their names

    def write(self, model: PreTrainedModel, path: Path, name: str, requantize: bool) -> Rounding:
        entries = tensors.entries_of(model, self._family)
        entries += [tensors.Entry(key, key, values, None) for key, values in self._hyperparameters.tensors.items()]
        held = [tensors.type_of(entry) for entry in entries]
        if (unheld := [x for x, kind in zip(entries, held, strict=True) if kind is None]) and not requantize:
            names, first = format_names([entry.key.removesuffix(".weight") for entry in unheld], 3), unheld[0].weight
            raise UnsupportedCheckpoint(
                f"No GGUF type holds {names} ({getattr(first, 'scheme', '')}). Ask to requantize, which writes them at "
                "8 bits, or quantize the base model to a .gguf file."
            )
        typed = [(entry, kind or tensors.type_to_round_to(entry)) for entry, kind in zip(entries, held, strict=True)]
        encoder = tensors.Encoder(self._gguf, model, self._family)
        with contextlib.closing(self._gguf.GGUFWriter(path, self._family.architecture)) as writer:
            self._describe(writer, name, typed)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for entry, kind in typed:
                _write_tensor(writer, encoder.encode(entry, kind).numpy())
                if len(entry.shape) > 1:
                    self.types.setdefault(kind, []).append(entry.name.removesuffix(".weight"))
        return encoder.rounding

    def _describe(self, writer: Any, name: str, typed: list[tuple[tensors.Entry, str]]) -> None:
        gguf, counts = self._gguf, collections.Counter[str]()
        for entry, kind in typed:
            raw_type = gguf.GGMLQuantizationType[kind]
            shape = gguf.quant_shape_to_byte_shape(entry.shape, raw_type)
            writer.add_tensor_info(entry.name, entry.shape, None, math.prod(shape), raw_type)
            counts[kind] += math.prod(entry.shape) if entry.name.startswith("blk.") else 0
        commonest = counts.most_common(1)[0][0]
        writer.add_type("model")
        writer.add_name(self._name_for_tokenizer(name))
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(commonest, f"MOSTLY_{commonest}")])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.add_quantized_by("hf-quant-ext")
        adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, str: writer.add_string}
        parts = {self._family.architecture: self._hyperparameters.values, "tokenizer.ggml": self._vocabulary}
        for prefix, values in parts.items():
            for key, value in values.items():
                adders.get(type(value), writer.add_array)(f"{prefix}.{key}", value)
        if isinstance(templates := self._tokenizer.chat_template, dict):
            writer.add_chat_template([{"name": key, "template": text} for key, text in templates.items()])
        elif templates:
            writer.add_chat_template(templates)

    def _name_for_tokenizer(self, name: str) -> str:
        """llama.cpp drops white space after special tokens if, and only if, the model's name has phi3 or phi-3."""
        if self._vocabulary["model"] == "llama" and vocabulary.strips_after_special_tokens(self._tokenizer):
            return name if _PHI3_IN_NAME.search(name) else f"{name} (Phi-3)"
        return _PHI3_IN_NAME.sub(r"\1 \2", name)


def _write_tensor(writer: Any, data: Any) -> None:
    try:
        writer.write_tensor_data(data)
    except OSError as error:
        if error.errno is not None:
            raise
        # numpy says only how many bytes it has written.
        raise OSError(errno.ENOSPC, "No space left for the GGUF file. Free some, and run the same command") from error


def _pooling(source: Path) -> dict[str, int]:
    """For a model that sentence-transformers runs. llama.cpp normalizes by itself."""
    if others := [kind for kind in module_kinds(source) if kind not in ("Transformer", "Pooling", "Normalize")]:
        raise UnsupportedCheckpoint(f"A GGUF file has no place for sentence-transformers' {others[0]} module")
    if (modes := pooling_modes(source)) and (len(modes) > 1 or modes[0] not in _POOLING_TYPES):
        raise UnsupportedCheckpoint(f"llama.cpp has no pooling by {' and '.join(modes)}")
    return {"pooling_type": _POOLING_TYPES[modes[0]]} if modes else {}


def _stop_ids(source: Path, config: Any) -> list[int]:
    path = source / "generation_config.json"
    found = (read_json(path) if path.is_file() else {}).get("eos_token_id", getattr(config, "eos_token_id", None))
    return [found] if isinstance(found, int) else list(found or ())
