"""A GGUF file for a family that we know, with metadata of our own making."""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedModel

from ...checkpoints.sentence_files import module_kinds, pooling_modes
from ...config.gguf import GgufConfig
from ...formats import UnsupportedCheckpoint
from ...utils.messages import format_names, warn
from ..base import Rounding
from . import tensors, vocabulary
from .container import GgufContainer, Output, generation_settings, sampling_defaults
from .families import FAMILIES, Family
from .hyperparameters import hyperparameters

_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
_PHI3_IN_NAME = re.compile("(phi)-?(3)", re.IGNORECASE)
_OTHER_METADATA = 4096  # bytes, at most, beside the vocabulary and the chat template


@contextlib.contextmanager
def _or_by_template() -> Iterator[None]:
    try:
        yield
    except UnsupportedCheckpoint as error:
        raise UnsupportedCheckpoint(
            f"{str(error).rstrip('.')}. If llama.cpp's own converter takes the float model, run "
            "`python convert_hf_to_gguf.py MODEL --outtype bf16 --outfile float.gguf`, and then "
            "`hf-quant-ext quantize MODEL OUT.gguf --like float.gguf`."
        ) from None


@_or_by_template()
def family_of(model: PreTrainedModel) -> Family:
    if (kind := model.config.model_type) not in FAMILIES:
        raise UnsupportedCheckpoint(f"We write no GGUF for {kind} models from scratch, only for {', '.join(FAMILIES)}")
    if not model.can_generate():
        raise UnsupportedCheckpoint(
            f"From scratch we write GGUF only for models that generate, unlike {type(model).__name__}"
        )
    return FAMILIES[kind]


def _stored_bytes(value: Any) -> int:
    if isinstance(value, dict):
        return _stored_bytes(list(value.items()))
    if isinstance(value, list | tuple):
        return 16 + sum(map(_stored_bytes, value))
    return 8 + len(value.encode() if isinstance(value, str) else value) if isinstance(value, str | bytes) else 4


class GgufExporter(GgufContainer):
    def __init__(
        self, empty: PreTrainedModel, source: Path, trust_remote_code: bool, config: GgufConfig | None = None
    ) -> None:
        """Gives `config` the layout of its file."""
        super().__init__(config)
        self._family, settings = family_of(empty), empty.config.get_text_config()
        with _or_by_template():
            self._hyperparameters = hyperparameters(settings, self._family)
            self._hyperparameters.values.update(_pooling(source))
            tensors.entries_of(empty, self._family)
            if not any((source / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
                raise FileNotFoundError(f"{source} has no tokenizer, which a GGUF file holds. Save the model's there.")
            self._tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
            self._vocabulary = vocabulary.vocabulary(self._tokenizer, settings.vocab_size, _stop_ids(source, settings))
        self._sampling = sampling_defaults(source)
        if settings is not empty.config:
            warn("The GGUF file holds the language model alone, so it cannot read pictures without a projector's file.")
        if config is not None:
            texts = _stored_bytes([self._vocabulary, self._tokenizer.chat_template])
            config.layout = tensors.layout_of(empty, self._family, texts + _OTHER_METADATA)

    def write(self, model: PreTrainedModel, path: Path, name: str, requantize: bool) -> Rounding:
        entries = tensors.entries_of(model, self._family)
        entries += [tensors.Entry(key, key, values, None) for key, values in self._hyperparameters.tensors.items()]
        # llama.cpp would multiply a bias by its matrix's scale.
        has_scales = self._family.applies_tensor_scales and not any(x.name.endswith("bias") for x in entries)
        held = [tensors.type_of(entry, has_scales) for entry in entries]
        if (unheld := [x for x, kind in zip(entries, held, strict=True) if kind is None]) and not requantize:
            names, first = format_names([entry.key.removesuffix(".weight") for entry in unheld], 3), unheld[0].weight
            raise UnsupportedCheckpoint(
                f"No GGUF type holds {names} ({getattr(first, 'scheme', '')}). Ask to requantize, which writes them at "
                "8 bits, or quantize the base model to a .gguf file."
            )
        typed = [(entry, kind or tensors.type_to_round_to(entry)) for entry, kind in zip(entries, held, strict=True)]
        typed += [(tensors.scale_entry(entry), "F32") for entry, kind in typed if kind == tensors.NVFP4]
        encoder = tensors.Encoder(self._gguf, model, self._family)
        outputs = [Output(x.name, x.shape, kind, functools.partial(encoder.encode, x, kind)) for x, kind in typed]
        self._write(path, self._family.architecture, functools.partial(self._describe, name), outputs)
        return encoder.rounding

    def _describe(self, name: str, writer: Any) -> None:
        writer.add_type("model")
        writer.add_name(self._name_for_tokenizer(name))
        self._add_sampling(writer, self._sampling)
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


def _pooling(source: Path) -> dict[str, int]:
    """For a model that sentence-transformers runs. llama.cpp normalizes by itself."""
    if others := [kind for kind in module_kinds(source) if kind not in ("Transformer", "Pooling", "Normalize")]:
        raise UnsupportedCheckpoint(f"A GGUF file has no place for sentence-transformers' {others[0]} module")
    if (modes := pooling_modes(source)) and (len(modes) > 1 or modes[0] not in _POOLING_TYPES):
        raise UnsupportedCheckpoint(f"llama.cpp has no pooling by {' and '.join(modes)}")
    return {"pooling_type": _POOLING_TYPES[modes[0]]} if modes else {}


def _stop_ids(source: Path, config: Any) -> list[int]:
    found = generation_settings(source).get("eos_token_id", getattr(config, "eos_token_id", None))
    return [found] if isinstance(found, int) else list(found or ())
