"""Model folders: finding one, loading whatever class it holds, and carrying its tokenizer and other files along."""

import json
import shutil
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError

from .formats import CheckpointError
from .integrations.registration import enabled

_WEIGHTS = (
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".h5",
    ".msgpack",
    ".ot",
    ".onnx",
    ".onnx_data",
    ".gguf",
    ".tflite",
)
# Written afresh, or true only of the source.
_NOT_CARRIED = (
    "config.json",
    "README.md",
    "quantize_config.json",
    "quant_config.json",
    "recipe.yaml",
    "smash_config.json",
)
_TEMPLATES = "additional_chat_templates"


def find_folder(name: str | Path, revision: str | None = None) -> Path:
    """A local folder, or a Hub model's folder in the cache."""
    path = Path(name).expanduser()
    if not path.is_dir():
        if path.exists():
            raise NotADirectoryError(f"{name} is a file; give the folder that holds config.json")
        path = _download(str(name), revision)
    if not (path / "config.json").is_file():
        raise FileNotFoundError(f"{name} has no config.json, so it is not a transformers model")
    return path


def _download(name: str, revision: str | None) -> Path:
    def fetch(**patterns: Any) -> Path:
        return Path(snapshot_download(name, revision=revision, **patterns))

    try:
        fetch(ignore_patterns=["*/*", *(f"*{suffix}" for suffix in _WEIGHTS)])
        for wanted in (["model*.safetensors", f"{_TEMPLATES}/*"], ["pytorch_model*.bin", "qmodel.pt"]):
            path = fetch(allow_patterns=wanted)
            if any(path.glob(wanted[0])):
                break
    except (OSError, HFValidationError) as error:
        reason = str(error).strip().split("\n")[0]
        raise FileNotFoundError(
            f"{name} is neither a folder nor a model that downloads from the Hub ({reason})"
        ) from None
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return content


def quantization_config(folder: Path) -> dict[str, Any] | None:
    config = read_json(folder / "config.json")
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")


def weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / shard for shard in sorted(set(read_json(index).get("weight_map", {}).values()))]
    raise FileNotFoundError(f"{folder} has no model.safetensors or other weights that transformers reads")


def model_class(folder: Path, trust_remote_code: bool = False) -> Any:
    """The class that the folder was saved from, so that no head is dropped."""
    config = read_json(folder / "config.json")
    name = (config.get("architectures") or [""])[0]
    remote = [auto for auto, where in (config.get("auto_map") or {}).items() if str(where).endswith(f".{name}")]
    if hasattr(transformers, name) and not (remote and trust_remote_code):
        return getattr(transformers, name)
    if remote and trust_remote_code:
        return getattr(transformers, next((auto for auto in remote if auto != "AutoModel"), remote[0]))
    hint = " Its code comes with the model; --trust-remote-code runs it." if remote else ""
    raise ValueError(
        f"transformers {transformers.__version__} has no architecture {name or 'that config.json names'}.{hint}"
    )


def load(folder: Path, trust_remote_code: bool = False, **options: Any) -> Any:
    """On our kernels if it is quantized in any format that we read."""
    trust = {"trust_remote_code": True} if trust_remote_code else {}
    with enabled():
        return model_class(folder, trust_remote_code).from_pretrained(str(folder), **trust, **options)


def carry_files(source: Path, target: Path) -> None:
    """The tokenizer, processor, generation config, licence and code, as they are."""
    for path in source.iterdir():
        weights = path.name.removesuffix(".index.json").endswith(_WEIGHTS)
        if path.is_file() and not weights and path.name not in _NOT_CARRIED and not path.name.startswith("."):
            shutil.copyfile(path, target / path.name)
    if (source / _TEMPLATES).is_dir():
        shutil.copytree(source / _TEMPLATES, target / _TEMPLATES, copy_function=shutil.copyfile, dirs_exist_ok=True)
