"""Which files of a folder are a model's weights, which belong with them, and which are somebody else's."""

import json
import re
from pathlib import Path
from typing import Any

from ..utils.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_NOTE = "hf_quant_ext.json"  # what its config cannot say of an adapter's base
# In the order that transformers looks for them.
_FORMATS = ("model{}.safetensors", "pytorch_model{}.bin")
_WEIGHT_FILE = re.compile(
    r"(?:model|pytorch_model)(?:\.(?P<variant>.+?))??(?P<shard>-\d{5}-of-\d{5})?\.(?:safetensors|bin)"
    r"|(?:model\.safetensors|pytorch_model\.bin)\.index(?:\.(?P<indexed>.+))?\.json"
)
# Other copies of the weights, and the state of a training run, which a download passes over. `*` also matches `/`.
COPIES = (
    *("model.safetensors*", "model.*.safetensors", "model-*.safetensors", "pytorch_model*", "qmodel.pt"),
    *("model.pt", "model.pth", "model.bin", "model.ckpt*", "consolidated*"),
    *("tf_model*", "flax_model*", "rust_model.ot"),
    *("*.gguf", "*.onnx", "*.onnx_data", "*.onnx.data", "*.tflite", "*.nemo", "openvino_*"),
    *("onnx/*", "openvino/*", "coreml/*", "original/*", "metal/*"),
    *("checkpoint-*/*", "runs/*", "wandb/*"),
    *("optimizer.*", "scheduler.pt", "scaler.pt", "rng_state*", "training_args.bin"),
)
OF_QUANTIZERS = (
    "quantize_config.json",
    "quant_config.json",
    "quantization_config.json",
    "hf_quant_config.json",
    "recipe.yaml",
    "smash_config.json",
)
_OF_TOKENIZERS = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja"),
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "tekken.json", "spiece.model"),
    *("sentencepiece.bpe.model", "normalizer.json"),
)
# Few tokenizers read these, and a file of such a name may be the user's own, so none is ever deleted.
_OF_RARE_TOKENIZERS = (
    *("tiktoken.model", "*.tiktoken", "sentencepiece.model", "spm.model", "spm_char.model"),
    *("source.spm", "target.spm", "target_vocab.json", "vocab-src.json", "vocab-tgt.json", "entity_vocab.json"),
    *("bpe.codes", "dict.txt", "emoji.json", "byte_maps.json", "prophetnet.tokenizer"),
    *("word_shape.json", "word_pronunciation.json"),
)
# What transformers and sentence-transformers read beside a model. Left from an older one, these would misread the new.
_SIDE_FILES = (
    *("config.json", "generation_config.json", *_OF_TOKENIZERS, *OF_QUANTIZERS),
    *("preprocessor_config.json", "video_preprocessor_config.json", "audio_tokenizer_config.json"),
    *("processor_config.json", "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    "router_config.json",
)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content


def config_in(folder: Path) -> dict[str, Any] | None:
    """The folder's config.json, if that is a model's. Many other programs have one."""
    try:
        config = read_json(folder / "config.json")
    except (OSError, CheckpointError):
        return None
    return config if isinstance(config.get("model_type"), str) else None


def quantization_in(config: dict[str, Any]) -> Any:
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")


def variants(folder: Path) -> dict[str | None, list[Path]]:
    """The weight files by `variant`. In each list, those that transformers would fall back to come first."""
    found: dict[str | None, list[Path]] = {}
    for path in sorted(folder.iterdir(), key=lambda path: (path.name.startswith("model"), "index" not in path.name)):
        if (match := _WEIGHT_FILE.fullmatch(path.name)) and not path.is_dir():
            found.setdefault(match["variant"] or match["indexed"], []).append(path)
    return found


def all_weight_files(folder: Path) -> list[Path]:
    """Of every variant and format, with their indexes."""
    return [path for paths in variants(folder).values() for path in paths]


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and not variants(folder)


def adapter_files(folder: Path) -> list[Path]:
    """transformers applies an adapter that it finds beside a model's weights."""
    if not (folder / ADAPTER_CONFIG).is_file():
        return []
    names = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin", ADAPTER_NOTE)
    return [folder / name for name in names if (folder / name).is_file()]


def check_no_adapter(name: str, folder: Path) -> None:
    if adapter_files(folder):
        raise ValueError(
            f"{name} holds both a model and an adapter, and nothing says whether that is merged in already. Move "
            f"{ADAPTER_CONFIG} and adapter_model.* into a folder of their own. To merge them, quantize that folder, "
            "with the model's as --base."
        )


def check_model(name: str, folder: Path) -> None:
    """`name` is what the user called the folder."""
    if is_adapter(folder):
        raise ValueError(f"{name} is an adapter. The quantize command merges it into its base model.")
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(f"{name} has no config.json, so it is not a transformers model")


def opens_weights(name: str) -> bool:
    """Whether a load starts from a file of this name. Shards are found through their index."""
    return (match := _WEIGHT_FILE.fullmatch(name)) is not None and not match["shard"]


def choose_variant(folder: Path, asked: str | None = None) -> str | None:
    """A folder that has only one needs no asking."""
    found = [name for name, paths in variants(folder).items() if any(opens_weights(path.name) for path in paths)]
    if asked is not None or None in found or not found:
        return asked
    if len(found) > 1:
        names = ", ".join(sorted(map(str, found)))
        raise ValueError(f"{folder} holds only variants of the weights ({names}). quantize takes one with --variant.")
    return found[0]


def weight_files(folder: Path, variant: str | None = None) -> list[Path]:
    """Those that `from_pretrained` reads."""
    variant = choose_variant(folder, variant)
    tag = f".{variant}" if variant else ""
    names = [name for form in _FORMATS for name in (form.format(tag), f"{form.format('')}.index{tag}.json")]
    named = (config_in(folder) or {}).get("transformers_weights")
    for path in (folder / name for name in ([named] if isinstance(named, str) else names)):
        if path.exists() and path.suffix == ".json":
            shards = read_json(path).get("weight_map")
            if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
                raise CheckpointError(f"{path} has no valid weight_map")
            return [folder / shard for shard in sorted(set(shards.values()))]
        if path.exists():
            return [path]
    if (own := autogptq_weights(folder)) is not None:
        return [own]
    hint = ". The convert command reads its qmodel.pt" if (folder / "qmodel.pt").is_file() else ""
    raise FileNotFoundError(f"{folder} has no {names[0]} or other weights that transformers reads{hint}")


def autogptq_weights(folder: Path) -> Path | None:
    """AutoGPTQ names its one file after its settings, such as gptq_model-4bit-128g.safetensors."""
    if not (folder / "quantize_config.json").is_file() or variants(folder):
        return None
    named = read_json(folder / "quantize_config.json").get("model_file_base_name")
    found = [path for path in folder.glob("*.safetensors") if path.stem == named or path.name.startswith("gptq_model-")]
    return found[0] if len(found) == 1 else None


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern) if not path.is_dir()]


def side_files(folder: Path) -> list[Path]:
    return _matching(folder, _SIDE_FILES)


def tokenizer_files(folder: Path) -> list[Path]:
    return _matching(folder, (*_OF_TOKENIZERS, *_OF_RARE_TOKENIZERS))
