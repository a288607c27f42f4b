"""Model folders: finding one, loading whatever class it holds, and carrying its tokenizer and other files along."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig

from ..formats import CheckpointError, gptq, modelopt, our_section
from . import modelfiles
from .files import Files
from .hub import download
from .modelfiles import read_json
from .ownership import reading_everything


def find_folder(
    name: str | Path,
    revision: str | None = None,
    variant: str | None = None,
    or_adapter: bool = False,
    subfolder: str = "",
) -> Path:
    """A local folder, or a Hub model's folder in the cache."""
    path = Path(name).expanduser()
    if not path.is_dir():
        if path.exists():
            raise NotADirectoryError(f"{name} is a file; give the folder that holds config.json")
        path = download(str(name), revision, variant)
    path /= subfolder
    if not (or_adapter and modelfiles.is_adapter(path)):
        modelfiles.check_model(str(name), path)
    return path


def _has_only_floats(folder: Path) -> bool:
    """A quantizer's file may be left over beside a float model. Weights that cannot be read here prove nothing."""
    try:
        return not any(key.endswith(".qweight") for key in Files(modelfiles.weight_files(folder)).headers)
    except (OSError, ValueError):
        return False


def quantization_config(folder: Path) -> dict[str, Any] | None:
    found = modelfiles.quantization_in(read_json(folder / "config.json"))
    if not found and (folder / modelopt.SIDE_FILE).is_file():
        found = read_json(folder / modelopt.SIDE_FILE) | {"quant_method": modelopt.ModelOptCodec.name}
    if not found and (folder / gptq.SIDE_FILE).is_file() and not _has_only_floats(folder):
        found = {"quant_method": gptq.GptqCodec.name} | read_json(folder / gptq.SIDE_FILE)
    if found and not isinstance(found, dict):
        raise CheckpointError(f"The quantization_config in {folder / 'config.json'} is not a JSON object")
    if found:
        our_section(found)
    return found or None


def _without_absent_head(name: str, folder: Path, files: Files | None) -> str:
    """Older sentence-transformers saved an encoder alone, under the name of the model that it was taken from."""
    if not (name.endswith("ForMaskedLM") and hasattr(transformers, name) and (folder / "modules.json").is_file()):
        return name
    keys, prefix = (
        (files or Files(modelfiles.weight_files(folder))).headers,
        getattr(transformers, name).base_model_prefix,
    )
    return name if any(key.startswith(f"{prefix}.") for key in keys) else name.replace("ForMaskedLM", "Model")


def model_class(folder: Path, trust_remote_code: bool = False, files: Files | None = None) -> Any:
    """The class that the folder was saved from, so that no head is dropped."""
    config = read_json(folder / "config.json")
    name = _without_absent_head((config.get("architectures") or [""])[0], folder, files)
    remote = [auto for auto, where in (config.get("auto_map") or {}).items() if str(where).endswith(f".{name}")]
    if hasattr(transformers, name) and not (remote and trust_remote_code):
        return getattr(transformers, name)
    if remote and trust_remote_code:
        return getattr(transformers, next((auto for auto in remote if auto != "AutoModel"), remote[0]))
    hint = " Its code comes with the model; --trust-remote-code runs it." if remote else ""
    raise ValueError(
        f"transformers {transformers.__version__} has no architecture {name or 'that config.json names'}.{hint}"
    )


def load(folder: Path, trust_remote_code: bool = False, variant: str | None = None, **options: Any) -> Any:
    """On our kernels if it is quantized in any format that we read."""
    options |= {"trust_remote_code": True} if trust_remote_code else {}
    kind, variant = model_class(folder, trust_remote_code), modelfiles.choose_variant(folder, variant)
    stored, own_name = quantization_config(folder), modelfiles.autogptq_weights(folder)
    if stored and (own_name or not modelfiles.quantization_in(read_json(folder / "config.json"))):
        options["config"] = config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        config.quantization_config = stored
        if own_name:
            config.transformers_weights = own_name.name
    with reading_everything():
        return kind.from_pretrained(str(folder), variant=variant, **options)


def empty_model(folder: Path, trust: bool, files: Files | None = None) -> Any:
    kind, config = model_class(folder, trust, files), AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    with torch.device("meta"):
        return kind.from_config(config, trust_remote_code=trust) if hasattr(kind, "from_config") else kind(config)


def short_name(source: str | Path) -> str:
    """A Hub model's or a folder's, without its owner or its place on this machine."""
    return Path(source).expanduser().resolve().name
