"""An adapter folder, merged into its base as a float checkpoint."""

import json
import math
import shutil
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from hf_quant_kernels.files import atomic_write

from ..checkpoints import modelfiles
from ..checkpoints.origin import public_name
from ..config import ExtConfig
from ..integrations.transformers import history
from ..utils import compat, workspace
from ..utils.extras import require
from ..utils.messages import format_names
from . import folders, merging
from .quantize import as_float

_HISTORY = ".history.json"
# PEFT's tasks that add a head to the base model, and how the classes that have that head are named.
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}


class Adapter(NamedTuple):
    name: str  # as the card may show it
    folder: Path
    base: Path

    def files_to_carry(self) -> dict[Path, Path]:
        """Each with its folder. A tokenizer that was saved with the adapter may have new tokens or a new template."""
        weights = [path for paths in modelfiles.variants(self.base).values() for path in paths]
        own = [path.relative_to(self.folder) for path in modelfiles.side_files(self.folder)]
        carried = dict.fromkeys(modelfiles.files_to_carry(self.base, weights), self.base)
        return carried | {name: self.folder for name in own if name != Path("config.json")}


def _check_settings(settings: dict[str, Any], path: Path) -> None:
    """PEFT takes these unchecked, and fails later without naming them."""
    from peft import PeftType

    if (kind := settings.get("peft_type")) not in list(PeftType):
        raise ValueError(f"{path} has peft_type = {kind!r}. It should be one that this PEFT knows, such as 'LORA'.")
    if kind != PeftType.LORA:
        return
    if not isinstance(rank := settings.get("r", 0), int):
        raise ValueError(f"{path} has r = {rank!r}. It should be an integer.")
    for key in ("lora_alpha", "lora_dropout"):
        value = settings.get(key, 0)
        if not (isinstance(value, int | float) and math.isfinite(value)):
            raise ValueError(f"{path} has {key} = {value!r}. It should be a finite number.")


def find_adapter(name: str, folder: Path, base: str | None, variant: str | None) -> Adapter:
    require("peft", "peft", "Merging an adapter")
    settings = modelfiles.read_json(folder / modelfiles.ADAPTER_CONFIG)
    _check_settings(settings, folder / modelfiles.ADAPTER_CONFIG)
    if not any(folder.glob("adapter_model.*")):
        raise FileNotFoundError(f"{name} has an {modelfiles.ADAPTER_CONFIG}, but no adapter_model.safetensors")
    named = base or settings.get("base_model_name_or_path")
    if not (named and isinstance(named, str)):
        raise ValueError(f"{name} is an adapter that does not name its base model. Give that with --base.")
    try:
        found = folders.find_folder(named, None if base else settings.get("revision"), variant)
    except FileNotFoundError as error:
        raise FileNotFoundError(f"The adapter's base is missing: {error}. --base says where it is.") from None
    head = _HEADS.get(str(settings.get("task_type")))
    if head and not (modelfiles.read_json(found / "config.json").get("architectures") or [""])[0].endswith(head):
        raise ValueError(
            f"{name} adds a head that {named} lacks, and does not record its labels. Load it in Python, and call "
            "hf_quant_ext.quantize."
        )
    return Adapter(public_name(folder) or folder.resolve().name, folder, found)


def with_adapter(adapter: Adapter, trust: bool, variant: str | None, dtype: str | None) -> Any:
    from peft import PeftModel

    model: Any = folders.load(adapter.base, trust, variant, dtype=dtype or "auto")
    if history.needs_folded_base(adapter.folder) and not history.has_folded_scales(model):
        raise ValueError(
            "This adapter was trained over a quantized model with folded scales, and fits only that one. Give its "
            "folder with --base. If it was never saved, quantize the base again with the same settings and data."
        )
    if (adapter.folder / "tokenizer_config.json").is_file():
        tokens = len(AutoTokenizer.from_pretrained(adapter.folder, trust_remote_code=trust))
        if tokens > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(tokens, mean_resizing=False)
    try:
        model = PeftModel.from_pretrained(model, adapter.folder, torch_device="cpu")
        # Only this call says which weights found no place. PEFT would go on without them.
        result = model.load_adapter(adapter.folder, model.active_adapter, torch_device="cpu")
    except RuntimeError as error:
        raise ValueError(f"The adapter does not fit its base model: {str(error)[:300]}") from None
    if lost := [*result.unexpected_keys, *result.missing_keys]:
        raise ValueError(f"The adapter does not fit its base model. These have no counterpart: {format_names(lost)}")
    return model


def _trained_whole(model: Any) -> tuple[str, ...]:
    """How the keys of the modules that an adapter holds in full begin."""
    from peft.utils.other import ModulesToSaveWrapper

    modules = model.get_base_model().named_modules()
    return tuple(f"{name}." for name, module in modules if isinstance(module, ModulesToSaveWrapper))


def write_merged(
    adapter: Adapter,
    out: Path,
    config: ExtConfig,
    absent: list[str],
    trust: bool,
    variant: str | None,
    dtype: str | None,
) -> dict[str, Any]:
    """Unless an earlier run has. `absent` is what the base lacks. Returns the history that the result should record."""
    if not (out / _HISTORY).is_file():
        shutil.rmtree(out, ignore_errors=True)
        model: Any = with_adapter(adapter, trust, variant, dtype)
        random = {key for key in absent if not key.startswith(_trained_whole(model))}
        out.mkdir(parents=True)
        with tempfile.TemporaryDirectory(dir=out) as pieces, workspace.using(workspace.FolderWorkspace(Path(pieces))):
            model = merging.merged(model)
            facts = as_float(model, config, is_tuned=True) | {"adapter": f"the adapter {adapter.name}"}
            setattr(model, compat.IGNORED_ON_SAVE, {*(getattr(model, compat.IGNORED_ON_SAVE) or ()), *random})
            model.save_pretrained(out, max_shard_size="1GB")
        for name, source in adapter.files_to_carry().items():
            folders.carry_files(source, [name], out)
        with atomic_write(out / _HISTORY) as draft:
            draft.write_text(json.dumps(facts))
    return modelfiles.read_json(out / _HISTORY)
